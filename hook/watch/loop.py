"""When a round is due, and who hears of what it found."""

import os
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from hook import files, jsonio, log, paths
from hook.driver.uevents import Uevents
from hook.errors import GpuhookError, describe
from hook.resident import children
from hook.resident.outbox import Notice, Outbox
from hook.watch.journal import Journal
from hook.watch.metrics import Metrics
from hook.watch.outcome import UNKNOWN, USABLE, Outcome

ROUND_SECONDS = 300
JOURNAL_SECONDS = 2
# Modules load in a burst, and one round serves them all.
QUIET_SECONDS, LONGEST_BURST_SECONDS = 0.3, 3
# A driver container fills its root some time after the modules load, and that sends no uevent.
FIRST_RECHECK_SECONDS = 2.0
# By the `kind` of a logged event: the Event's reason, and whether it is a warning.
POSTED = {
    "refusal": ("GPUStartRefused", True),
    "fallback": ("GPUFallback", True),
    "repair": ("GPUAccessRepaired", False),
}


class Watch:
    def __init__(self, global_options: Sequence[str], ready_file: str, post_events: bool) -> None:
        self._round = [*global_options, "watch", "--once", "--json"]
        self._ready_file = ready_file
        self._metrics = Metrics()
        self._outbox = Outbox(self._metrics.dropped.inc) if post_events else None
        self._journal = Journal(f"{paths.run_dir()}/{log.FILE_NAME}")
        self._last: Outcome | None = None
        self._lock = threading.Lock()
        for event in self._journal.read():
            self._metrics.note_event(event, is_new=False)

    def is_ready(self) -> bool:
        return self._last is not None

    def scrape(self) -> bytes:
        self._catch_up()
        with self._lock:
            return self._metrics.render()

    def run(self, interval: float) -> NoReturn:
        threading.Thread(target=self._follow_journal, daemon=True).start()
        recheck = FIRST_RECHECK_SECONDS
        with Uevents() as uevents:
            while True:
                outcome = self._run_round()
                if outcome.state in USABLE:
                    pause, recheck = interval, FIRST_RECHECK_SECONDS
                else:
                    pause, recheck = min(recheck, interval), min(recheck * 1.5, interval)
                if uevents.wait(pause, poll=pause):
                    recheck = FIRST_RECHECK_SECONDS
                    end = time.monotonic() + LONGEST_BURST_SECONDS
                    while time.monotonic() < end and uevents.wait(QUIET_SECONDS):
                        pass

    def _run_round(self) -> Outcome:
        try:
            outcome = Outcome(**jsonio.loads(children.run(self._round, ROUND_SECONDS)))
        except (GpuhookError, ValueError) as error:
            outcome = Outcome(errors=[describe(error)])
        try:
            self._keep_ready_file(outcome.state)
        except OSError as error:
            outcome = outcome.replace(errors=[*outcome.errors, f"ready file: {describe(error)}"])
        with self._lock:
            self._metrics.note_round(outcome)
            self._tell_changes(self._last or Outcome(), outcome)
            self._last = outcome
        self._catch_up()
        return outcome

    def _keep_ready_file(self, state: str) -> None:
        """Pods that wait for it then wait in their init container, not in a crash loop."""
        if not self._ready_file or state == UNKNOWN:
            return
        if state not in USABLE:
            files.remove(self._ready_file)
        elif not os.path.exists(self._ready_file):
            files.make_directories(os.path.dirname(self._ready_file))
            files.write_atomic(self._ready_file, b"")

    def _tell_changes(self, before: Outcome, now: Outcome) -> None:
        notices = [
            Notice("GPUWatchFailed", error, True)
            for error in now.errors
            if error not in before.errors
        ]
        if now.state != UNKNOWN and _driver(now) != _driver(before):
            notices.append(
                Notice(f"GPUDriver{now.state.title()}", now.message, now.state != "ready")
            )
        for notice in notices:
            self._tell(notice)

    def _follow_journal(self) -> None:
        while True:
            time.sleep(JOURNAL_SECONDS)
            self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            for event in self._journal.read():
                self._metrics.note_event(event, is_new=True)
                if event["kind"] in POSTED:
                    reason, warning = POSTED[event["kind"]]
                    subject = f"container {event['container']}: " if "container" in event else ""
                    self._tell(Notice(reason, f"{subject}{event.get('msg', '')}", warning))

    def _tell(self, notice: Notice) -> None:
        log.report(notice.message)
        if self._outbox:
            self._outbox.add(notice)


def _driver(outcome: Outcome) -> tuple[object, ...]:
    return outcome.state, outcome.version, outcome.faulty_gpus
