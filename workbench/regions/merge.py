"""Merge the subregions that tracing produced into as few regions as possible.

Regions with the same cross-section that are adjacent in some direction become one longer loop.
If only a few remain, a single equivalent region is guessed loop by loop, and then proved or refuted.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from workbench.regions.coverage import find_first_incorrect, find_first_missing, locate
from workbench.regions.region import Axis, Region
from workbench.regions.steps import Step, StepBudgetError, StepRecorder

# Merging runs rarely misses a single region, and then leaves very few subregions, so the search is kept short.
MAX_REGIONS_TO_GUESS = 4
PROOF_BUDGET = 128

Direction = tuple[int, int]  # a source stride and a destination stride


def merge_regions(subregions: Iterable[Region], steps: list[Step]) -> list[Region]:
    """Return canonical regions equivalent to `subregions`, sorted by destination, and append the merges to `steps`.

    No two subregions may write the same address."""
    regions = sorted(
        (subregion.canonical() for subregion in subregions), key=lambda region: region.dst.offset
    )
    while (region_count := len(regions)) > 1:
        # Extend existing loops before creating new ones, which make further merges harder.
        for find_directions in _find_loop_directions, _find_offset_directions:
            for direction in find_directions(regions):
                regions = _merge_runs(regions, direction, steps)
            if len(regions) < region_count:
                break
        else:
            with suppress(StepBudgetError):
                if merged := _guess_single_region(regions):
                    sentence = f"In destination order, these {region_count} subregions are one region."
                    steps.append(Step("merge", sentence, tuple(regions), (merged,)))
                    return [merged]
            break
    return regions


def _find_loop_directions(regions: Sequence[Region]) -> list[Direction]:
    directions = {
        direction for region in regions for direction in zip(region.src.strides, region.dst.strides)
    }
    return sorted(directions, key=lambda direction: direction[::-1])


def _find_offset_directions(regions: Sequence[Region]) -> list[Direction]:
    """Return the offset from each of `regions` to the next one that has the same loops."""
    groups = defaultdict(list)
    for region in regions:
        groups[region.size, region.src.strides, region.dst.strides].append(region)
    directions = (
        (successor.src.offset - region.src.offset, successor.dst.offset - region.dst.offset)
        for group in groups.values()
        for region, successor in pairwise(group)
    )
    return list(dict.fromkeys(directions))


def _merge_runs(regions: Sequence[Region], direction: Direction, steps: list[Step]) -> list[Region]:
    """Merge each run of `regions` that are adjacent in `direction`."""
    src, dst = direction
    runs: list[list[Region]] = []
    runs_by_end: dict[object, list[Region]] = {}
    for region in regions:
        length, section = _get_cross_section(region, direction)
        run = runs_by_end.pop((section, region.src.offset, region.dst.offset), [])
        if not run:
            runs.append(run)
        run.append(region)
        runs_by_end[section, region.src.offset + length * src, region.dst.offset + length * dst] = run
    return [run[0] if len(run) == 1 else _concatenate_run(run, direction, steps) for run in runs]


def _get_cross_section(region: Region, direction: Direction) -> tuple[int, tuple[tuple[int, int, int], ...]]:
    """Return the iteration count of `region` in `direction`, and its other loops."""
    length, section = 1, []
    for size, src, dst in zip(region.size, region.src.strides, region.dst.strides):
        if (src, dst) == direction:
            length = size
        elif size > 1:
            section.append((size, src, dst))
    return length, tuple(section)


def _concatenate_run(run: Sequence[Region], direction: Direction, steps: list[Step]) -> Region:
    length = sum(_get_cross_section(region, direction)[0] for region in run)
    axes = [Axis(length, *direction), *map(Axis._make, _get_cross_section(run[0], direction)[1])]
    merged = Region.from_axes(axes, run[0].src.offset, run[0].dst.offset).canonical()
    sentence = (
        f"{len(run)} subregions follow each other in steps of {direction[0]} in the source and {direction[1]} "
        f"in the destination, so one loop of {length} iterations covers them all."
    )
    steps.append(Step("merge", sentence, tuple(run), (merged,)))
    return merged


def _guess_single_region(regions: Sequence[Region]) -> Region | None:
    """Return one region equivalent to `regions` if guessing its loops, innermost first, finds one."""
    if len(regions) > MAX_REGIONS_TO_GUESS or not _is_balanced(regions):
        return None
    recorder = StepRecorder(PROOF_BUDGET)
    element_count = sum(region.count for region in regions)
    src, dst = regions[0].src.offset, regions[0].dst.offset
    guess = Region.from_axes([Axis(1, 1, 1)], src, dst)
    # The first address that the guess lacks gives the strides of the next loop.
    while guess.count < element_count:
        address = find_first_missing(regions, [guess], recorder)
        if address is None or element_count % guess.count or (hop := locate(regions, address)) is None:
            return None
        direction = hop.src - src, address - dst
        loop_size = _estimate_run_length(regions, direction, element_count // guess.count)
        guess = Region.from_axes([Axis(loop_size, *direction), *guess.axes], src, dst).canonical()
    # A guess that is no larger than `regions` and agrees with all of them writes no extra address.
    return (
        guess
        if guess.count == element_count and find_first_incorrect([guess], regions, recorder) is None
        else None
    )


def _estimate_run_length(regions: Sequence[Region], direction: Direction, max_length: int) -> int:
    """Estimate the size of a loop in `direction` from the first address, by exponential search."""

    def is_mismatch(iteration: int) -> bool:
        hop = locate(regions, regions[0].dst.offset + iteration * direction[1])
        return hop is None or hop.src != regions[0].src.offset + iteration * direction[0]

    upper_bound = 2
    while upper_bound < max_length and not is_mismatch(upper_bound):
        upper_bound *= 2
    return bisect_left(range(min(upper_bound, max_length)), True, lo=upper_bound // 2, key=is_mismatch)


def _is_balanced(regions: Sequence[Region]) -> bool:
    """Test a necessary condition for a single region: its mean address is the midpoint of its bounds."""
    for spans in (
        [(region.count, *region.src.compute_bounds(region.size)) for region in regions],
        [(region.count, *region.dst.compute_bounds(region.size)) for region in regions],
    ):
        bound_sum = min(low for _, low, _ in spans) + max(high for _, _, high in spans)
        if sum(count * (low + high - bound_sum) for count, low, high in spans):
            return False
    return True
