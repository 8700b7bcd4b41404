"""Parsing of regions pasted from MNN's logs, from C source and from spreadsheets."""

import json
import random
import textwrap

import pytest

from workbench.regions import Region
from workbench.support.errors import WorkbenchError

REGION = Region((2, 16, 4), src=(70, (64, -1, 16)), dst=(3, (64, 4, 1)))
LOG = "size: 2, 16, 4; src: 70, 64, -1, 16; dst: 3, 64, 4, 1"
ROW = "70, 64, -1, 16, 3, 64, 4, 1, 2, 16, 4"


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        LOG.upper(),
        LOG.replace(" ", ""),
        LOG.replace(",", ""),
        LOG.replace("; ", ",\r\n  "),
        LOG.replace("-", "−").replace(" ", "\u00a0"),
        f"\ufeff\r\n {LOG};\r\n\r\n",
        f"{LOG}.",
        f"`{LOG}`",
        f"03-14 12:00:01.123  4321  4321 I MNNJNI  : {LOG} (took 3 ms)",
        f"[thread #3] file://net.cpp:12 {LOG}",
        f"\x1b[32m{LOG}\x1b[0m",
        f"3 regionfuse test failed!\nbuffer size: 100\nFuse Error:\n {LOG} \n To: \n",
        f"// size: 1; src: 0, 1; dst: 0, 1\n{LOG}  # the transpose",
        "size=(2, 16, 4) src=(70, [64, -1, 16]) dst=(3, [64, 4, 1])",
        ROW,
        f"{ROW},",
        f"[{ROW}]",
        ROW.replace(", ", "\t"),
        ROW.replace(", ", ";"),
        f"{{{ROW},}},  // [1, 4, 16] => [1, 16, 4]",
        f"int data[N*3][11] = {{\r\n  /* 1, 2, 3,\r\n 4, 5 */\r\n  {{{ROW}}},\r\n}};",
        "{70, 64, -1, 16,  // src\n 3, 64, 4, 1,  // dst\n 2u, 16, 4}",
        "{{70, {64, -1, 16}}, {3, {64, 4, 1}}, {2, 16, 4}}",
        f"Region.from_mnn([{ROW}])",
        f"offset,s0,s1,s2,offset,d0,d1,d2,n0,n1,n2\n{ROW}\n,,,,,,,,,,\n",
        f"2024-03-14 12:00:01,123 INFO {ROW}",
    ],
)
def test_pasted_text_parses_like_clean_text(text):
    assert Region.parse(text) == REGION


