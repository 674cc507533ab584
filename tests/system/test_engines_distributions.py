"""k3s, RKE2, k0s and MicroK8s: a real containerd, under a stand-in that writes its file anew."""

import os
from pathlib import Path

import pytest

from tests.lab import engines as lab_engines
from tests.lab.base import BUNDLE, checked, sh, wait_for, write
from tests.lab.engines import CONTAINERD_TOML, generations, part, product_files, refusal

pytestmark = pytest.mark.labs("v1-systemd")
engines = lab_engines.engines
SHIM, LINK = str(BUNDLE / "bin/gpuhook-runtime"), "/usr/local/bin/nvidia-container-runtime"
K3S = Path("/var/lib/rancher/k3s/agent/etc/containerd")
GENERATED = {
    "k3s": K3S / "config.toml",
    "rke2": Path("/var/lib/rancher/rke2/agent/etc/containerd/config.toml"),
    "k0s": Path("/etc/k0s/containerd.toml"),
    "microk8s": Path("/var/snap/microk8s/current/args/containerd.toml"),
}
RUNTIMES = 'plugins."io.containerd.grpc.v1.cri".containerd.runtimes'
OWN_TEMPLATE = f'version = 2\n[{RUNTIMES}.runc]\nruntime_type = "io.containerd.runc.v2"\n'
only_new = pytest.mark.parts("runc", "containerd")


@generations("containerd", slow=["old"])
@pytest.mark.parametrize("name", GENERATED)
def test_a_distribution_is_served_through_the_file_that_lasts(engines, gpuhook, name):
    engines.start_distribution(name)
    generated = GENERATED[name].read_bytes()
    assert f"--engine {name}" in refusal(gpuhook("install", "--engine", "containerd"))
    flags = ("--engine", "containerd", "--engine-config", GENERATED[name])
    assert "anew at each start" in refusal(gpuhook("install", *flags))
    assert GENERATED[name].read_bytes() == generated and product_files() == []

    result = gpuhook("install", "--json", "--set-as-default")
    assert part(result, name)["state"] == ("reloaded" if name == "k0s" else "restarted")
    assert not CONTAINERD_TOML.exists()
    shim = LINK if name in ("k3s", "rke2") else SHIM
    engines.restart_distribution(name)
    assert engines.logged_default(name) == "nvidia" and shim in engines.last_start(name)
    assert part(gpuhook("install", "--json"), name)["state"] == "unchanged"
    assert f"{name} is set up, with gpuhook as its default" in gpuhook("doctor").stdout

    checked(gpuhook("uninstall"))
    assert engines.logged_default(name) == "runc" and shim not in engines.last_start(name)
    assert GENERATED[name].read_bytes() == generated and product_files() == []


@only_new
@pytest.mark.parametrize("name", ["k3s", "k0s", pytest.param("microk8s", marks=pytest.mark.slow)])
def test_a_distribution_is_freed_with_no_record(engines, gpuhook, name):
    engines.start_distribution(name)
    checked(gpuhook("install", "--set-as-default"))
    os.unlink("/var/lib/gpuhook/install.json")
    checked(gpuhook("uninstall"))
    assert engines.logged_default(name) == "runc" and product_files() == []
    assert SHIM not in engines.last_start(name) and LINK not in engines.last_start(name)


@only_new
def test_a_template_that_leaves_the_runtime_out(engines, gpuhook):
    template = write(K3S / "config.toml.tmpl", f"# No runtimes.nvidia here.\n{OWN_TEMPLATE}")
    engines.start_distribution("k3s")
    pid = engines.main_pid("k3s")
    assert f"{template}, which leaves out the runtimes" in refusal(gpuhook("install"))
    assert engines.main_pid("k3s") == pid and product_files() == []

    nvidias = f'[{RUNTIMES}.nvidia]\nruntime_type = "io.containerd.runc.v2"\n'
    write(template, f'{OWN_TEMPLATE}{nvidias}options.BinaryName = "/opt/nvidia/runtime"\n')
    said = refusal(gpuhook("install"))
    assert "calls '/opt/nvidia/runtime'" in said and str(template) in said
    assert product_files() == []

    write(template, '{{ template "base" . }}\n')
    checked(gpuhook("install"))
    assert LINK in engines.last_start("k3s")


@only_new
def test_k3s_keeps_the_link_while_its_default_needs_it(engines, gpuhook):
    engines.start_distribution("k3s")
    checked(gpuhook("install", "--set-as-default"))
    result = gpuhook("uninstall", "--json", "--no-restart")
    assert part(result, "k3s")["state"] == "restart-needed"
    assert product_files() == [Path(LINK)]
    checked(gpuhook("uninstall"))
    assert product_files() == [] and LINK not in engines.last_start("k3s")


@only_new
def test_nvidia_ctk_says_that_k3s_does_not_read_its_edit(engines, gpuhook):
    engines.start_distribution("k3s")
    configure = ("runtime", "configure", "--runtime=containerd")
    said = checked(gpuhook(*configure, program="nvidia-ctk")).stdout
    assert f"is k3s's, and does not read {CONTAINERD_TOML}" in said
    generated = f"--config={GENERATED['k3s']}"
    assert "anew at each start" in refusal(gpuhook(*configure, generated, program="nvidia-ctk"))


@only_new
def test_a_k3s_that_uses_another_engine_is_not_served(engines, gpuhook):
    write("/etc/rancher/k3s/config.yaml.d/1.yaml", "docker: true\n")
    engines.serve_stand_in("k3s", engines.distribution_programs("k3s"))
    wait_for(lambda: "k3s-server" in sh("cat", f"/proc/{engines.main_pid('k3s')}/comm"), "k3s")
    assert "runs no containerd of its own" in refusal(gpuhook("install", "--engine", "k3s"))


@only_new
def test_a_drop_in_that_overrides_ours_is_found_out(engines, gpuhook):
    table = 'plugins."io.containerd.cri.v1.runtime".containerd'
    text = f'version = 3\n[{table}]\ndefault_runtime_name = "runc"\n'
    later = write("/etc/k0s/containerd.d/zzz.toml", text)
    engines.start_distribution("k0s")
    said = refusal(gpuhook("install", "--set-as-default"))
    assert "its default runtime is 'runc'" in said and "as they were" in said
    assert [*later.parent.iterdir()] == [later] and SHIM not in engines.last_start("k0s")


@only_new
def test_k0s_with_a_file_of_the_administrators(engines, gpuhook):
    write(GENERATED["k0s"], OWN_TEMPLATE)
    engines.start_distribution("k0s")
    assert part(gpuhook("install", "--json"), "k0s")["state"] == "restarted"
    assert SHIM in GENERATED["k0s"].read_text() and SHIM in engines.last_start("k0s")
    checked(gpuhook("uninstall"))
    assert GENERATED["k0s"].read_text() == OWN_TEMPLATE
