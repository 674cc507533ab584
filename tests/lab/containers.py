"""Real containers, under real runtimes, on the simulated host."""

import functools
import itertools
import json
import os
import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.lab import gpus, modules, parts, spec, system
from tests.lab.base import BUNDLE, STATE, SYSTEM_PATH, LabError, checked, run, sh, wait_for, write
from tests.lab.host import control_nodes

_numbers = itertools.count()


class Report(dict):
    """The JSON of `probe report`."""

    @property
    def present_minors(self):
        """The minors of the GPU nodes in /dev."""
        nodes = self["nodes"].items()
        return {node["minor"] for path, node in nodes if re.fullmatch(r"/dev/nvidia\d+", path)}

    @property
    def allowed_minors(self):
        """The minors of the GPUs that the device cgroup allows."""
        return self._numbered("nvidia")

    @property
    def allowed_caps(self):
        return self._numbered("nvidia-cap")

    @property
    def cuda_version(self):
        """What cuDriverGetVersion answers, or None if there is no libcuda."""
        return self["cuda"].get("version")

    def _numbered(self, prefix):
        suffixes = (name.removeprefix(prefix) for name in self["allowed"])
        return {int(suffix) for suffix in suffixes if suffix.isdigit()}


class Counts(NamedTuple):
    opens: int
    denials: int
    wrongful: int


@functools.cache
def image_root(name="image", userns=False):
    """An image, unpacked with the nodes in /probe. For a user namespace, its root owns it."""
    root = STATE / "images" / f"{name}{'-userns' if userns else ''}"
    system.remove(root)
    root.mkdir(parents=True)
    sh("tar", "-C", root, "--numeric-owner", "-xf", parts.path(name) / "rootfs.tar")
    (root / "probe").mkdir()
    umask = os.umask(0)
    for node, numbers in _shipped_nodes():
        os.mknod(f"{root}/probe/{node}", 0o20666, os.makedev(*numbers))
    os.umask(umask)
    if userns:
        sh("chown", "-hR", f"{spec.MAPPED_ROOT}:{spec.MAPPED_ROOT}", root)
    return root


def _shipped_nodes():
    majors = modules.majors()
    yield from control_nodes().items()
    yield "unrelated", (majors["unrelated"], 0)
    for minor in range(gpus.MAX_GPUS):
        yield f"nvidia{minor}", (gpus.NVIDIA_MAJOR, minor)
    for minor in range(gpus.CONFIG_CAP, gpus.cap_minor(8, 0)):
        yield f"nvidia-cap{minor}", (majors["nvidia-caps"], minor)
    for minor in range(4):
        yield f"channel{minor}", (majors["nvidia-caps-imex-channels"], minor)


def runtime_program(name):
    return parts.path(name) / "bin" / name.split("-")[0]


@functools.cache
def runtime_path(name):
    """A value for PATH on which `runc` is this runtime."""
    link = STATE / "runtimes" / name / "runc"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(runtime_program(name))
    return f"{link.parent}:{SYSTEM_PATH}"


def product_program(name):
    """A program of the bundle, by its name or its path. An absolute path is itself."""
    for path in (BUNDLE / "bin" / name, BUNDLE / "compat" / name, BUNDLE / name):
        if path.is_file():
            return path
    raise LabError(f"{BUNDLE} has no {name}: run `make bundle`")


