"""Example chains: a few small ones that each show one idea, and the twelve pairs of MNN's fusion test.

They are plain data, so the widget, the lesson and the tests all use the same numbers.
"""

from typing import NamedTuple

from workbench.regions.fusion import Fusion, fuse
from workbench.regions.region import Region


class Preset(NamedTuple):
    """The name and the text of each copy in a chain, and optionally the shapes of its buffers."""

    names: tuple[str, ...]
    texts: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...] = ()

    def build_fusion(self) -> Fusion:
        return fuse(*map(Region.parse_all, self.texts))


# MNN's fusion cases: first, second, MNN's fused region if it has one, and the minimum number of regions.
MNN_CASES = [
    ("0 1 1 16 0 1 4 1 1 16 4", "0 1 1 4 0 1 16 1 1 4 16", "0 1 16 1 0 1 16 1 1 4 16", 1),
    ("0 1 1 16 0 1 4 1 1 16 4", "0 1 1 1 0 1 1 1 1 1 64", "0 1 1 16 0 1 4 1 1 16 4", 1),
    ("0 1 1 5 0 1 12 1 1 5 12", "0 1 1 4 0 1 15 1 1 4 15", "0 5 1 20 0 15 3 1 4 5 3", 1),
    ("2 1 1 1 3 1 1 1 1 1 16", "6 1 1 1 0 1 1 1 1 1 16", "5 1 1 1 0 1 1 1 1 1 13", 1),
    ("0 12 1 4 0 12 3 1 3 4 3", "12 36 3 1 0 24 3 1 1 8 3", "12 12 1 4 0 12 3 1 2 4 3", 1),
    ("0 12 1 4 0 12 3 1 3 4 3", "18 36 3 1 0 18 3 1 1 6 3", None, 2),
    ("0 1 1 1 0 1 1 1 1 1 34491", "0 1 1 1 0 2 1 1 34645 1 1", "0 1 1 1 0 1 1 2 1 1 34491", 1),
    ("0 240640 1 940 0 240640 256 1 3 940 256", "0 1 256 1 0 1 768 1 1 940 256",
     "0 240640 1 940 0 721920 768 1 1 940 256", 1),
    ("0 4608 1 36 0 4608 128 1 1 36 128", "0 128 0 1 0 256 128 1 6 2 128", None, 1),
    ("0 1600 1 4 0 1600 400 1 53 4 400", "0 400 20 1 0 400 20 1 190 20 20", None, 2),
    ("0 12321 111 1 0 12544 112 1 32 111 111", "113 12544 112 1 0 12321 111 1 32 111 111", None, 1),
    ("0 32 1 1 32 64 1 1 20 32 1", "0 0 1280 1 0 1 640 1 1 1 640", "0 0 32 1 32 0 64 1 1 10 32", 1),
]  # fmt: skip
_MNN_DESCRIPTIONS = [
    ("transpose", "transpose", "two transposes cancel"),
    ("transpose", "copy", "a transpose and a plain copy"),
    ("transpose", "transpose", "two transposes make a third"),
    ("copy", "copy", "offsets that clip"),
    ("transpose", "slice", "a slice of whole planes"),
    ("transpose", "slice", "a slice from the middle of a plane"),
    ("copy", "spread", "reading more than was written"),
    ("transpose", "slice", "a large transpose, sliced"),
    ("transpose", "repeat", "a stride of 0"),
    ("transpose", "slice", "a slice that ends inside a plane"),
    ("pad", "crop", "a crop into the padding"),
    ("concat", "stack", "one piece of a concat"),
]

PRESETS = {
    "Transpose, then slice": Preset(
        ("transpose", "slice"),
        ("size: 8, 5; src: 0, 1, 8; dst: 0, 5, 1", "size: 5, 4; src: 11, 5, 1; dst: 0, 4, 1"),
        ((5, 8), (8, 5), (5, 4)),
    ),
    "Pad, then crop": Preset(
        ("pad", "crop"),
        ("size: 4, 5; src: 0, 5, 1; dst: 8, 7, 1", "size: 4, 5; src: 2, 7, 1; dst: 0, 5, 1"),
        ((4, 5), (6, 7), (4, 5)),
    ),
    "Flip, then broadcast": Preset(
        ("flip", "broadcast"),
        ("size: 3, 6; src: 5, 6, -1; dst: 0, 6, 1", "size: 4, 6; src: 6, 0, 1; dst: 0, 6, 1"),
        ((3, 6), (3, 6), (4, 6)),
    ),
    "Concat, then transpose": Preset(
        ("concat", "transpose"),
        (
            "size: 3, 4; src: 0, 4, 1; dst: 0, 8, 1\nsize: 3, 4; src: 12, 4, 1; dst: 4, 8, 1",
            "size: 8, 3; src: 0, 1, 8; dst: 0, 3, 1",
        ),
        ((6, 4), (3, 8), (8, 3)),
    ),
    "Pad, transpose, slice": Preset(
        ("pad", "transpose", "slice"),
        (
            "size: 3, 4; src: 0, 4, 1; dst: 7, 6, 1",
            "size: 6, 5; src: 0, 1, 6; dst: 0, 5, 1",
            "size: 3, 4; src: 10, 5, 1; dst: 0, 4, 1",
        ),
        ((3, 4), (5, 6), (6, 5), (3, 4)),
    ),
    "Rows that never line up (refused)": Preset(
        ("transpose", "transpose"),
        ("size: 11, 9; src: 0, 1, 11; dst: 0, 9, 1", "size: 10, 9; src: 0, 1, 10; dst: 0, 9, 1"),
        ((9, 11), (11, 9), (10, 9)),
    ),
} | {
    f"MNN {number}: {description}": Preset((first, second), case[:2])
    for number, ((first, second, description), case) in enumerate(zip(_MNN_DESCRIPTIONS, MNN_CASES), 1)
}
