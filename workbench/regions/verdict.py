"""Compare a proposed fusion result with the chain, and report the first destination address that differs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.regions.coverage import enumerate_copies, find_first_incorrect, find_first_missing
from workbench.regions.region import Region
from workbench.regions.steps import StepBudgetError, StepRecorder
from workbench.support.rendering import render_subject


@dataclass(frozen=True)
class Verdict:
    """Whether `answer` is correct. If not, `cell` is the first incorrect destination address.

    `expected` and `found` are the correct and the actual source address for `cell`. None means unwritten.
    """

    ok: bool
    sentence: str
    cell: int | None = None
    expected: int | None = None
    found: int | None = None
    # The `Fusion` that was checked, or None. `regions.fusion` imports this module, so the class cannot be named here.
    fusion: Any = field(default=None, repr=False, compare=False)
    answer: tuple[Region, ...] = field(default=(), repr=False, compare=False)

    @property
    def has_duplicate_write(self) -> bool:
        """Whether `answer` is incorrect because it writes `cell` twice, which makes its result order-dependent."""
        return not self.ok and self.expected == self.found

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.sentence

    def _repr_svg_(self) -> str | None:
        return render_subject(self) if self.fusion else None


def make_mismatch_verdict(address: int, expected: int | None, actual: int | None) -> Verdict:
    """Return the verdict on an answer that copies `address` from source address `actual` instead of `expected`."""
    expected_text = "stay unwritten" if expected is None else f"get source cell {expected}"
    actual_text = "leaves it unwritten" if actual is None else f"gives it source cell {actual}"
    return Verdict(
        False,
        f"Destination cell {address} should {expected_text}, but this {actual_text}.",
        address,
        expected,
        actual,
    )


def find_first_difference(
    chain: Sequence[Sequence[Region]], fused: Sequence[Region] | None, answer: Sequence[Region]
) -> int | None:
    """Return the lowest address at which `answer` differs from running `chain`. `fused` is its fused form, or None."""
    if fused is not None:
        with suppress(StepBudgetError):
            recorder = StepRecorder()
            addresses = (
                find_first_missing(fused, answer, recorder),
                find_first_incorrect(fused, answer, recorder),
            )
            return min((address for address in addresses if address is not None), default=None)
    src, dst = enumerate_copies(chain[-1])
    for regions in reversed(chain[:-1]):
        previous_src, previous_dst = enumerate_copies(regions)
        is_written = np.isin(src, previous_dst)
        src, dst = previous_src[np.searchsorted(previous_dst, src[is_written])], dst[is_written]
    answer_src, answer_dst = enumerate_copies(answer)
    # Both lists are sorted by destination, so their first difference is at the lowest incorrect address.
    common_length = min(len(dst), len(answer_dst))
    differs = (src[:common_length] != answer_src[:common_length]) | (
        dst[:common_length] != answer_dst[:common_length]
    )
    index = int(differs.argmax()) if differs.any() else common_length
    return min(
        (int(addresses[index]) for addresses in (dst, answer_dst) if index < len(addresses)), default=None
    )
