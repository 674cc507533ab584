"""The main job: a container gets the GPUs that it asks for, and no others."""

import pytest

from tests.lab.spec import bind

CONTROL = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
DRIVER_DIR = "/usr/lib/gpuhook-driver"
MOUNT_ROOT = "/var/run/nvidia-container-devices"
STRICT = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
BY_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts = true\n"

both_ways = pytest.mark.parametrize("via", ["hook", "shim"])


def assert_gets(report, host, indices):
    assert report.present_minors == report.allowed_minors == {host.gpus[i].minor for i in indices}
    assert {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"} <= set(report["allowed"])
    assert "unrelated" not in report["allowed"]
    assert report.cuda_version == host.driver.cuda_version


def assert_untouched(container):
    report = container.report()
    assert not report["nodes"]
    assert not report["allowed"]
    assert "error" in report["cuda"]
    assert not list(container.upper.rglob("*gpuhook*"))
    assert not (container.upper / "etc/ld.so.cache").exists()


@both_ways
@pytest.mark.parametrize(
    ("value", "indices"),
    [
        ("3", [3]),
        ("3,3", [3]),
        ("0,7", [0, 7]),
        (" 1 , ,6,", [1, 6]),
        ("all", range(8)),
        ("2,all", range(8)),
        ("none", []),
        ("none,all", []),
        ("{5.uuid}", [5]),
        ("{5.uuid},5,{5.bus_id}", [5]),
        ("{lower_uuid_of_2}", [2]),
        ("{4.bus_id}", [4]),
        ("0000{4.bus_id},1", [1, 4]),
        ("nvidia.com/gpu=6", [6]),
    ],
)
def test_selection(host, containers, via, value, indices):
    gpus = value.format(*host.gpus, lower_uuid_of_2=host.gpus[2].uuid.lower())
    assert_gets(containers.report(gpus=gpus, via=via), host, indices)


def test_an_index_is_not_a_minor(host, containers):
    assert host.gpus[0].minor == 3
    assert set(containers.report(gpus="0")["nodes"]) == {*CONTROL, "/dev/nvidia3"}


@both_ways
@pytest.mark.parametrize("value", [None, "", "void", " , ", "1,void"])
def test_no_request_leaves_the_container_untouched(containers, via, value):
    assert_untouched(containers.make(gpus=value, via=via))


@pytest.mark.parametrize("stage", ["prestart", "createRuntime"])
@pytest.mark.parametrize("program", ["gpuhook", "nvidia-container-runtime-hook"])
def test_each_stage_and_name(host, containers, stage, program):
    assert_gets(containers.report(gpus="1", stage=stage, program=program), host, [1])


@both_ways
@pytest.mark.parametrize("runtime", ["runc-rc93", "runc-1.1.5", "crun-1.21", "crun"])
def test_other_runtimes(host, containers, via, runtime):
    assert_gets(containers.report(gpus="1", via=via, runtime=runtime), host, [1])


def test_a_legacy_image_gets_every_gpu_unless_it_says_otherwise(host, containers):
    assert_gets(containers.report(env={"CUDA_VERSION": "9.0.176"}), host, range(8))
    assert_untouched(containers.make(gpus="", env={"CUDA_VERSION": "9.0.176"}))


def test_the_last_variable_wins(host, containers):
    container = containers.make(gpus="all")
    container.spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=2")
    assert_gets(container.report(), host, [2])


@both_ways
def test_swarm_resource(host, containers, via):
    host.write_config('swarm-resource = "DOCKER_RESOURCE_GPU"')
    env = {"DOCKER_RESOURCE_GPU": host.gpus[4].uuid}
    assert_gets(containers.report(gpus="all", env=env, via=via), host, [4])
    assert_gets(containers.report(env=env, via=via), host, [4])


@both_ways
def test_volume_mounts_win_over_the_variable(host, containers, via):
    mounts = [bind("/dev/null", f"{MOUNT_ROOT}/{name}") for name in ("2", host.gpus[6].uuid)]
    assert_gets(containers.report(gpus="0", mounts=mounts, via=via), host, [0])
    host.write_config(BY_MOUNTS + STRICT)
    assert_gets(containers.report(gpus="all", mounts=mounts, via=via), host, [2, 6])
    assert_gets(containers.report(mounts=mounts, via=via), host, [2, 6])


def test_only_dev_null_makes_a_mount_a_request(host, containers):
    host.write_config(BY_MOUNTS)
    assert_untouched(containers.make(mounts=[bind(host.scratch, f"{MOUNT_ROOT}/all")]))


@both_ways
def test_the_variable_may_need_privilege(host, containers, via):
    host.write_config(STRICT)
    assert_untouched(containers.make(gpus="all", via=via))
    container = containers.make(gpus="1", via=via)
    container.spec["process"]["capabilities"]["bounding"].append("CAP_SYS_ADMIN")
    assert_gets(container.report(), host, [1])


@both_ways
@pytest.mark.parametrize("options", [{"user": (1000, 1000)}, {"read_only": True}, {"userns": True}])
def test_restricted_containers(host, containers, via, options):
    assert_gets(containers.report(gpus="5", via=via, **options), host, [5])


@both_ways
def test_programs_firmware_and_sockets(host, containers, via):
    for name in ("persistenced", "fabricmanager", "mps"):
        host.make_socket(name)
    script = f"""set -e
        nvidia-smi --help | grep -q 'NVIDIA System Management Interface'
        which nvidia-cuda-mps-control
        test -s /lib/firmware/nvidia/{host.version}/gsp_ga10x.bin
        test -S /var/run/nvidia-persistenced/socket
        test -S /var/run/nvidia-fabricmanager/socket
        test -S /tmp/nvidia-mps/control"""
    result = containers.run("sh", "-c", script, gpus="0", via=via)
    assert result.returncode == 0, result.stderr


def test_utility_alone_has_no_cuda(host, containers):
    container = containers.start(gpus="0", env={"NVIDIA_DRIVER_CAPABILITIES": "utility"})
    report = container.report()
    assert set(report["nodes"]) == {"/dev/nvidiactl", "/dev/nvidia3"}
    assert set(report["allowed"]) == {"nvidiactl", "nvidia3"}
    assert "error" in report["cuda"]
    assert container.exec("nvidia-smi", "--help").returncode == 0


def test_compute_alone_has_no_nvidia_smi(host, containers):
    container = containers.start(gpus="0", env={"NVIDIA_DRIVER_CAPABILITIES": "compute"})
    assert_gets(container.report(), host, [0])
    assert container.exec("sh", "-c", "which nvidia-smi").returncode == 1


def test_procfs_shows_only_its_gpus_and_forbids_making_nodes(host, containers):
    container = containers.start(gpus="2,5")
    proc = "/proc/driver/nvidia"
    listed = container.exec("ls", f"{proc}/gpus").stdout.split()
    assert listed == [host.gpus[2].bus_id, host.gpus[5].bus_id]
    information = container.exec("cat", f"{proc}/gpus/{listed[0]}/information").stdout
    assert host.gpus[2].uuid in information
    assert "ModifyDeviceFiles: 0\n" in container.exec("cat", f"{proc}/params").stdout
    assert host.version in container.exec("cat", f"{proc}/version").stdout
    assert "Read-only" in container.exec("touch", f"{proc}/params").stderr


@both_ways
@pytest.mark.parts("image-400")
def test_the_loader_and_ldconfig_read_our_cache(host, containers, via):
    def cached(container):
        return set(container.exec("ldconfig", "-p").stdout.splitlines()[1:])

    before = {line for line in cached(containers.start(image="image-400")) if "=>" in line}
    container = containers.start(gpus="0", via=via, image="image-400")
    ours = cached(container)
    assert before < ours
    libcuda = f"\tlibcuda.so.1 (libc6,x86-64) => {DRIVER_DIR}/lib/libcuda.so.1"
    assert libcuda in ours
    # Only the cache leads there: the customary link would show as another path.
    assert container.report()["cuda"]["path"] == f"{DRIVER_DIR}/lib/libcuda.so.1"

    rebuilt = container.exec("ldconfig")
    assert (rebuilt.returncode, rebuilt.stderr) == (0, "")
    assert libcuda in cached(container)
    assert_gets(container.report(), host, [0])


@both_ways
def test_the_driver_cannot_be_written_from_inside(containers, via):
    result = containers.run("touch", f"{DRIVER_DIR}/lib/libcuda.so.1", gpus="0", via=via)
    assert "Read-only file system" in result.stderr


@pytest.mark.parametrize(
    "condition", ["cuda>=12.4", "cuda>=99 driver>=550,driver<551", "arch>=7.0,brand!=geforce", ""]
)
def test_a_requirement_that_holds(host, containers, condition):
    assert_gets(containers.report(gpus="0", env={"NVIDIA_REQUIRE_X": condition}), host, [0])


def test_requirements_can_be_turned_off(host, containers):
    env = {"NVIDIA_REQUIRE_CUDA": "cuda>=99"}
    assert_gets(containers.report(gpus="0", env={**env, "NVIDIA_DISABLE_REQUIRE": "1"}), host, [0])
    host.write_config("disable-require = true")
    assert_gets(containers.report(gpus="0", env=env), host, [0])


def test_no_cgroups_writes_no_rule(host, containers):
    host.write_config("[nvidia-container-cli]\nno-cgroups = true")
    report = containers.report(gpus="0")
    assert (report.present_minors, report["allowed"]) == ({3}, [])
