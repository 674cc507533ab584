"""Timing real containers in shuffled rounds, so that drift hits every case alike."""

import ctypes
import os
import random
import statistics
import time

from tests.lab import system
from tests.lab.base import LabError

PR_SET_CHILD_SUBREAPER = 36


def adopt_containers():
    """A container becomes our child when the runtime exits, so we can wait for it exactly."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def call(container, *args):
    """One call of the container's runtime, or of the shim in front of it."""
    words = [str(word) for word in (*container.command, *args)]
    log = str(container.bundle / "output")
    to_log = [
        (os.POSIX_SPAWN_OPEN, fd, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        for fd in (1, 2)
    ]
    if os.waitpid(os.posix_spawn(words[0], words, container.env, file_actions=to_log), 0)[1]:
        raise LabError(f"{' '.join(words)} failed:\n{container.output}")


def timed(action, *args):
    began = time.perf_counter()
    action(*args)
    return time.perf_counter() - began


def create_to_delete(container):
    """Seconds for create, start, the exit of `true`, and delete, as an engine calls them."""
    pid_file = container.bundle / "pid"

    def live():
        call(
            container, "create", "--bundle", container.bundle, "--pid-file", pid_file, container.id
        )
        call(container, "start", container.id)
        if os.waitpid(int(pid_file.read_text()), 0)[1]:
            raise LabError(f"the container failed:\n{container.output}")
        call(container, "delete", container.id)

    if not (container.bundle / "config.json").exists():
        container.write_spec()
    seconds = timed(live)
    system.remove(container.bundle)
    return seconds


def in_rounds(cases, rounds):
    """Each case's samples, after one round that warms the caches."""
    samples = {name: [] for name in cases}
    order = list(cases)
    shuffler = random.Random(1)
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(cases[name]())
    return {name: values[1:] for name, values in samples.items()}


def ratio(samples, baseline):
    """The median of the rounds' ratios, and their quartiles."""
    low, middle, high = statistics.quantiles(
        [one / base for one, base in zip(samples, baseline, strict=True)]
    )
    return f"{middle:5.2f}  ({low:.2f} to {high:.2f})"


def milliseconds(samples):
    return 1000 * statistics.median(samples)


def print_ratios(title, samples, baseline):
    print(f"\n{title:<44}     ms  ratio  (quartiles)")
    for name, values in samples.items():
        compared = "" if name == baseline else ratio(values, samples[baseline])
        print(f"  {name:<42} {milliseconds(values):6.1f}  {compared}", flush=True)
