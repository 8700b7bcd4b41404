"""A schedule view inside another view, which opens it on a kernel or a node."""

from collections.abc import Sequence

import ipywidgets

from workbench.graph.ir import Node
from workbench.measure.kernel_isolation import list_groups
from workbench.schedule.schedule import Schedule
from workbench.support.errors import WorkbenchError

from .schedule_view import ScheduleView, find_main_nest


class SchedulePane(ipywidgets.VBox):  # type: ignore[misc]
    """Shows one view at a time. It keeps the view of each schedule, so that returning to one loses no edits."""

    def __init__(self) -> None:
        super().__init__(layout={"display": "none"})
        self._schedule_views: dict[Schedule, ScheduleView] = {}

    def show_nests(self, schedule: Schedule, indices: Sequence[int]) -> ScheduleView:
        """Show the nest among `indices` that does the most work."""
        index, view = find_main_nest(schedule, indices), self._schedule_views.get(schedule)
        if view is None or view.comm is None:
            view = self._schedule_views[schedule] = ScheduleView(schedule, index)
        else:
            view.select_nest(index)
        self.children, self.layout.display = [view], None
        return view

    def show_node(self, schedule: Schedule, node: Node) -> ScheduleView:
        groups = list_groups(schedule).items()
        if not (indices := [i for group, own in groups if node in group.nodes for i in own]):
            cause = "runs in onnxruntime" if node.is_opaque else "needs no work at run time"
            raise WorkbenchError(f"{node.op} {node.name!r} {cause}, so it has no loop nest.")
        return self.show_nests(schedule, indices)

    def hide_view(self) -> None:
        self.layout.display = "none"

    def close(self) -> None:
        for view in vars(self).get("_schedule_views", {}).values():
            view.close()
        super().close()
