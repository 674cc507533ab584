"""On a host that NVIDIA's toolkit was set up for, a container gets no more than it did."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from hook import __version__
from tests.lab import engines as lab_engines
from tests.lab.base import BUNDLE, checked, write
from tests.lab.containers import product_program
from tests.lab.engines import generations, report_of
from tests.lab.host import CONFIG, NVIDIA_CONFIG
from tests.lab.nvidia_spec import write_nvidias_spec
from tests.lab.spec import bind
from tests.lab.ways import refusal, warnings

pytestmark = pytest.mark.labs("v2")
engines = lab_engines.engines
HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged"
ADMINS, PUBLISHED = Path("/etc/cdi/nvidia.yaml"), Path("/var/run/cdi/nvidia.yaml")
OPERATORS = Path("/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml")
SERVICE_CHOICES = Path("/etc/nvidia-container-toolkit/nvidia-cdi-refresh.env")


def gpus_in(host, report):
    assert report.present_minors == report.allowed_minors
    return [gpu.index for gpu in host.gpus if gpu.minor in report.allowed_minors]


def refreshed(gpuhook):
    return json.loads(checked(gpuhook("refresh", "--json")).stdout)


def published_names():
    return [device["name"] for device in yaml.safe_load(PUBLISHED.read_text())["devices"]]


@pytest.fixture(params=["nvidia", "gpuhook"])
def two_gpu_spec(request, host, gpuhook):
    """An administrator's spec of GPUs 0 and 1, as either toolkit writes one."""
    if request.param == "nvidia":
        write_nvidias_spec(host, ADMINS, host.gpus[:2])
    else:
        checked(gpuhook("cdi", "generate", "--device-id=0,1", f"--output={ADMINS}"))


@pytest.mark.parametrize("image_says", ["all", None])
@pytest.mark.parametrize("prefix", ["cdi.k8s.io/", "acme.com/"])
def test_an_annotation_wins_over_the_image(host, containers, image_says, prefix):
    if prefix == "acme.com/":
        host.write_config(f'nvidia-container-runtime.modes.cdi.annotation-prefixes = ["{prefix}"]')
        containers.report(via="shim")  # From now on the launcher knows the settings.
    container = containers.make(gpus=image_says, via="shim")
    container.spec["annotations"] = {
        f"{prefix}x": "nvidia.com/gpu=1",
        "other/x": "nvidia.com/gpu=2",
    }
    assert gpus_in(host, container.report()) == [1]


@pytest.mark.usefixtures("two_gpu_spec")
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_shim_keeps_to_an_administrators_spec(host, containers, gpuhook, runtime):
    assert refreshed(gpuhook)["spec"] == "skipped" and not PUBLISHED.exists()
    container = containers.make(gpus="nvidia.com/gpu=all", via="shim", runtime=runtime)
    said = json.loads(
        checked(gpuhook("explain", "--shim", "--json", container.write_spec())).stdout
    )
    assert said["cdi_devices"] == [{"name": "nvidia.com/gpu=all", "spec": str(ADMINS)}]
    report = container.start().report()
    assert (gpus_in(host, report), report.cuda_version) == ([0, 1], 12040)
    assert container.exec("sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES").stdout == "void\n"

    # The bundle can be used again, and the spec is read anew.
    container.delete()
    container.write_spec = lambda: container.bundle
    write_nvidias_spec(host, ADMINS, host.gpus[1:2])
    assert gpus_in(host, container.start().report()) == [1]
    assert "unresolvable CDI device" in refusal(
        containers.make(gpus="nvidia.com/gpu=5", via="shim")
    )
    assert gpus_in(host, containers.report(gpus="runtime.nvidia.com/gpu=5", via="shim")) == [5]


@pytest.mark.usefixtures("two_gpu_spec")
def test_the_shims_names_choose_a_mode(host, containers):
    def through(name, **options):
        return containers.make(
            via="shim", program=product_program(f"nvidia-container-{name}"), **options
        )

    assert gpus_in(host, through("runtime.cdi", gpus="all").report()) == [0, 1]
    assert len(gpus_in(host, through("runtime", gpus="all").report())) == 8
    utility = {"gpus": "0", "env": {"NVIDIA_DRIVER_CAPABILITIES": "utility"}}
    assert not through("runtime.legacy", **utility).report().cuda_version
    assert through("runtime", **utility).report().cuda_version
    host.write_config('[nvidia-container-runtime]\nmode = "legacy"', NVIDIA_CONFIG)
    assert not through("runtime", **utility).report().cuda_version


