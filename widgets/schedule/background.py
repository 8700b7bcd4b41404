"""Runs a panel's slow work off the kernel's main thread, so that clicks are answered meanwhile."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait


class JobQueue:
    """The jobs of one panel. They run in order on `executor`, which other panels may share."""

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor, self._futures = executor, list[Future[None]]()

    def submit(self, job: Callable[[], None]) -> None:
        self._futures = [
            *(future for future in self._futures if not future.done()),
            self._executor.submit(job),
        ]

    def cancel_pending(self) -> None:
        for future in self._futures:
            future.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether every job finished within `timeout` seconds."""
        return not wait([future for future in self._futures if not future.cancelled()], timeout).not_done
