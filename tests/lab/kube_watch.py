"""A running `gpuhook watch`. As a program, in a lab, it measures what an idle one costs."""

import contextlib
import http.client
import os
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.lab.base import SYSTEM_PATH, LabError, wait_for
from tests.lab.containers import Containers, product_program
from tests.lab.host import Host


def fetch(path, port=9412, address="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(address, port, timeout=120)) as connection:
        try:
            connection.request("GET", path)
        except ConnectionRefusedError:
            return None, ""
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics():
    """By name without `gpuhook_`, and with a label's value after a colon."""
    return {
        ":".join((sample.name.removeprefix("gpuhook_"), *sample.labels.values())): sample.value
        for family in text_string_to_metric_families(fetch("/metrics")[1])
        for sample in family.samples
    }


class Watch:
    """Ready once made, and ended at the host's next reset."""

    def __init__(self, host, *options, env=(), cwd=None):
        self._log = host.scratch / "watch.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [product_program("gpuhook"), "watch", *options],
                env={"PATH": SYSTEM_PATH, **dict(env)},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        host.cleanups.callback(self.stop)
        self.until(lambda: fetch("/healthz")[0] == 200, "the first round")

    def stop(self):
        self.process.terminate()
        return self.process.wait()

    @property
    def said(self):
        return self._log.read_text()

    def until(self, condition, what):
        def check():
            if self.process.poll() is not None:
                raise LabError(f"watch ended with {self.process.returncode}:\n{self.said}")
            return condition()

        return wait_for(check, what)

    def until_metric(self, name, at_least=1):
        self.until(lambda: metrics().get(name, 0) >= at_least, f"{name} to reach {at_least}")

    def more_rounds(self, count=2):
        self.until_metric("watch_rounds_total:ok", metrics()["watch_rounds_total:ok"] + count)

    def proc(self, name):
        return Path(f"/proc/{self.process.pid}/{name}")

    def megabytes(self, field="VmRSS"):
        fields = dict(line.split(":", 1) for line in self.proc("status").read_text().splitlines())
        return int(fields[field].split()[0]) * 1024 / 1e6

    def cpu_seconds(self):
        """Its own, and that of the rounds that have ended."""
        ticks = [int(n) for n in self.proc("stat").read_text().rpartition(")")[2].split()[11:15]]
        return sum(ticks[:2]) / os.sysconf("SC_CLK_TCK"), sum(ticks[2:]) / os.sysconf("SC_CLK_TCK")


def measure(seconds=305, scrape_seconds=15):
    host = Host()
    with host.cleanups:
        containers = Containers(host)
        for gpu in host.gpus:
            containers.start(gpus=gpu.uuid, via="shim")
        watch = Watch(host)
        before, started = watch.cpu_seconds(), time.monotonic()
        while (left := started + seconds - time.monotonic()) > 0:
            time.sleep(min(left, scrape_seconds))
            rounds = metrics()["watch_rounds_total:ok"] - 1
        own, children = (
            100 * (end - start) / (time.monotonic() - started)
            for start, end in zip(before, watch.cpu_seconds(), strict=True)
        )
        print(f"{seconds} s, {len(host.gpus)} GPU containers, {rounds:.0f} rounds")
        print(
            f"memory: {watch.megabytes():.0f} MB resident, at most {watch.megabytes('VmHWM'):.0f}"
        )
        print(f"of a core: {own + children:.2f}% ({own:.2f}% itself, {children:.2f}% its rounds)")


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:]))
