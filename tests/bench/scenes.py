"""What is measured. Each scene prints its own table."""

import shutil
import subprocess
import time
from pathlib import Path

from hook.driver.store import search
from tests.bench import plot
from tests.bench.timing import call, create_to_delete, in_rounds, milliseconds, print_ratios, timed
from tests.lab import parts, system
from tests.lab.base import BUNDLE, LabError, checked, sh, wait_for
from tests.lab.containers import Containers, gpuhook, product_program, runtime_program
from tests.lab.engines import IMAGE, Engines, report_of
from tests.lab.host import product_processes
from tests.lab.ways import make_by

PLAIN = "the runtime alone"
WAYS = ("shim", "hook", "cdi")
RUNTIMES = ("runc-1.1.5", "runc", "crun")


class Bench:
    def __init__(self, host, rounds, toolkit, runtimes):
        self.host, self.rounds, self.toolkit, self.runtimes = host, rounds, toolkit, runtimes
        self.containers = Containers(host)

    def reset(self, root="/"):
        self.host.reset()
        self.host.uninstall()
        # The shim gives every capability, so a driver with its graphics files is the honest case.
        self.host.install(root=root, extras=["graphics"])
        # A start watches a file that is this young, in case it is still being written.
        time.sleep(search._SETTLING_SECONDS)
        checked(gpuhook("refresh"))

    def make(self, **options):
        usual = {"via": "hook", "image": "image-400", "runtime": self.runtimes[0], "args": ["true"]}
        return make_by(self.containers, **{**usual, **options})

    def starter(self, before=lambda: None, **options):
        _require_gpu(self.make(**options).report(), bool(options.get("gpus")), options)

        def start():
            before()
            return create_to_delete(self.make(**options))

        return start

    def compare(self, title, cases, rounds=None, **common):
        """Print and return the samples of `cases`, which are options of a container."""
        starters = {name: self.starter(**common, **options) for name, options in cases.items()}
        samples = in_rounds(
            {PLAIN: self.starter(via="none", **_setting(common)), **starters}, rounds or self.rounds
        )
        print_ratios(title, samples, PLAIN)
        return samples

    def ratios(self):
        programs = {"": {}}
        if self.toolkit:
            names = {"shim": "nvidia-container-runtime", "hook": "nvidia-container-runtime-hook"}
            programs["other toolkit: "] = {via: self.toolkit / name for via, name in names.items()}
        cases = {
            f"{prefix}{label}, {via}": {"gpus": gpus, "via": via, "program": paths.get(via)}
            for prefix, paths in programs.items()
            for label, gpus in (("one GPU", "0"), ("no GPU", None))
            for via in WAYS
            if via != "cdi" or (gpus and not prefix)
        }
        for runtime in self.runtimes:
            version = sh(runtime_program(runtime), "--version").splitlines()[0]
            self.compare(f"Create to delete, {version}", cases, runtime=runtime)

        def asker(**options):
            container = self.make(args=["sleep", "999"], **options).start()
            return lambda: timed(call, container, "state", container.id)

        askers = {
            f"{prefix}shim": asker(via="shim", program=paths.get("shim"))
            for prefix, paths in programs.items()
        }
        print_ratios(
            "state", in_rounds({PLAIN: asker(via="none"), **askers}, 3 * self.rounds), PLAIN
        )

    def docker(self):
        """All of `docker run --rm`. The lab's engines need systemd."""
        engines = Engines(self.host)
        if not engines.has_systemd:
            return
        engines.start_docker("--storage-driver=overlay2")
        checked(gpuhook("install", "--engine=docker", "--force-restart"))
        cases = {
            PLAIN: (),
            "one GPU, --gpus": ("--gpus=device=0",),
            "one GPU, --device": ("--device=nvidia.com/gpu=0",),
            "one GPU, --runtime": ("--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=0"),
            "no GPU, --runtime": ("--runtime=nvidia",),
        }

        def runner(name, flags):
            _require_gpu(report_of(engines.docker_run("--rm", *flags)), "one GPU" in name, flags)
            command = ["/usr/bin/docker", "run", "--rm", "--network=none", *flags, IMAGE, "true"]
            return lambda: timed(subprocess.check_call, command)

        samples = in_rounds(
            {name: runner(name, flags) for name, flags in cases.items()}, self.rounds
        )
        print_ratios(f"docker run, Docker {engines.docker_info()['ServerVersion']}", samples, PLAIN)

    def footprint(self):
        """A program's peak counts its parent's size before exec, so a small `time` starts it."""
        report = self.host.scratch / "peak"
        measure = [str(parts.path("time") / "usr/bin/time"), "-f", "%M", "-o", str(report)]
        print("\nPeak memory of gpuhook's process, MB")
        for via in ("shim", "hook"):
            forget_driver()
            for state in ("first", "warm"):
                container = self.make(gpus="0", via=via)
                if via == "hook":
                    (hook,) = container.spec["hooks"]["prestart"]
                    hook.update(path=measure[0], args=[*measure, hook["path"], "prestart"])
                    checked(container.run())
                else:
                    command = (
                        product_program("gpuhook-runtime"),
                        "create",
                        "-b",
                        container.write_spec(),
                        "x",
                    )
                    sh(*measure, *command, env=self.idle_runtime())
                print(f"  {via}, {state} start: {int(report.read_text()) * 1024 / 1e6:.1f}")
        forget_driver()
        sh(*measure, product_program("gpuhook"), "explain", self.make(gpus="0").write_spec())
        # A start detaches the survey, where `time` cannot see it.
        print(f"  explain, which waits for its survey: {int(report.read_text()) * 1024 / 1e6:.1f}")
        size = sum(path.lstat().st_size for path in BUNDLE.rglob("*") if not path.is_dir())
        print(f"The bundle's size: {size / 1e6:.1f} MB")

    def idle_runtime(self):
        """An environment in which the shim's runtime does nothing."""
        directory = self.host.scratch / "idle"
        directory.mkdir(exist_ok=True)
        shutil.copy("/bin/true", directory / "runc")
        return {"PATH": str(directory)}

    def cold(self):
        few = max(self.rounds // 10, 4)
        each_way = {via: {"via": via} for via in WAYS}
        self.compare(
            "First start, store by hard links", each_way, few, gpus="0", before=forget_driver
        )
        self.host.nvml.crawl(2)
        self.compare("NVML takes 2 s: first start", each_way, 4, gpus="0", before=forget_driver)
        inits = len(self.host.nvml.inits)
        self.compare("NVML takes 2 s: later starts", each_way, gpus="0")
        print(f"  NVML initialisations during these: {len(self.host.nvml.inits) - inits}")
        self.reset(root="/run/nvidia/driver")
        self.compare("First start, store by copying", each_way, few, gpus="0", before=forget_driver)

    def growth(self):
        def listed(names):
            return {
                f"{count}, {via}": {"via": via, "gpus": ",".join(names[:count])}
                for via in WAYS
                for count in (1, 8, 80)
            }

        each_way = {via: {"via": via} for via in WAYS}
        self.compare("4,000 libraries", each_way, gpus="0", image="image-4000")
        self.host.set_gpus(80)
        checked(gpuhook("refresh"))
        self.compare("GPUs, of 80", listed([str(index) for index in range(80)]))
        self.host.set_gpus(12)
        migs = [mig.uuid for index in range(12) for mig in self.host.partition(index, 7)]
        checked(gpuhook("refresh"))
        self.compare("MIG devices, of 84", listed(migs))
        self.reset()
        for containers, mounts in ((10, 100), (90, 900)):
            for _ in range(containers):
                self.containers.start(gpus="1")
            for _ in range(mounts):
                point = self.host.scratch / f"mount{len(list(self.host.scratch.iterdir()))}"
                point.mkdir()
                system.mount("filler", point, "tmpfs")
            total = len(Path("/proc/mounts").read_text().splitlines())
            running = len(list(Path("/run/runc").iterdir()))
            self.compare(f"{running} containers, {total} mounts", each_way, gpus="0")

    def parts(self):
        """Where the time goes, by differences between whole runs."""

        def edited_spec():
            container = self.make(gpus="0", via="none")
            shim = product_program("gpuhook-runtime")
            sh(shim, "create", "-b", container.write_spec(), "x", env=self.idle_runtime())
            return create_to_delete(container)

        def idle_shim(*args):
            def sample():
                container = self.make(gpus="0", via="shim")
                container.env = self.idle_runtime()
                seconds = timed(call, container, *args, "-b", container.write_spec(), "x")
                system.remove(container.bundle)
                return seconds

            return sample

        samples = in_rounds(
            {
                "plain": self.starter(via="none"),
                "shim": self.starter(via="shim", gpus="0"),
                "hook": self.starter(via="hook", gpus="0"),
                "cdi": self.starter(via="cdi", gpus="0"),
                "edited": edited_spec,
                "python": idle_shim("--version"),
            },
            self.rounds,
        )
        ms = {name: milliseconds(values) for name, values in samples.items()}
        labels = (
            "plain runc",
            "starting Python, and reading the arguments",
            "the other imports, the plan, and carrying it out",
            "runc's work on what the shim added",
        )
        runc_extra = ms["edited"] - ms["plain"]
        bars = {
            "shim": (
                ms["plain"],
                ms["python"],
                ms["shim"] - ms["edited"] - ms["python"],
                runc_extra,
            ),
            **{
                via: (ms["plain"], ms["python"], ms[via] - ms["plain"] - ms["python"], 0)
                for via in ("hook", "cdi")
            },
        }
        medians = ", ".join(f"{name} {value:.1f}" for name, value in ms.items())
        print(f"\nWhere the time goes, ms: {medians}")
        named = {name: dict(zip(labels, one, strict=True)) for name, one in bars.items()}
        print(plot.stacked_bars(named))


def _require_gpu(report, is_asked_for, case):
    """Doing nothing would be fastest."""
    if is_asked_for != bool(report.allowed_minors and report.cuda_version):
        raise LabError(f"with {case}, the container got {report}")


def _setting(options):
    return {name: options[name] for name in ("image", "runtime") if name in options}


def forget_driver():
    wait_for(lambda: not product_processes(), "the last survey to end")
    system.remove("/var/lib/gpuhook", "/run/gpuhook")
