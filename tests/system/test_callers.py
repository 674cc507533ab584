"""Batch jobs, enroot, LXC and Apptainer, which call nvidia-container-cli themselves."""

import itertools
import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import parts, spec
from tests.lab.base import checked, run, sh, wait_for
from tests.lab.callers import UID, Callers, Job
from tests.lab.containers import product_program, runtime_path
from tests.lab.engines import Engines, report_of
from tests.lab.host import product_processes

pytestmark = pytest.mark.labs("v2")

DRIVER_DIR = "/usr/lib/gpuhook-driver"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
SPEC = Path("/run/cdi/nvidia.yaml")
CAPABILITIES = ("compute", "compat32", "display", "graphics", "utility", "video")
CUDA = ("--compute", "--utility")


@pytest.fixture
def callers(host):
    return Callers(host)


def minors(host, *indices):
    return {host.gpus[index].minor for index in indices}


def assert_gets(result, host, *indices):
    report = report_of(result)
    assert report.present_minors == report.allowed_minors == minors(host, *indices)
    assert report.cuda_version == host.driver.cuda_version


def listed(start):
    """Each GPU's index and UUID, read as Incus reads them."""
    lines = checked(start("nvidia-container-cli", "info", "--csv")).stdout.splitlines()
    rows = [line.split(",") for line in lines if line][3:]
    return [(int(row[0]), row[4]) for row in rows]


def numbered(host, *indices):
    return [(number, host.gpus[index].uuid) for number, index in enumerate(indices)]


@pytest.mark.labs("v1", "v2")
def test_root_in_a_job_leaves_the_hosts_numbering_alone(host, containers, callers):
    job = Job(host, [5, 6])
    assert listed(job.as_root) == numbered(host, 5, 6)
    assert listed(job.as_root) == numbered(host, 5, 6)
    assert len(host.nvml.inits) == 1
    assert "2 found" in job.as_root("gpuhook", "doctor").stdout
    assert "outside the job" in checked(job.as_root("gpuhook", "refresh")).stdout
    assert not SPEC.exists()
    assert not [*Path("/var/lib/gpuhook").rglob("*gpus.json")]
    assert containers.report(gpus="0").allowed_minors == minors(host, 0)

    sh("gpuhook", "refresh")
    published = SPEC.read_text()
    checked(job.as_root("gpuhook", "refresh"))
    generated = job.as_root("gpuhook", "cdi", "generate", f"--output={SPEC}")
    assert generated.returncode == 1 and "outside the job" in generated.stderr
    assert "is wrong about" not in job.as_root("gpuhook", "doctor").stdout
    assert SPEC.read_text() == published
    asked = len(host.nvml.inits)
    assert containers.report(gpus="all").allowed_minors == minors(host, *range(8))
    assert listed(Job(host, [1, 7]).as_user) == numbered(host, 1, 7)
    assert listed(Job(host, []).as_user) == []
    assert len(host.nvml.inits) == asked


def test_a_job_without_nvml_gets_its_own_numbering_from_procfs(host, containers, callers):
    host.nvml.fail(18)
    job = Job(host, [5, 6])
    assert listed(job.as_user) == listed(job.as_root) == numbered(host, 5, 6)
    host.nvml.heal()
    assert listed(run) == numbered(host, *range(8))


def test_a_job_on_a_mig_device_has_that_one_only(host, callers):
    host.set_gpus(1)
    migs = host.partition(0, 3)
    job = Job(host, [0], migs[1:2])

    def caps(start, name):
        paths = checked(start("nvidia-container-cli", "list", f"--device={name}")).stdout.split()
        return {int(path.rpartition("cap")[2]) for path in paths if "nvidia-caps" in path}

    for _ in ("from a cold cache", "from the host's"):
        assert caps(job.as_root, "0:0") == caps(job.as_user, "all") == {*migs[1].caps}
        assert caps(run, "0:0") == {*migs[0].caps}
    assert caps(job.as_user, "0:0") == {*migs[1].caps}