def test_another_vendors_device_needs_no_driver(host, containers):
    host.unload()
    node = {"path": "/dev/fpga", "hostPath": "/dev/zero"}
    devices = [{"name": "a", "containerEdits": {"deviceNodes": [node]}}]
    spec = {"cdiVersion": "0.5.0", "kind": "acme.com/fpga", "devices": devices}
    write(host.scratch / "specs/acme.json", json.dumps(spec))
    assert "no spec has that kind" in refusal(containers.make(gpus="acme.com/fpga=a", via="shim"))
    host.write_config(f'nvidia-container-runtime.modes.cdi.spec-dirs = ["{host.scratch}/specs"]')
    checked(containers.make(gpus="acme.com/fpga=a", via="shim").run("test", "-c", "/dev/fpga"))


@pytest.mark.parametrize("via", ["hook", "shim"])
@pytest.mark.parametrize("path", [NVIDIA_CONFIG, OPERATORS], ids=["etc", "operator"])
@pytest.mark.parametrize(
    "key", [HARDENING, HARDENING.title().replace("-", "_")[:-1]], ids=["right", "mistyped"]
)
def test_hardening_holds_wherever_it_is_written(host, containers, gpuhook, via, path, key):
    host.cleanups.callback(shutil.rmtree, "/usr/local/nvidia", ignore_errors=True)
    host.write_config("[gpuhook]\nwait-seconds = 5")
    assert len(gpus_in(host, containers.report(gpus="all", via=via))) == 8
    write(path, f"# Ours.\n{key} = false\n")
    assert gpus_in(host, containers.report(gpus="all", via=via)) == []

    shown = json.loads(checked(gpuhook("config", "--json")).stdout)
    settings = {one.pop("key"): [*one.values()] for one in shown["settings"]}
    assert (shown["file"], settings[HARDENING]) == (str(CONFIG), [False, str(path), 2])
    assert settings["gpuhook.wait-seconds"] == [5, str(CONFIG), 2]
    assert settings["disable-require"] == [False, None, None]
    assert [HARDENING, "false", f"{path}:2"] in map(
        str.split, gpuhook("config").stdout.splitlines()
    )


def test_the_launcher_sees_a_change_in_a_file_that_is_not_in_force(host, containers):
    host.write_config("[gpuhook]\nwait-seconds = 5")
    assert gpus_in(host, containers.report(env={"SWARM": "1"})) == []
    host.write_config('swarm-resource = "SWARM"', NVIDIA_CONFIG)
    for _ in range(2):
        assert gpus_in(host, containers.report(env={"SWARM": "1"})) == [1]


@pytest.mark.parametrize("via", ["hook", "shim"])
def test_a_hardened_host_gives_no_infiniband_for_a_variable(host, containers, via):
    host.cleanups.callback(shutil.rmtree, "/dev/infiniband")
    host.make_node("/dev/infiniband/rdma_cm", 10, 58)
    mounts = [bind("/dev/null", "/var/run/nvidia-container-devices/1")]
    for hardening, status in (("true", 0), ("false", 1)):
        text = f"{HARDENING} = {hardening}\naccept-nvidia-visible-devices-as-volume-mounts = true"
        host.write_config(text)
        container = containers.start(via=via, mounts=mounts, env={"NVIDIA_MOFED": "enabled"})
        assert gpus_in(host, container.report()) == [1]
        assert container.exec("test", "-e", "/dev/infiniband/rdma_cm").returncode == status
    assert "NVIDIA_MOFED is ignored" in warnings()[-1]


@pytest.mark.labs("v1-systemd")
@generations("docker", slow=["old"])
@pytest.mark.parametrize("two_gpu_spec", ["nvidia"], indirect=True)
def test_docker_keeps_to_the_spec_and_the_settings(host, engines, gpuhook, two_gpu_spec):
    host.write_config('swarm-resource = "SWARM"', NVIDIA_CONFIG)
    checked(gpuhook("install", "--engine=docker", "--set-as-default", "--no-units"))
    engines.start_docker()

    def run(*flags):
        return gpus_in(host, report_of(engines.docker_run("--rm", *flags)))

    assert run("-e", "NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=all") == [0, 1]
    assert "unresolvable" in engines.docker_run("-e", "SWARM=nvidia.com/gpu=5").stderr
    if engines.age == "new":
        assert run("--device=nvidia.com/gpu=all") == [0, 1]
        assert "unresolvable" in engines.docker_run("--device=nvidia.com/gpu=5").stderr
        assert run("--annotation=cdi.k8s.io/x=nvidia.com/gpu=1", "-e", "SWARM=all") == [1]
        assert run("--device=nvidia.com/gpu=1", "-e", "SWARM=all") == [1]


