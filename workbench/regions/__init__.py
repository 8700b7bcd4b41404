"""An exact algebra of strided copies, in MNN's notation, that needs no graph.

`Region` is the value. `fuse` composes regions by tracing reads back through writes and merging the results.
"""

from workbench.regions.arrays import apply, unwritten
from workbench.regions.coverage import Hop, locate
from workbench.regions.fusion import Fusion, fuse
from workbench.regions.region import Axis, Region, View
from workbench.regions.steps import Step
from workbench.regions.verdict import Verdict

__all__ = [
    "Axis",
    "Fusion",
    "Hop",
    "Region",
    "Step",
    "Verdict",
    "View",
    "apply",
    "fuse",
    "locate",
    "unwritten",
]
