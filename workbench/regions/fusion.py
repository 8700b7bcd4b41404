"""Fuse a chain of copies, which eliminates the buffers between them.

The invariant: the fused regions copy each destination element from the same source element as running the copies
in sequence, and leave it unwritten where that would read an element that was never written.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from workbench.regions.coverage import Hop, check_unique_writes, find_duplicate_write, locate
from workbench.regions.merge import merge_regions
from workbench.regions.notation import validate_integers
from workbench.regions.region import MAX_REGIONS, Region, as_regions, canonicalize_regions
from workbench.regions.steps import Step, StepBudgetError, StepRecorder
from workbench.regions.trace import split_into_nested, trace_reader
from workbench.regions.verdict import Verdict, find_first_difference, make_mismatch_verdict
from workbench.support.errors import WorkbenchError
from workbench.support.rendering import render_subject

DEFAULT_LIMIT_PER_REGION = 8
BUDGET_PER_REGION = 24

Chain = tuple[tuple[Region, ...], ...]


@dataclass(frozen=True)
class Fusion:
    """The result of `fuse`: `regions` that do not overlap, or None and the `reason`.

    `chain` holds the input copies, each as a tuple of regions.
    """

    chain: Chain
    regions: tuple[Region, ...] | None
    reason: str | None = None
    steps: tuple[Step, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        if self.regions is None:
            return f"Not fused. {self.reason}"
        return "\n".join(map(str, self.regions)) or "Nothing is copied: no element that is read was written."

    def _repr_svg_(self) -> str:
        return render_subject(self)

    def follow(self, cell: int) -> tuple[Hop, ...]:
        """Return the hops that lead to destination address `cell`, last first. They stop at an unwritten element."""
        hops = []
        for regions in reversed(self.chain):
            if (hop := locate(regions, cell)) is None:
                break
            hops.append(hop)
            cell = hop.src
        return tuple(hops)

    def check(self, answer: Region | Iterable[Region]) -> Verdict:
        """Compare `answer`, a proposed fused region or regions, with the result of running the chain."""
        regions = as_regions(answer)
        return replace(self._make_verdict(canonicalize_regions(regions)), fusion=self, answer=regions)

    def _make_verdict(self, answer: Sequence[Region]) -> Verdict:
        chain = self.chain if self.regions is not None else _canonicalize_chain(self.chain, [])
        if (address := find_duplicate_write(answer)) is not None:
            return Verdict(False, f"This writes destination cell {address} twice.", address)
        if (address := find_first_difference(chain, self.regions, answer)) is None:
            return Verdict(True, "Right: the result equals that of running the regions in sequence.")
        hops, answer_hop = self.follow(address), locate(answer, address)
        expected = hops[-1].src if len(hops) == len(chain) else None
        return make_mismatch_verdict(address, expected, answer_hop.src if answer_hop else None)


def fuse(
    first: Region | Iterable[Region], *later: Region | Iterable[Region], limit: int | None = None
) -> Fusion:
    """Fuse copies, each of which reads what the previous one wrote. A copy is a region or a list of them.

    The result has at most `limit` regions: by default 8 for each region of the longest list.

    >>> transpose = Region((3, 2), src=(0, (1, 3)), dst=(0, (2, 1)))
    >>> last_row = Region((2,), src=(4, (1,)), dst=(0, (1,)))
    >>> print(fuse(transpose, last_row))
    size: 2; src: 2, 3; dst: 0, 1
    """
    chain = tuple(map(as_regions, (first, *later)))
    default_limit = min(DEFAULT_LIMIT_PER_REGION * max(1, *map(len, chain)), MAX_REGIONS)
    (limit,) = validate_integers([default_limit if limit is None else limit], "Limits")
    if not 1 <= limit <= MAX_REGIONS:
        raise WorkbenchError(f"limit={limit} is out of range. It must be from 1 to {MAX_REGIONS} regions.")
    steps: list[Step] = []
    try:
        copies = _canonicalize_chain(chain, steps)
    except WorkbenchError as error:
        return Fusion(chain, None, str(error))

    budget = BUDGET_PER_REGION * max(default_limit, limit) * len(later)
    regions, fold_steps = _fold_chain(copies, budget, reverse=False)
    # Fusion is associative, but a longer chain may need fewer regions when fused from its other end.
    if len(copies) > 2 and (regions is None or len(regions) > 1):
        reverse_regions, reverse_steps = _fold_chain(copies, budget, reverse=True)
        if reverse_regions is not None and (regions is None or len(reverse_regions) < len(regions)):
            regions, fold_steps = reverse_regions, reverse_steps
    steps += fold_steps
    if regions is None or len(regions) > limit:
        return Fusion(chain, None, _format_failure_reason(regions, limit, fold_steps), tuple(steps))
    return Fusion(chain, tuple(regions), None, tuple(steps))


def _canonicalize_chain(chain: Chain, steps: list[Step]) -> Chain:
    """Return `chain` in canonical form, and append the changes to `steps`. Raise if a copy writes an address twice."""
    copies = []
    for copy_index, original in enumerate(chain):
        name = f"The {('first', 'second')[copy_index]} copy" if copy_index < 2 else f"Copy {copy_index + 1}"
        regions = tuple(canonicalize_regions(original))
        check_unique_writes(regions, name)
        if regions != original:
            sentence = f"{name} is simpler with the fewest loops, in destination order."
            steps.append(Step("simplify", sentence, original, regions, copy=copy_index))
        copies.append(regions)
    return tuple(copies)


def _fold_chain(copies: Chain, budget: int, reverse: bool) -> tuple[list[Region] | None, list[Step]]:
    """Fuse adjacent `copies` from one end to the other. The regions are None if `budget` is exceeded."""
    recorder = StepRecorder(budget)
    ordered = copies[::-1] if reverse else copies
    fused = merge_regions(ordered[0], recorder.steps) if len(copies) == 1 else list(ordered[0])
    for fused_count, copy in enumerate(ordered[1:], 1):
        start = len(recorder.steps)
        writer_index, reader_index = (
            (len(copies) - 1 - fused_count, len(copies) - 1) if reverse else (fused_count - 1, fused_count)
        )
        try:
            fused = _fuse_pair(copy, fused, recorder) if reverse else _fuse_pair(fused, copy, recorder)
        except StepBudgetError:
            return None, recorder.steps
        finally:
            recorder.steps[start:] = [
                step._replace(copy=writer_index if step.kind == "unweave" else reader_index)
                for step in recorder.steps[start:]
            ]
    return fused, recorder.steps


def _fuse_pair(writers: Sequence[Region], readers: Sequence[Region], recorder: StepRecorder) -> list[Region]:
    nested_writers = split_into_nested(writers, recorder)
    # Most pairs from two long lists are disjoint, and proving that takes a few steps each.
    recorder.budget += 4 * len(nested_writers) * len(readers)
    subregions = [
        subregion
        for reader in readers
        for writer in nested_writers
        for subregion in trace_reader(writer, reader, recorder).fused
    ]
    return merge_regions(subregions, recorder.steps)


def _format_failure_reason(regions: Sequence[Region] | None, limit: int, steps: Sequence[Step]) -> str:
    outcome = (
        "too many subregions" if regions is None else f"{len(regions)} subregions, and the limit is {limit}"
    )
    cause = next((step for step in steps if step.kind in ("cut", "unweave")), None)
    example = f" The first cause: {cause}" if cause else ""
    return (
        "The reads do not line up with the rows that were written, so no fixed strides lead to the source: "
        f"the copy splits into {outcome}.{example} Keep the intermediate buffer, or raise `limit`."
    )