@pytest.mark.labs("v1-systemd")
@generations("podman", slow=["old"])
def test_our_spec_makes_way_for_one_that_is_written_later(host, engines, gpuhook):
    engines.start_podman()
    refreshed(gpuhook)
    assert gpus_in(host, report_of(engines.podman_run("--device=nvidia.com/gpu=5"))) == [5]
    write_nvidias_spec(host, ADMINS, host.gpus[:2])
    assert f"hides {ADMINS}" in engines.podman_run("--device=nvidia.com/gpu=5").stderr
    host.unload()
    refreshed(gpuhook)
    host.load()
    assert "unresolvable" in engines.podman_run("--device=nvidia.com/gpu=5").stderr
    assert gpus_in(host, report_of(engines.podman_run("--device=nvidia.com/gpu=all"))) == [0, 1]


def test_generating_a_spec_withdraws_ours(gpuhook):
    refreshed(gpuhook)
    checked(gpuhook("cdi", "generate", "--class=other", "--output=/etc/cdi/other.yaml"))
    assert PUBLISHED.exists()
    assert "would have hidden it" in gpuhook("cdi", "generate", f"--output={ADMINS}").stderr
    assert not PUBLISHED.exists()


@pytest.mark.parametrize("writer", ["nvidia", "gpuhook", "hand"])
@pytest.mark.parametrize("count", [2, 8])
def test_a_spec_in_our_place_is_replaced_only_by_its_equal(host, gpuhook, writer, count):
    if writer == "gpuhook":
        ids = ",".join(map(str, range(count)))
        checked(gpuhook("cdi", "generate", f"--device-id={ids}", f"--output={PUBLISHED}"))
    else:
        write_nvidias_spec(host, PUBLISHED, host.gpus[:count], with_hooks=writer == "nvidia")
    before = PUBLISHED.read_text()
    is_replaced = count == 8 and writer != "hand"
    assert refreshed(gpuhook)["spec"] == ("written" if is_replaced else "skipped")
    assert (PUBLISHED.read_text() != before) == is_replaced
    checked(gpuhook("uninstall"))
    assert PUBLISHED.read_text() == before


def test_a_broken_spec_of_our_kind_is_not_covered_up(containers, gpuhook):
    write(ADMINS, "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n- name: 0\n   oops: [")
    assert refreshed(gpuhook)["spec"] == "skipped"
    assert f"{ADMINS} is ignored: line" in refusal(
        containers.make(gpus="nvidia.com/gpu=all", via="shim")
    )


def test_the_choices_of_nvidias_refresh_service_hold(host, containers, gpuhook):
    host.cleanups.callback(shutil.rmtree, SERVICE_CHOICES.parent)
    write(SERVICE_CHOICES, "# NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\n")
    refreshed(gpuhook)
    assert len(published_names()) == 17
    write(SERVICE_CHOICES, "NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=9\n")
    assert refreshed(gpuhook)["spec"] == "skipped" and not PUBLISHED.exists()
    write(SERVICE_CHOICES, 'NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS = "2, 3"\r\n')
    asking = {"gpus": "nvidia.com/gpu=all", "via": "shim"}
    assert "has not been written" in refusal(containers.make(**asking))
    assert refreshed(gpuhook)["spec"] == "written"
    assert published_names() == ["2", host.gpus[2].uuid, "3", host.gpus[3].uuid, "all"]
    assert gpus_in(host, containers.report(**asking)) == [2, 3]
    host.lose(3)
    refreshed(gpuhook)
    assert gpus_in(host, containers.report(**asking)) == [2]

    socket = host.make_socket("persistenced")
    assert containers.run("test", "-S", f"/var{socket}", **asking).returncode == 0
    write(SERVICE_CHOICES, "NVIDIA_CTK_CDI_GENERATE_FEATURE_FLAGS=disable-ipc-discoverer\n")
    refreshed(gpuhook)
    assert containers.run("test", "-S", f"/var{socket}", **asking).returncode == 1