def test_a_host_that_is_confined_as_a_whole_is_its_own(host, containers, callers):
    """Its first process has no more GPUs than any other, as in a container with an engine in it."""
    job = Job(host, [5, 6])
    containers.make()  # The image's nodes cannot be made from inside.
    for pid in (1, os.getpid()):
        home = Path(f"/proc/{pid}/cgroup").read_text().rpartition("::")[2].strip()
        (job.cgroup / "cgroup.procs").write_text(str(pid))
        host.cleanups.callback(Path(f"/sys/fs/cgroup{home}/cgroup.procs").write_text, str(pid))
    for via in ("hook", "shim"):
        assert containers.report(gpus="1", via=via).present_minors == minors(host, 6)
    assert len(host.nvml.inits) == 1
    sh("gpuhook", "refresh")
    assert [gpu.index for gpu in host.gpus if gpu.uuid in SPEC.read_text()] == [5, 6]


@pytest.mark.labs("v1", "v2")
def test_enroot_in_a_job(host, containers, callers):
    job, root = Job(host, [5, 6]), callers.root()
    host.make_socket("persistenced")
    assert_gets(callers.enroot(job, root, "--device=0", *CUDA), host, 5)
    assert not os.path.exists("/run/gpuhook") and not os.path.exists("/var/lib/gpuhook")
    paths = checked(job.as_user("nvidia-container-cli", "list")).stdout.split()
    assert {gpu.index for gpu in host.gpus if str(gpu.node) in paths} == {5, 6}
    assert all(map(os.path.exists, paths))

    containers.report(gpus="0")
    asked = len(host.nvml.inits)
    assert_gets(callers.enroot(job, root, "--device=all", *CUDA), host, 5, 6)
    assert_gets(
        callers.enroot(job, root, "--device=1", *CUDA, "--video", remap_root=False), host, 6
    )
    # With the host's /dev, only the job's cgroup keeps the others away.
    before = sorted(os.listdir("/dev"))
    report = report_of(callers.enroot(job, root, "--device=all", "--compute", own_dev=False))
    assert report.allowed_minors == minors(host, 5, 6)
    assert sorted(os.listdir("/dev")) == before
    for name in ("2", host.gpus[0].uuid):
        refused = callers.enroot(job, root, f"--device={name}", *CUDA)
        assert refused.returncode == 1
        assert f"{name}: unknown device" in refused.stderr
        assert "GPUs 0 to 1" in refused.stderr and "6 that this process may not" in refused.stderr
    assert len(host.nvml.inits) == asked


SOME_SETS = [("utility",), ("compute", "utility", "video"), CAPABILITIES]
EVERY_SET = [one for size in range(6) for one in itertools.combinations(CAPABILITIES, size + 1)]


@pytest.mark.parts("driver-550-graphics", "driver-550-compat32")
@pytest.mark.parametrize(
    "sets", [SOME_SETS, pytest.param(EVERY_SET, marks=pytest.mark.slow)], ids=["some", "every"]
)
def test_enroot_with_any_capabilities_and_nowhere_to_write(host, containers, callers, sets):
    host.install(extras=["graphics", "compat32"])
    os.unlink("/dev/nvidia-modeset")  # As on a node that has never drawn anything.
    job, root = Job(host, [5, 6]), callers.root()
    libraries = {
        "libcuda.so.1": {"compute", "video"},
        "libnvidia-ml.so.1": {"utility"},
        "libnvcuvid.so.1": {"video"},
        "libEGL_nvidia.so.0": {"graphics", "display"},
    }
    command = f"""for name in {shlex.join(libraries)}; do
            if [ -s {DRIVER_DIR}/lib/$name ]; then echo $name; fi
        done
        touch {DRIVER_DIR}/new 2>/dev/null && echo writable
        cat {PROFILE} >&2 || :"""
    for has_store in (False, True):
        if has_store:
            containers.report(gpus="0", env={"NVIDIA_DRIVER_CAPABILITIES": "all"})
        for names in sets:
            flags = ["--device=1", *(f"--{name}" for name in names)]
            result = checked(callers.enroot(job, root, *flags, command=command, own_dev=False))
            assert result.stdout.split() == [one for one, by in libraries.items() if by & {*names}]
            assert "warning" not in result.stderr
            has_profile = f"{1 << host.gpus[6].minor:#x}]" in result.stderr
            assert has_profile == bool({"graphics", "display"} & {*names})