def test_several_regions_keep_their_order():
    other = Region((5,), (0, (1,)), (0, (2,)))
    assert Region.parse_all(f"{{{ROW}}}, {{{ROW}}}\n{other}\n{ROW}") == (REGION, REGION, other, REGION)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Found no region"),
        ("// only a comment", "Found no region"),
        (f"{LOG}\n{LOG}", "contains 2 regions"),
        (f"{ROW}\n\n{{1, 2, 3}},", "Line 3: .* 11 integers .* has 3"),
        (f"{ROW}, 5", "has 12"),
        (f"{{{ROW.replace('64', 'W', 1)}}}", "'w' is not an integer"),
        (ROW.replace("70", "70.5"), "'70.5' is not an integer"),
        (LOG.replace("70", "0x46"), "Line 1: A log line has integers"),
        (LOG.replace("70", "9" * 5000), "not an integer"),
        (LOG.removesuffix(", 1"), "3 sizes but 2 dst strides"),
        (f"{LOG}\nsize: 2, 16, 4; src: 70, 64", "Line 2: A log line has"),
        (f"{{{'-1, ' * 11}}}", "negative"),
        (ROW.encode(), "Expected text"),
        pytest.param("1" * 1_000_001, "over 1,000,000 characters", id="too long"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_text_raises(text, message):
    with pytest.raises(WorkbenchError, match=message):
        Region.parse(text)


DUMP = """{
size: [2, 16, 4], origin: 0x600
src: { stride: [64, -1, 16], offset: 70 }
dst: { stride: [64, 4, 1], offset: 3 }
}"""
FLAT = (
    "i:0, size: 2, 16, 4, srcIndex: 0, srcOffset:70, dstOffset:3, srcStride: 64, -1, 16, dstStride: 64, 4, 1"
)
OBJECT = {
    "src": {"offset": 70, "stride": [64, -1, 16]},
    "dst": {"offset": 3, "stride": [64, 4, 1]},
    "size": [2, 16, 4],
}
PREFIXES = [
    "[build//Raster.cpp:88] ",
    "/layer1/Concat#raster ",
    "/layer1/Concat_1#raster ",
    "#7 ",
    "#raster ",
    "//host/share/net.cpp:12 ",
    "[worker 3] # ",
    "op 3 // ",
    "models/*.mnn: ",
    "$ ls /* ",
    "03-14 12:00:01.123  4321  4321 I MNNJNI  : ",
    "\x1b[2K\x1b[1;32m",
    "区域",
]
MESSAGES = [
    "$ ./run.out models/*.mnn 1 0",
    "$ cp build/* /tmp/* */lib/",
    "$ ls /*",
    "found in src/*/",
    "memcpy src: 0x600 dst: 0x700 size: 1024",
    "size: 1024, src: 0, dst: 4096",
    "region.size = 2",
    "input size: 1, 3, 224, 224",
    "conv stride: 2, 2, offset: 5",
    "\t0x7f00 [1,3,8,224,224,], format:2",
    "output: 0.1 0.2 0.3 0.4 0.5 0.6 0.7 0.8 0.9 1.0 1.1",
    "ops (conv, pool, relu, raster, add)",
    "running (",
    "expected: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15",
    "done)",
    "3",
]


@pytest.mark.parametrize(
    "text",
    [DUMP, DUMP.replace("\n", " "), FLAT, json.dumps(OBJECT), json.dumps(OBJECT, indent=2), repr(REGION)],
)
def test_named_fields(text):
    assert Region.parse_all(f"{text}\n{LOG}\n{text}\n{text}") == (REGION,) * 4


@pytest.mark.parametrize("text", [LOG, DUMP, FLAT, ROW], ids=["log", "dump", "flat", "row"])
@pytest.mark.parametrize("prefix", PREFIXES)
def test_line_prefix_hides_no_region(prefix, text):
    prefixed = textwrap.indent(text, prefix + " " * (text == ROW))
    assert Region.parse_all(f"{LOG}\n{prefixed}\n{LOG}") == (REGION,) * 3


@pytest.mark.parametrize(
    "suffix", [" 3 ms", ", 0.3ms", " 12:00:01", " [3/9]", " # size: 1; src: 0, 1; dst: 0, 1"]
)
def test_line_suffix_changes_no_region(suffix):
    assert Region.parse(LOG + suffix) == REGION


def test_other_messages_change_no_region():
    rng = random.Random(0)
    for _ in range(300):
        regions = [LOG, *rng.choices([LOG, DUMP, FLAT, ROW, f"{{{ROW}}},"], k=3)]
        lines = rng.sample(regions + rng.choices(MESSAGES, k=8), 12)
        assert Region.parse_all("\n".join(lines)) == (REGION,) * 4, lines


@pytest.mark.parametrize("template", ["// {}", "//{}", "# {}", "#{}", "/* {} */", "/*\n{}\n*/", "{{ // {}"])
@pytest.mark.parametrize("text", [LOG, ROW, ROW.replace(",", "")], ids=["log", "row", "spaces"])
def test_commented_region_is_skipped(template, text):
    assert Region.parse(f"{template.format(text)}\n{ROW}") == REGION


@pytest.mark.parametrize(("text", "min_length"), [(LOG, 15), (DUMP[2:-4], 24)], ids=["log", "dump"])
def test_truncated_region_is_an_error(text, min_length):
    for length in range(min_length, len(text)):
        with pytest.raises(WorkbenchError, match=r"^Line 2: "):
            Region.parse_all(f"{LOG}\n{text[:length]}\n{LOG}")
