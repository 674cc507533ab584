"""Kubernetes Events on their way out. An API server in trouble holds up nothing else."""

import collections
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from hook import jsonio, log
from hook.errors import GpuhookError
from hook.resident import children

CAPACITY = 100
# A pod in a crash loop is refused again and again.
PER_REASON, WINDOW_SECONDS = 10, 300.0
CHILD_SECONDS = 120


class Notice(NamedTuple):
    reason: str
    message: str
    warning: bool


class Throttle:
    def __init__(self) -> None:
        self._passed: dict[str, collections.deque[float]] = {}

    def admits(self, reason: str, now: float) -> bool:
        passed = self._passed.setdefault(reason, collections.deque(maxlen=PER_REASON))
        if len(passed) == PER_REASON and now - passed[0] < WINDOW_SECONDS:
            return False
        passed.append(now)
        return True


class Outbox:
    def __init__(self, count_dropped: Callable[[int], None]) -> None:
        self._count_dropped = count_dropped
        self._throttle = Throttle()
        self._waiting: queue.Queue[Notice] = queue.Queue(CAPACITY)
        threading.Thread(target=self._deliver, daemon=True).start()

    def add(self, notice: Notice) -> None:
        try:
            if self._throttle.admits(notice.reason, time.monotonic()):
                self._waiting.put_nowait(notice)
                return
        except queue.Full:
            pass
        self._count_dropped(1)

    def _deliver(self) -> None:
        while True:
            batch = [self._waiting.get()]
            while not self._waiting.empty():
                batch.append(self._waiting.get())
            # The Kubernetes client would double this process's memory.
            try:
                children.run(["node", "post-events"], CHILD_SECONDS, jsonio.dumps(batch))
            except GpuhookError as error:
                self._count_dropped(len(batch))
                log.report(f"could not post Events on the node: {error}")