class Container:
    """A bundle. Change `spec` and `rootfs` freely until it is created."""

    def __init__(
        self,
        host,
        *,
        gpus=None,
        env=None,
        args=("sleep", "86400"),
        via="hook",
        stage="prestart",
        program=None,
        runtime="runc",
        systemd=None,
        image="image",
        privileged=False,
        user=(0, 0),
        read_only=False,
        userns=False,
        mounts=(),
        devices=(),
    ):
        if via not in ("hook", "shim", "none"):
            raise ValueError(f"via is hook, shim or none, not {via!r}")
        self.id = f"lab{os.getpid()}n{next(_numbers)}"
        self.bundle = host.scratch / self.id
        self.rootfs, self.upper = self.bundle / "rootfs", self.bundle / "upper"
        self.systemd = os.path.isdir("/run/systemd/system") if systemd is None else systemd
        self.unit = f"lab-{self.id}.scope" if self.systemd else None
        self.env = {"PATH": runtime_path(runtime)}
        flags = ["--systemd-cgroup"] if self.systemd else []
        self._runtime = self.command = [runtime_program(runtime), *flags]
        self._created = False

        visible = {} if gpus is None else {"NVIDIA_VISIBLE_DEVICES": gpus}
        self.spec = spec.default_spec(
            self.rootfs,
            args=args,
            env={**visible, **(env or {})},
            user=user,
            privileged=privileged,
            read_only=read_only,
            userns=userns,
            cgroups_path=f"system.slice:lab:{self.id}" if self.systemd else f"/{self.id}",
        )
        self.spec["mounts"] += mounts
        self.spec["linux"]["devices"] += map(spec.device, devices)
        self.spec["linux"]["resources"]["devices"] += map(spec.allow, devices)
        if via == "shim":
            self.command = [product_program(program or "gpuhook-runtime"), *flags]
        elif via == "hook":
            path = product_program(program or "gpuhook")
            hook = {"path": str(path), "args": [path.name, "prestart"]}
            self.spec["hooks"] = {stage: [{**hook, "env": [f"PATH={SYSTEM_PATH}"]}]}
        self._mount_overlay(image_root(image, userns))
        host.cleanups.callback(self.delete)

    def _mount_overlay(self, lower):
        work = self.bundle / "work"
        for directory in (self.rootfs, self.upper, work):
            directory.mkdir(parents=True)
        os.chown(self.upper, lower.stat().st_uid, lower.stat().st_gid)
        options = f"lowerdir={lower},upperdir={self.upper},workdir={work}"
        system.mount("overlay", self.rootfs, "overlay", options=options)

    def write_spec(self):
        """Write config.json, and return the bundle's directory."""
        write(self.bundle / "config.json", json.dumps(self.spec))
        return self.bundle

    def runtime(self, *args, **options):
        """Run the runtime, through the shim if there is one. Returns a CompletedProcess."""
        return run(*self.command, *args, **{"env": self.env, "cwd": self.bundle, **options})

    def run(self, *args, **options):
        """Run to the end, with `args` if given. Returns a CompletedProcess."""
        if args:
            self.spec["process"]["args"] = [str(arg) for arg in args]
        return self.runtime("run", "--bundle", self.write_spec(), self.id, **options)

    def report(self):
        """What the probe sees: by `exec` once started, and otherwise as the only process."""
        launch = self.exec if self._created else self.run
        return Report(json.loads(checked(launch("probe", "report")).stdout))

    def create(self):
        # The container keeps these, so pipes would never close.
        with (self.bundle / "output").open("a") as output:
            command = ("create", "--bundle", self.write_spec(), self.id)
            result = self.runtime(*command, stdout=output, stderr=output)
        result.stderr = self.output
        checked(result)
        self._created = True
        return self

    def start(self):
        if not self._created:
            self.create()
        checked(self.runtime("start", self.id))
        return self

    @property
    def output(self):
        """All that the runtime's `create`, its hooks and the container have printed."""
        return (self.bundle / "output").read_text(errors="replace")

    def state(self):
        return json.loads(checked(self.runtime("state", self.id)).stdout)

    @functools.cached_property
    def pid(self):
        return self.state()["pid"]

    @property
    def cgroup(self):
        """The directory of the process's cgroup; on v1, in the devices hierarchy."""
        controller = "devices" if spec.cgroup_version() == 1 else ""
        lines = Path(f"/proc/{self.pid}/cgroup").read_text()
        path = re.search(rf"^\d+:{controller}:/(.*)$", lines, re.MULTILINE)[1]
        return Path("/sys/fs/cgroup", controller, path)

    def exec(self, *args, **options):
        return self.runtime("exec", self.id, *args, **options)

    def update(self, *flags, resources=None):
        """`update` with flags, or with a `linux.resources` object as engines send it."""
        if resources is not None:
            flags += ("--resources", write(self.bundle / "resources.json", json.dumps(resources)))
        checked(self.runtime("update", *flags, self.id))

    def pause(self):
        checked(self.runtime("pause", self.id))

    def resume(self):
        checked(self.runtime("resume", self.id))

    def watch(self, allowed, denied):
        """Start with `probe watch` on two nodes: GPU minors, or paths in the container."""
        nodes = [f"/probe/nvidia{n}" if isinstance(n, int) else n for n in (allowed, denied)]
        self.spec["process"]["args"] = ["probe", "watch", *nodes]
        self.start().counts()
        return self

    def watch_from_now(self, allowed, denied):
        """As `watch`, by GPU minors, in a container that is running."""
        nodes = [f"/probe/nvidia{minor}" for minor in (allowed, denied)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        checked(self.runtime("exec", "--detach", self.id, "probe", "watch", *nodes, **quiet))
        self.counts()
        return self

    def counts(self, rounds=10):
        """The watch's counts, once it has gone `rounds` more; 0 for a paused container."""
        path = Path(f"/proc/{self.pid}/root/dev/shm/probe-watch")

        def read():
            if not path.parent.exists():
                raise LabError(f"the watch has ended: {self.output}")
            data = path.read_bytes() if path.exists() else b""
            return Counts(*struct.unpack("3Q", data)) if data else None

        goal = wait_for(read, "the watch to start").opens + rounds
        wait_for(lambda: read().opens >= goal, "the watch to go on")
        return read()

    def delete(self):
        """Kill and delete the container. Its bundle and root stay until the host is reset."""
        if Path("/run", self._runtime[0].name, self.id).exists():
            if self._created:
                # Old runtimes cannot kill a paused container.
                run(*self._runtime, "resume", self.id, env=self.env)
            run(*self._runtime, "delete", "--force", self.id, env=self.env)
        self._created = False
        self.__dict__.pop("pid", None)


class Containers:
    """Makes containers, which the host's next reset deletes. Options are those of `Container`."""

    def __init__(self, host):
        self.host = host

    def make(self, **options):
        return Container(self.host, **options)

    def run(self, *args, **options):
        return self.make(**{"args": ["true"], **options}).run(*args)

    def report(self, **options):
        return self.make(**options).report()

    def start(self, **options):
        return self.make(**options).start()

    def watch(self, allowed, denied, **options):
        return self.make(**options).watch(allowed, denied)


def gpuhook(*args, program="gpuhook", **options):
    """Run a program of the bundle, with runc on PATH. Returns a CompletedProcess."""
    env = {"PATH": runtime_path("runc"), **options.pop("env", {})}
    return run(product_program(program), *args, env=env, **options)
