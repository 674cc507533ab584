"""Batch jobs, and the programs that call nvidia-container-cli themselves."""

import itertools
import os
import stat
from pathlib import Path

import cgroups
from cgroups import bpf, ebpf
from tests.lab import gpus, parts, spec, system
from tests.lab.base import BUNDLE, CACHE, SOURCES, SYSTEM_PATH, run, sh, wait_for, write
from tests.lab.containers import product_program

UID = 4242
_AS_USER = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups")
_numbers = itertools.count()


class Job:
    """A cgroup as Slurm makes it: everything is allowed but the GPUs and MIG devices of others.

    Its user has no runtime directory, though sbatch passes the variable on.
    """

    def __init__(self, host, indices, migs=None):
        others = [(gpus.NVIDIA_MAJOR, gpu.minor) for gpu in host.gpus if gpu.index not in indices]
        others += [
            (host.majors["nvidia-caps"], minor)
            for gpu in host.gpus
            for mig in gpu.migs
            for minor in mig.caps
            if migs is not None and mig not in migs
        ]
        hierarchy = cgroups.hierarchy()
        self.cgroup = Path(hierarchy.path, f"job-{next(_numbers)}")
        self.cgroup.mkdir()
        host.cleanups.callback(self._end)
        if hierarchy.version == 1:
            for major, minor in others:
                (self.cgroup / "devices.deny").write_text(f"c {major}:{minor} rwm")
        else:
            policy = [cgroups.Rule("a", None, None, "rwm")]
            policy += [cgroups.Rule("c", *numbers, "rwm", False) for numbers in others]
            code = ebpf.from_policy(policy)
            with bpf.open_cgroup(str(self.cgroup)) as cgroup, bpf.load(code) as program:
                bpf.attach(cgroup, program)

    def _end(self):
        wait_for(lambda: not (self.cgroup / "cgroup.procs").read_text(), "the job to end")
        self.cgroup.rmdir()

    def as_root(self, *command, env=None):
        enter = f'echo $$ >{self.cgroup}/cgroup.procs && exec "$@"'
        return run("sh", "-c", enter, "-", *command, env={"PATH": SYSTEM_PATH, **(env or {})})

    def as_user(self, *command, env=None):
        session = {"XDG_RUNTIME_DIR": f"/run/user/{UID}", "HOME": "/nonexistent"}
        return self.as_root(*_AS_USER, "env", "-C", "/", *command, env={**session, **(env or {})})


class Callers:
    def __init__(self, host):
        self.host = host
        for directory in {*BUNDLE.parents, *CACHE.parents}:
            directory.chmod(directory.stat().st_mode | stat.S_IXOTH)
        for name in ("gpuhook", "nvidia-container-cli"):
            link = Path("/usr/bin", name)
            link.symlink_to(product_program(name))
            host.cleanups.callback(link.unlink)
        self._add_line("/etc/passwd", f"lab:x:{UID}:{UID}::/nonexistent:/bin/sh")
        self._add_line("/etc/group", f"lab:x:{UID}:")

    def _add_line(self, path, line):
        before = Path(path).read_text() if os.path.exists(path) else ""
        write(path, f"{before}{line}\n")
        self.host.cleanups.callback(write, path, before)

    def root(self, owner=UID):
        """A new copy of the image, in which `report` runs the probe on the GPUs in /dev."""
        root = self.host.scratch / f"container-{next(_numbers)}/rootfs"
        root.mkdir(parents=True)
        sh("tar", "-C", root, "-xf", parts.path("image") / "rootfs.tar")
        script = """#!/bin/sh -e
            [ ! -e /usr/bin/nvidia-smi ] || nvidia-smi --help >/dev/null
            mkdir -p /probe; rm -f /probe/*
            ln -s $(ls /dev/nvidiactl /dev/nvidia[0-9]* 2>/dev/null) /probe
            probe report"""
        write(root / "usr/bin/report", script, 0o755)
        sh("chown", "-hR", f"{owner}:{owner}", root.parent)
        return root

    def enroot(self, job, root, *flags, command="report", own_dev=True, remap_root=True, env=None):
        """What `enroot start` does, with `flags` as its hook makes them of the variables."""
        user = ["--map-root-user"] if remap_root else ["--map-current-user", "--keep-caps"]
        env = {"OWN_DEV": "y" * own_dev, "COMMAND": command, **(env or {})}
        script = SOURCES / "enroot.sh"
        return job.as_user("unshare", *user, "--mount", "bash", script, root, *flags, env=env)

    def lxc(self, root, variables, command="report"):
        """Run an unprivileged container, with LXC's own hook. `root` is the mapped root's."""
        lxc, home = parts.path("lxc"), root.parent
        mount_point = home / "mounted"
        mount_point.mkdir(exist_ok=True)
        lines = [
            f"lxc.rootfs.path = dir:{root}",
            f"lxc.rootfs.mount = {mount_point}",
            *(f"lxc.idmap = {kind} 0 {spec.MAPPED_ROOT} 65536" for kind in "ug"),
            "lxc.net.0.type = empty",
            "lxc.mount.auto = proc:mixed",
            "lxc.console.path = none",
            f"lxc.hook.mount = {lxc}/usr/share/lxc/hooks/nvidia",
            *(f"lxc.environment = {name}={value}" for name, value in variables.items()),
        ]
        config, log = write(home / "config", "\n".join([*lines, ""])), home / "log"
        self.host.cleanups.callback(system.remove, "/run/lxc")
        options = ["-F", "-n", home.name, "-P", home.parent, "-f", config, "-o", log, "-l", "DEBUG"]
        start = [lxc / "bin/lxc-start", *options, "--", "/bin/sh", "-c", f"({command}) >/said"]
        result = run(*start, env={"PATH": SYSTEM_PATH})
        said = root / "said"
        result.stdout = said.read_text() if said.exists() else ""
        lines = log.read_text().splitlines(keepends=True)
        result.stderr += "".join(line for line in lines if "produced output" in line)
        return result

    def apptainer(self, start, root, *flags, env=None, command="report"):
        """`start` is a job's `as_user` or `as_root`."""
        program = parts.path("apptainer") / "bin/apptainer"
        # The lab's root may lack some capabilities, and Apptainer would ask for them all.
        words = ["exec", "--nvccli", "--no-home", "--no-privs", *flags, root, "sh", "-c", command]
        return start(program, *words, env={"HOME": str(root.parent), **(env or {})})
