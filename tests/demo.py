"""`make demo`: start a real container through the bundled hook, update it, and attach a GPU.

It uses the host's GPUs when there are some, and otherwise the lab. It needs only the standard
library, and writes nothing outside the cache.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests.lab import parts, spec
from tests.lab.base import BUNDLE, CACHE_ROOT, STATE, LabError, checked, run, sh

GPUHOOK = BUNDLE / "bin/gpuhook"


def has_real_gpu():
    return any(Path("/proc/driver/nvidia/gpus").glob("*"))


def relaunch():
    """Go on where our mounts and files vanish with us."""
    myself = [sys.executable, "-m", "tests.demo"]
    if has_real_gpu():
        print("Using this host's NVIDIA driver and GPUs.", flush=True)
        for name in ("runc", "image"):
            parts.path(name)
        os.execvp("unshare", ["unshare", "--mount", "--propagation=private", *myself, "--host"])
    print(
        "No NVIDIA GPU here, so using the lab. Its eight GPUs, kernel module and NVML are\n"
        "simulated. runc, the cgroups and NVIDIA's libcuda are real.",
        flush=True,
    )
    lab = f"v{spec.cgroup_version()}"
    os.execv(
        sys.executable, [sys.executable, "-m", "tests.lab", "run", lab, "--", *myself, "--lab"]
    )


def hide_run_directory(scratch):
    """gpuhook and runc keep state in /run. Give them another, with what the driver has there."""
    run_dir = scratch / "run"
    run_dir.mkdir()
    for kept in filter(Path.is_dir, [*Path("/run").glob("nvidia*"), STATE]):
        (run_dir / kept.name).mkdir()
        sh("mount", "--rbind", kept, run_dir / kept.name)
    sh("mount", "--rbind", run_dir, "/run")


def make_bundle(bundle, gpus, wanted, env):
    rootfs = bundle / "rootfs"
    (rootfs / "probe").mkdir(parents=True)
    sh("tar", "-C", rootfs, "-xf", parts.path("image") / "rootfs.tar")
    # The image brings a node for every GPU, so that only the cgroup can keep it from them.
    for gpu in gpus:
        os.mknod(rootfs / f"probe/nvidia{gpu['minor']}", 0o20666, os.makedev(195, gpu["minor"]))
    config = spec.default_spec(
        rootfs,
        args=["sleep", "600"],
        env={"NVIDIA_VISIBLE_DEVICES": str(wanted["index"])},
        user=(0, 0),
        privileged=False,
        read_only=False,
        userns=False,
        cgroups_path=f"/gpuhook-demo-{os.getpid()}",
    )
    hook_env = [f"{name}={value}" for name, value in env.items()]
    config["hooks"] = {
        "prestart": [{"path": str(GPUHOOK), "args": ["gpuhook", "prestart"], "env": hook_env}]
    }
    (bundle / "config.json").write_text(json.dumps(config))


def demonstrate(scratch, store):
    config = scratch / "config.toml"
    config.write_text(
        f"nvidia-container-cli.load-kmods = false\ngpuhook.store = {json.dumps(str(store))}\n"
    )
    env = {"PATH": os.environ["PATH"], "NVIDIA_CTK_CONFIG_FILE_PATH": str(config)}
    print(f"\n$ gpuhook info\n{sh(GPUHOOK, 'info', env=env)}")
    gpus = [
        gpu
        for gpu in json.loads(sh(GPUHOOK, "info", "--json", env=env))["gpus"]
        if not gpu["fault"]
    ]
    if not gpus:
        raise LabError("no GPU of this host can be used; run `gpuhook doctor`")
    wanted = gpus[min(1, len(gpus) - 1)]
    make_bundle(scratch / "bundle", gpus, wanted, env)

    runc = parts.path("runc") / "bin/runc"
    print(f"$ runc run --detach demo    # with NVIDIA_VISIBLE_DEVICES={wanted['index']}")
    # The container keeps these, so pipes would never close.
    with (scratch / "output").open("w") as output:
        command = ("run", "--detach", "--bundle", scratch / "bundle", "demo")
        started = run(runc, *command, stdout=output, stderr=output)
    try:
        started.stderr = (scratch / "output").read_text()
        checked(started)
        tour(runc, env, gpus, wanted)
    finally:
        run(runc, "delete", "--force", "demo")


def tour(runc, env, gpus, wanted):
    def look(*expected):
        report = json.loads(sh(runc, "exec", "demo", "probe", "report"))
        opened = [gpu for gpu in gpus if f"nvidia{gpu['minor']}" in report["allowed"]]
        for verdict, them in ("allowed", opened), ("denied", [g for g in gpus if g not in opened]):
            print(f"  {verdict} GPUs: {' '.join(str(gpu['index']) for gpu in them) or 'none'}")
        if opened != [gpu for gpu in gpus if gpu in expected] or not report["cuda"].get("version"):
            raise LabError(f"the container does not have exactly what it was given: {report}")
        return report

    def gpuhook(*args):
        print(f"\n$ gpuhook {' '.join(args)}\n{sh(GPUHOOK, *args, env=env)}", end="")

    report = look(wanted)
    print(f"  nodes: {' '.join(sorted(report['nodes']))}")
    print(f"  libcuda: {report['cuda']['file']}")
    print(f"  cuDriverGetVersion: {report['cuda']['version']}")

    # A host need not give the container's cgroup a CPU controller.
    controllers = Path("/sys/fs/cgroup/cgroup.controllers")
    has_cpu = not controllers.exists() or "cpu" in controllers.read_text().split()
    flags = ("--cpu-share", "512") if has_cpu else ()
    print(f"\n$ runc update {' '.join((*flags, 'demo'))}")
    sh(runc, "update", *flags, "demo")
    look(wanted)

    if second := next((gpu for gpu in gpus if gpu != wanted), None):
        gpuhook("attach", "demo", "--device", str(second["index"]))
        look(wanted, second)
        ending = f"and was given GPU {second['index']} while it ran"
    else:
        gpuhook("detach", "demo", "--device", str(wanted["index"]))
        look()
        gpuhook("attach", "demo", "--device", str(wanted["index"]))
        look(wanted)
        ending = "and gave it up and got it back while it ran"
    gpuhook("ps", "demo")
    print(
        f"\nThe container loads NVIDIA's libcuda. It kept GPU {wanted['index']} through an update,"
    )
    print(f"{ending}.")


def main(args):
    if not args:
        relaunch()
    if args == ["--lab"]:
        from tests.lab.host import Host

        host = Host()
        with host.cleanups:
            demonstrate(host.scratch, "/var/lib/gpuhook/store")
        return
    with tempfile.TemporaryDirectory(dir=CACHE_ROOT) as directory:
        scratch = Path(directory)
        sh("mount", "-t", "tmpfs", "-o", "mode=755", "demo", scratch)
        try:
            hide_run_directory(scratch)
            demonstrate(scratch, CACHE_ROOT / "demo-store")
        finally:
            sh("umount", "--lazy", scratch)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except LabError as error:
        sys.exit(f"demo: {error}")