@pytest.mark.parametrize("via", ["hook", "shim"])
def test_a_rootless_runtime_with_nowhere_to_write(host, containers, callers, via):
    container = containers.make(args=["report"], gpus="1", via=via, userns=True, read_only=True)
    container.spec["root"]["path"] = str(callers.root())
    container.spec["mounts"].append({"destination": "/probe", "type": "tmpfs", "source": "none"})
    linux = container.spec["linux"]
    del linux["resources"], linux["cgroupsPath"]
    linux["uidMappings"] = linux["gidMappings"] = [{"containerID": 0, "hostID": UID, "size": 1}]
    sh("chown", "-h", f"{UID}:{UID}", container.bundle, container.write_spec() / "config.json")
    runtime = product_program("gpuhook-runtime") if via == "shim" else "runc"
    command = ["--root", container.bundle / "state", "run", "-b", container.bundle, container.id]
    result = Job(host, [5, 6]).as_user(runtime, *command, env={"PATH": runtime_path("runc")})
    assert_gets(result, host, 6)


def test_a_container_outlives_its_users_runtime_directory(host, callers):
    """It goes when the user logs out, and a job goes on."""
    session = host.scratch / "session"
    session.mkdir()
    os.chown(session, UID, UID)
    job, root, env = Job(host, [5, 6]), callers.root(), {"XDG_RUNTIME_DIR": str(session)}
    command = "touch /started; until [ -e /go ]; do sleep 0.05; done; report"
    with ThreadPoolExecutor() as pool:
        started = pool.submit(callers.enroot, job, root, "-d0", *CUDA, command=command, env=env)
        wait_for(lambda: started.done() or (root / "started").exists(), "the container")
        assert listed(lambda *words: job.as_user(*words, env=env)) == numbered(host, 5, 6)
        sh("rm", "-r", session)
        (root / "go").touch()
        assert_gets(started.result(), host, 5)
    assert len(host.nvml.inits) == 1


def test_nothing_of_ours_stays_in_the_callers_namespaces(host, callers):
    """A process that stayed would be moved into the image, and import from there."""
    host.write_config("[gpuhook]\nnvml-deadline-seconds = 0.3\n")
    host.nvml.hang()
    root = callers.root(0)
    script = f"""mount -t tmpfs none {root}/dev
        nvidia-container-cli configure --no-cgroups --device=3 --utility {root}; ls {root}/dev"""
    assert f"nvidia{host.gpus[3].minor}" in sh("unshare", "-m", "sh", "-ec", script).split()
    wait_for(lambda: not product_processes(), "NVML's process to go", timeout=20)


@pytest.mark.parts("old-kernel")
def test_pid_is_read_in_the_callers_namespace(host, callers):
    root, job = callers.root(), Job(host, [5, 6])
    mount = f"mount -t tmpfs none {root}/dev"
    configure = f"nvidia-container-cli configure --no-cgroups --device=0 --utility {root}"
    other = f"""unshare -m sh -c '{mount}; touch {root}/ready; exec sleep 600' &
        until rm {root}/ready 2>/dev/null; do sleep 0.05; done
        {configure} --pid=$!; [ ! "$(ls {root}/dev)" ]
        read -r child _ </proc/thread-self/children || :; ls /proc/$child/root{root}/dev"""
    # The simulated module has to be carried over to a new /proc.
    spare = root.parent / "proc"
    spare.mkdir()
    new_proc = f"""mount -t proc proc {spare}
        for one in driver devices; do mount --rbind /proc/$one {spare}/$one; done
        mount --rbind {spare} /proc"""
    parent = f"{mount}; {configure} --pid=1; ls {root}/dev"
    old = other.replace(configure, f"{parts.path('old-kernel')}/old-kernel 38 {configure}")
    for script in (parent, other, old, f"{new_proc}; {parent}"):
        result = checked(job.as_user("unshare", "-Urmpf", "sh", "-ec", script))
        assert sorted(result.stdout.split()) == [f"nvidia{host.gpus[5].minor}", "nvidiactl"]
    refused = job.as_user("unshare", "-Urmpf", "sh", "-ec", f"{configure} --pid={os.getpid()}")
    assert refused.returncode == 1 and f"there is no process {os.getpid()}" in refused.stderr


