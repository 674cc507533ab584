"""Signals as an error, so that what was done to the node is undone on the way out."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hook.kube.api import KubeError

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Stopped(KubeError):
    """A signal, raised wherever the work was. Whatever passes over errors must let it through."""


class StopSignals:
    """For the main thread. Only the first signal counts."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}

    def catch(self) -> None:
        for number in _SIGNALS:
            # One that is ignored, as under nohup, stays so.
            if number not in self._earlier and signal.getsignal(number) != signal.SIG_IGN:
                self._earlier[number] = signal.signal(number, self._stop)

    @contextlib.contextmanager
    def winding_up(self) -> Iterator[None]:
        """No signal cuts the block short. After it they act as they did before `catch`."""
        self._ignore()
        try:
            yield
        finally:
            for number, handler in self._earlier.items():
                signal.signal(number, handler)

    def _stop(self, number: int, _: FrameType | None) -> None:
        self._ignore()
        raise Stopped(f"stopped by {signal.Signals(number).name}", "run this again to go on")

    def _ignore(self) -> None:
        for number in self._earlier:
            signal.signal(number, signal.SIG_IGN)