@pytest.mark.parametrize("path", [ADMINS, PUBLISHED])
def test_a_trimmed_copy_of_our_spec_is_the_administrators(host, containers, gpuhook, path):
    refreshed(gpuhook)
    write(path, PUBLISHED.read_text().replace("name: '5'", "name: spare"))
    assert refreshed(gpuhook)["spec"] == "skipped"
    assert gpus_in(host, containers.report(gpus="nvidia.com/gpu=4", via="shim")) == [4]
    assert "unresolvable" in refusal(containers.make(gpus="nvidia.com/gpu=5", via="shim"))


def test_another_vendors_device_hides_no_volume_and_cancels_no_gpu_in_silence(host, containers):
    volume = write(host.scratch / "volume/file", "theirs").parent
    (vendors := host.scratch / "vendor").mkdir()
    mount = {"hostPath": str(vendors), "containerPath": "/opt/x", "options": ["bind"]}
    devices = [{"name": "a", "containerEdits": {"mounts": [mount]}}]
    spec = {"cdiVersion": "0.5.0", "kind": "acme.com/nic", "devices": devices}
    write("/etc/cdi/acme.json", json.dumps(spec))
    container = containers.make(gpus="1", via="shim", mounts=[bind(volume, "/opt/x/data")])
    container.spec["annotations"] = {"cdi.k8s.io/nic": "acme.com/nic=a"}
    assert container.run("cat", "/opt/x/data/file").stdout == "theirs"
    assert "NVIDIA_VISIBLE_DEVICES is ignored, since an annotation" in warnings()[0]


def test_nvidias_no_cgroups_reaches_only_the_hook_and_its_runtimes_hold(host, containers, gpuhook):
    host.write_config("[gpuhook]\nwait-seconds = 5")
    theirs = 'nvidia-container-cli.no-cgroups = true\nnvidia-container-runtime.runtimes = ["runc"]'
    host.write_config(theirs, NVIDIA_CONFIG)
    assert gpus_in(host, containers.report(gpus="1", via="shim")) == [1]
    assert not containers.report(gpus="1", via="hook").allowed_minors
    settings = json.loads(gpuhook("config", "--json").stdout)["settings"]
    assert ["runc"] in [one["value"] for one in settings]


def test_nvidia_ctk_takes_nvidias_variables(gpuhook):
    def names(*flags, **variables):
        env = {f"NVIDIA_CTK_CDI_GENERATE_{name}": value for name, value in variables.items()}
        result = gpuhook("cdi", "generate", *flags, program="nvidia-ctk", env=env)
        return [device["name"] for device in yaml.safe_load(checked(result).stdout)["devices"]]

    typed = {"DEVICE_NAME_STRATEGIES": "type-index", "DEVICE_IDS": "1,2"}
    assert names(**typed) == ["gpu1", "gpu2", "all"]
    assert names("--device-id=4", **typed, NO_ALL_DEVICE="true") == ["gpu4"]
    assert names("--no-all-device=false", **typed, NO_ALL_DEVICE="true")[-1] == "all"
    result = gpuhook("cdi", "generate", env={"NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS": "1"})
    assert len(yaml.safe_load(result.stdout)["devices"]) == 17


@pytest.mark.parametrize("program", [path.name for path in sorted(BUNDLE.glob("compat/*"))])
def test_nvidias_names_report_the_interfaces_version_first(host, gpuhook, program):
    write(host.scratch / "runc", "#!/bin/sh\n", 0o755)
    lines = checked(
        gpuhook("--version", program=program, env={"PATH": str(host.scratch)})
    ).stdout.splitlines()
    assert lines[0].split()[-1] == "1.20.0" and f"gpuhook: {__version__}" in lines


@pytest.mark.parametrize("mode", ["cdi", "legacy"])
def test_install_keeps_the_mode_that_the_engines_entry_forces(host, gpuhook, mode):
    entry = {"path": f"/usr/bin/nvidia-container-runtime.{mode}"}
    path = write(host.scratch / "daemon.json", json.dumps({"runtimes": {"nvidia": entry}}))
    flags = ("--engine=docker", f"--engine-config={path}", "--no-links", "--no-units")
    for _ in range(2):
        checked(gpuhook("install", *flags))
        written = json.loads(path.read_text())["runtimes"]["nvidia"]["path"]
        assert written == str(product_program(f"nvidia-container-runtime.{mode}"))