def test_a_dev_that_the_host_has_too_is_left_alone(host, callers):
    """It lies beside the root on one tmpfs, as Apptainer's does, but that is the host's."""
    root = callers.root(0)
    (volume := root.parent / "dev").mkdir()
    script = f"""mount --bind {root} {root}; mount --bind {volume} {root}/dev
        nvidia-container-cli configure --no-cgroups --device=0 --utility {root}; :"""
    refused = run("unshare", "-m", "sh", "-ec", script)
    assert refused.returncode == 1 and "is a mount from the host" in refused.stderr
    assert not os.listdir(volume)


@pytest.mark.parts("lxc")
def test_lxc(host, callers):
    root = callers.root(spec.MAPPED_ROOT)
    wanted = {"NVIDIA_VISIBLE_DEVICES": "2", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    assert_gets(callers.lxc(root, wanted), host, 2)
    # What Incus sets, which brings the GPUs' nodes itself and names only MIG devices.
    incus = {**wanted, "NVIDIA_VISIBLE_DEVICES": "none", "NVIDIA_REQUIRE_CUDA": ""}
    assert_gets(callers.lxc(root, incus), host)
    mig = host.partition(4, 2)[1]
    name = f"MIG-{host.gpus[4].uuid}/{mig.gpu_instance}/{mig.compute_instance}"
    report = report_of(callers.lxc(root, {**incus, "NVIDIA_VISIBLE_DEVICES": name}))
    assert report.present_minors == minors(host, 4)
    assert {node["minor"] for path, node in report["nodes"].items() if "cap" in path} == {*mig.caps}
    refused = callers.lxc(root, {**wanted, "NVIDIA_REQUIRE_CUDA": "cuda>=99"})
    assert refused.returncode != 0 and "cuda>=99" in refused.stderr


@pytest.mark.parts("apptainer")
@pytest.mark.parametrize("who", ["as_user", "as_root"])
def test_apptainer(host, callers, who):
    job, root = Job(host, [5, 6]), callers.root(UID if who == "as_user" else 0)
    start, before = getattr(job, who), sorted(os.listdir("/dev"))
    host.make_socket("mps")
    for flag in ("--contain", "--containall"):
        command = "test -S /tmp/nvidia-mps/control && report"
        env = {"NVIDIA_VISIBLE_DEVICES": "1"}
        result = callers.apptainer(start, root, flag, env=env, command=command)
        assert_gets(result, host, 6)
        assert "gpuhook" not in result.stderr
    report = report_of(callers.apptainer(start, root))
    assert report.allowed_minors == minors(host, 5, 6)
    assert report.cuda_version == host.driver.cuda_version
    assert sorted(os.listdir("/dev")) == before


@pytest.mark.parts("apptainer")
def test_apptainer_on_a_node_that_hides_other_users_processes(host, callers):
    sh("mount", "-o", "remount,hidepid=2", "/proc")
    host.cleanups.callback(sh, "mount", "-o", "remount,hidepid=0", "/proc")
    job, env = Job(host, [5, 6]), {"NVIDIA_VISIBLE_DEVICES": "0"}
    assert job.as_user("test", "-e", "/proc/1").returncode == 1
    assert_gets(callers.apptainer(job.as_user, callers.root(), "--containall", env=env), host, 5)


@pytest.mark.labs("v2-systemd")
@pytest.mark.parts("docker", "containerd")
def test_two_jobs_and_docker_at_once(host, callers):
    engines = Engines(host, "new")
    hook = "nvidia-container-runtime-hook"
    engines.link(hook, product_program(hook))
    engines.start_docker()
    jobs = {first: Job(host, [first, first + 1]) for first in (2, 5)}
    roots = {first: callers.root() for first in jobs}

    def work(first):
        assert listed(jobs[first].as_root) == numbered(host, first, first + 1)
        assert_gets(callers.enroot(jobs[first], roots[first], "-d0", *CUDA), host, first)

    def docker(index):
        assert_gets(engines.docker_run(f"--gpus=device={index}"), host, index)

    host.nvml.crawl(0.5)
    with ThreadPoolExecutor(4) as pool:
        started = [*(pool.submit(work, one) for one in jobs), pool.submit(docker, 0)]
        for one in (*started, pool.submit(docker, 7)):
            one.result()
    assert len(json.loads(sh("gpuhook", "info", "--json"))["gpus"]) == 8
