"""The log of a fusion. Each step holds the regions for a picture and a sentence that explains them.

The recorder also enforces a step budget, which stops a pair that would be cut into too many subregions.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from workbench.regions.region import Region


class Step(NamedTuple):
    """One transformation, which replaces the regions `before` with the regions `after`.

    | kind     | before                           | after                                                |
    |----------|----------------------------------|------------------------------------------------------|
    | simplify | an input region                  | its canonical form                                   |
    | unweave  | a writer whose loops interleave  | subregions whose loops nest                          |
    | split    | a reader subregion               | the same with loop `axis` tiled, and a tail          |
    | cut      | a reader subregion               | two or three ranges of loop `axis`                   |
    | clip     | a reader subregion               | what may read written elements; `dropped` does not   |
    | align    | a reader subregion, the writer   | its first element, from source to destination        |
    | compose  | a reader subregion, the writer   | all of it, from source to destination                |
    | merge    | fused regions                    | one equivalent region                                |

    The regions `after` and `dropped` write the same buffer as `chain[copy]`.
    """

    kind: Literal["simplify", "unweave", "split", "cut", "clip", "align", "compose", "merge"]
    sentence: str
    before: tuple[Region, ...]
    after: tuple[Region, ...]
    dropped: tuple[Region, ...] = ()
    axis: int | None = None
    copy: int = -1

    def __str__(self) -> str:
        return self.sentence


class StepBudgetError(Exception):
    """Tracing exceeded its step budget. Public functions catch this, and return a reason or use a fallback."""


@dataclass
class StepRecorder:
    """The `steps` taken so far, and the remaining `budget`."""

    budget: int = 4096
    steps: list[Step] = field(default_factory=list)

    def add_step(self, step: Step) -> None:
        """Record `step` and charge one unit for each region that it produces, or at least one."""
        self.steps.append(step)
        self.budget -= len(step.after) or 1
        if self.budget < 0:
            raise StepBudgetError
