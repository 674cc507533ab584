"""Runs the system tests, each in the labs that it names."""

import concurrent.futures
import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.lab import labs
from tests.lab.base import CACHE, CHECKOUT, LabError, run

PYTEST = (sys.executable, "-m", "pytest", "-p", "tests.lab.plugin", "-p", "no:cacheprovider")
COUNTS_PREFIX = "lab-counts: "
LAB_SECONDS = 3600
NO_TESTS_COLLECTED = 5
_one_guest = threading.Lock()


def run_tests(chosen_labs, slow, pytest_args):
    """Returns the exit status."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="plan-") as directory:
        plan_file = Path(directory, "plan.json")
        pytest = [*PYTEST, f"--lab-plan={plan_file}", "-o", "testpaths=tests/system", *pytest_args]
        plan = {
            lab: [test for test in tests if slow or not test["slow"]]
            for lab, tests in _collect(pytest, plan_file).items()
            if not chosen_labs or lab in chosen_labs
        }
        plan_file.write_text(json.dumps(plan))
        jobs = [_Job(lab, tests, pytest, slow) for lab, tests in plan.items() if tests]
        if not jobs:
            raise LabError("no test was selected; a slow one needs --slow")
        _run_jobs(jobs)
    print()
    for job in jobs:
        print(f"lab {job.lab}: {job.passed} of {job.planned} ok")
    failed = sum(job.failed for job in jobs)
    print(f"{sum(job.passed for job in jobs)} passed, {failed} failed")
    return 1 if failed else 0


def _collect(pytest, plan_file):
    # This also leaves the bytecode that a guest would be slow to make.
    env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    result = run(*pytest, "--collect-only", "-qq", cwd=CHECKOUT, env=env)
    if result.returncode not in (0, NO_TESTS_COLLECTED):
        raise LabError(f"cannot collect the tests:\n{result.stdout}{result.stderr}")
    return json.loads(plan_file.read_text())


def _run_jobs(jobs):
    # Guests take longest and run one at a time, so the largest goes first and the others last.
    guests = sorted((job for job in jobs if job.in_guest), key=lambda job: -job.planned)
    order = [*guests[:1], *(job for job in jobs if not job.in_guest), *guests[1:]]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            futures = [pool.submit(job.run) for job in order]
            # One lab's output at a time; the others' waits its turn.
            for job in jobs:
                print(f"\n##### lab {job.lab}: {job.planned} tests", flush=True)
                for line in iter(job.lines.get, None):
                    print(line, end="", flush=True)
            for future in futures:
                future.result()
        finally:
            for job in jobs:
                job.stop()


class _Job:
    def __init__(self, lab, tests, pytest, slow):
        self.lab, self.planned = lab, len(tests)
        self.in_guest = labs.needs_guest(lab)
        needed = {name for test in tests for name in test["parts"]}
        limit = ["timeout", "--foreground", "--verbose", str(0 if slow else LAB_SECONDS)]
        inside = [*pytest, "--basetemp=/tmp/lab-tests", "--no-header"]
        self.command = [*limit, *labs.prepare(lab, needed, inside)]
        self.lines = queue.SimpleQueue()
        self.passed = self.failed = 0
        self._process, self._stopped = None, False

    def run(self):
        try:
            with _one_guest if self.in_guest else contextlib.nullcontext():
                if not self._stopped:
                    self._follow()
        finally:
            self.lines.put(None)

    def _follow(self):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(
            self.command, cwd=CHECKOUT, stderr=subprocess.STDOUT, errors="replace", **streams
        )
        counted = False
        with self._process as process:
            for line in process.stdout:
                if line.startswith(COUNTS_PREFIX):
                    self.passed, self.failed = map(int, line.split()[1:])
                    counted = True
                else:
                    self.lines.put(line)
        if not self.failed and (process.returncode != 0 or not counted):
            self.lines.put(f"\nlab {self.lab} ended early, with status {process.returncode}\n")
            self.failed = max(1, self.planned - self.passed)

    def stop(self):
        self._stopped = True
        if self._process:
            self._process.terminate()
