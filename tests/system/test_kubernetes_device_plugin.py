"""The device plugin from the chart, under the real kubelet, scheduler and containerd.

The scenes share one node. Each leaves it with no pod, and with eight healthy GPUs on offer.
"""

import contextlib
import json
import os
import time
from pathlib import Path

import pytest

from tests.lab import kube, kube_node, kube_plugin, system
from tests.lab.base import write
from tests.lab.kube_plugin import GPU, metrics

pytestmark = [pytest.mark.labs("v2-systemd"), pytest.mark.parts("kubernetes", "containerd")]

WHOLE = {GPU: (8, 8)}
SMALL, LARGE = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"


@pytest.fixture(scope="module")
def shared_node(shared_host):
    shared_host.reset()
    with (
        shared_host.cleanups,
        kube.Cluster(controllers=True, scheduler=True) as cluster,
        kube_plugin.Node(cluster) as node,
    ):
        kube_plugin.place_gpus(shared_host)
        cluster.install_chart(devicePlugin={"enabled": True})
        node.gpuhook_pod()
        node.plugin_pod()
        yield node
        cluster.helm("uninstall", "gpuhook")
        assert kube_node.CONFIG.read_text() == kube_node.CONTAINERD_CONFIG
        assert not [*kube_plugin.SOCKETS.glob("gpuhook*"), *Path("/run/cdi").glob("*")]


@pytest.fixture
def node(shared_node):
    shared_node.await_offer(WHOLE)
    yield shared_node
    shared_node.clear_pods()


@pytest.fixture
def host(shared_host, node):
    """Put right afterwards without a reset, which would end the chart's pods."""
    yield shared_host
    shared_host.nvml.heal()
    is_changed = any(gpu.lost or gpu.mig_enabled or gpu.nvlinks for gpu in shared_host.gpus)
    for gpu in shared_host.gpus:
        gpu.lost, gpu.nvlinks = False, {}
        if gpu.mig_enabled:
            shared_host.partition(gpu.index, None)
    if is_changed or not shared_host.version:
        shared_host.load()


@contextlib.contextmanager
def chart_with(node, config="", **plugin):
    def install(config="", **plugin):
        old = node.plugin_pod()
        node.cluster.install_chart(config=config, devicePlugin={"enabled": True, **plugin})
        node.plugin_pod(other_than=old)

    install(config, **plugin)
    try:
        yield
    finally:
        install()


def gpus_of(pod, host):
    """The indices of the GPUs that it can open, which must be just those that it sees."""
    report = pod.report()
    assert report.present_minors == report.allowed_minors
    assert report.cuda_version
    return {gpu.index for gpu in host.gpus if gpu.minor in report.allowed_minors}


def two_pods_get_two_gpus_each(node, host):
    for name in ("first", "second"):
        node.submit(name, {GPU: 2})
    first, second = (gpus_of(node.running(name), host) for name in ("first", "second"))
    assert len(first) == len(second) == 2
    assert not first & second
    return first, second


def reload_and_restart_the_plugin(node, host):
    """So that nothing is known from before: no cache, no CDI spec, nothing in the plugin."""
    old = node.plugin_pod()
    host.unload()
    node.await_offer({GPU: (0, 8)})
    system.remove("/run/cdi/nvidia.yaml", *Path("/run/gpuhook").glob("gpus-*.json"))
    old.delete()
    host.load()
    node.plugin_pod(other_than=old)


def test_pods_get_exactly_their_gpus_and_close_ones(node, host):
    wants_all = {"NVIDIA_VISIBLE_DEVICES": "all"}
    node.submit("no-limit", {}, env=wants_all)
    assert sorted(map(sorted, two_pods_get_two_gpus_each(node, host))) == [[0, 1], [2, 3]]
    # A pod spec that was written for NVIDIA's plugin, with an image that asks for every GPU.
    old_style = node.schedule("old-style", {GPU: 3}, env=wants_all, runtimeClassName="nvidia")
    assert gpus_of(old_style, host) == {4, 5, 6}
    assert node.allocations(old_style) == {1: {gpu.uuid for gpu in host.gpus[4:7]}}
    assert node.running("no-limit").report().allowed_minors == set()
    assert "is ignored" not in Path("/run/gpuhook/events.jsonl").read_text()
    assert metrics()[f"allocations_total:{GPU}:ok"] >= 3

    plugin = node.plugin_pod()
    shown = json.loads(plugin.exec("gpuhook", "device-plugin", "--once", "--json"))
    assert [one["uuid"] for one in shown["devices"]] == [gpu.uuid for gpu in host.gpus]
    assert "libnvidia" not in Path(f"/proc/{plugin.pid}/maps").read_text()
    assert plugin.pid not in {init.pid for init in host.nvml.inits}


@pytest.mark.parametrize("fault", ["fail", pytest.param("hang", marks=pytest.mark.slow)])
def test_pods_get_their_gpus_without_nvml(node, host, fault):
    getattr(host.nvml, fault)()
    reload_and_restart_the_plugin(node, host)
    node.await_offer(WHOLE)
    two_pods_get_two_gpus_each(node, host)
    assert not Path("/run/gpuhook/gpus-nvml.json").exists()
    host.nvml.heal()
    host.load()


@pytest.mark.slow
def test_a_lost_gpu_leaves_seven(node, host):
    plugin, lost = node.plugin_pod(), host.gpus[1]
    host.lose(1)
    host.load()
    node.await_offer({GPU: (7, 8)})
    node.await_event("GPUUnhealthy", f"{lost.uuid} is unhealthy: GPU 1 ({lost.bus_id}) is lost")
    assert metrics()[f"device_healthy:{GPU}:{lost.uuid}"] == 0
    first, second = two_pods_get_two_gpus_each(node, host)
    rest = gpus_of(node.schedule("rest", {GPU: 3}), host)
    assert first | second | rest == {0, 2, 3, 4, 5, 6, 7}
    assert plugin.is_undisturbed()


@pytest.mark.slow
def test_a_gpu_that_falls_off_the_bus_is_seen_with_no_reload(node, host):
    gpu, now = host.gpus[4], int(time.monotonic() * 1e6)
    line = f"4,1,{now},-;NVRM: Xid (PCI:{gpu.bus_id.removesuffix('.0')}): 79, pid=1\n"
    host.lose(4)
    aside = Path("/dev/kmsg").rename("/dev/kmsg.aside")
    try:
        write("/dev/kmsg", line)
        # The round that is due within a minute.
        node.gpuhook_pod().exec("gpuhook", "watch", "--once")
    finally:
        aside.replace("/dev/kmsg")
    node.await_offer({GPU: (7, 8)})
    assert gpus_of(node.schedule("rest", {GPU: 7}), host) == {0, 1, 2, 3, 5, 6, 7}


@pytest.mark.slow
def test_a_gpu_that_recovers_is_offered_again_with_no_restart(node, host):
    host.lose(6)
    reload_and_restart_the_plugin(node, host)
    node.await_offer({GPU: (7, 8)})
    plugin = node.plugin_pod()
    node.submit("all-eight", {GPU: 8})
    host.gpus[6].lost = False
    host.publish()
    assert gpus_of(node.running("all-eight"), host) == {*range(8)}
    node.await_event("GPUHealthy", f"{host.gpus[6].uuid} is healthy again")
    assert plugin.is_undisturbed()


def test_a_pod_keeps_its_gpus_while_all_else_restarts(node, host):
    own, other = host.gpus[0].minor, host.gpus[7].minor
    command = ("probe", "watch", f"/dev/nvidia{own}", f"/probe/nvidia{other}")
    steady, plugin = node.schedule("steady", {GPU: 2}, *command), node.plugin_pod()
    assert gpus_of(steady, host) == {0, 1}

    host.unload()
    node.await_offer({GPU: (0, 8)})
    node.submit("waiting", {GPU: 2})
    host.load()
    assert gpus_of(node.running("waiting"), host) == {2, 3}
    node.await_event("GPUHealthy", "8 devices are healthy again")

    registrations = metrics()["registrations_total"]
    node.restart_kubelet()
    node.wait_for(lambda: metrics()["registrations_total"] > registrations, "a new registration")
    node.await_offer(WHOLE)
    assert gpus_of(node.schedule("after-the-kubelet", {GPU: 2}), host) == {4, 5}
    assert plugin.is_undisturbed()

    node.plugin_pod().delete()
    node.plugin_pod(other_than=plugin)
    node.await_offer(WHOLE)
    assert gpus_of(node.schedule("after-the-plugin", {GPU: 2}), host) == {6, 7}
    assert steady.counts()[1:] == (0, 0)
    assert steady.is_undisturbed()


def caps_of(*migs):
    return {minor for mig in migs for minor in mig.caps}


@pytest.mark.slow
def test_mig_under_mixed_and_a_new_layout(node, host):
    with chart_with(node, migStrategy="mixed"):
        *small, large = host.partition(2, 3, profile=["1g.10gb", "1g.10gb", "3g.40gb"])
        node.await_offer({GPU: (7, 7), SMALL: (2, 2), LARGE: (1, 1)})
        report = node.schedule("large", {LARGE: 1}).report()
        assert report.allowed_minors == {host.gpus[2].minor}
        assert report.allowed_caps == caps_of(large)
        both = node.schedule("both", {SMALL: 2, GPU: 1}).report()
        assert both.allowed_caps == caps_of(*small)
        assert len(both.allowed_minors) == 2
        node.clear_pods()

        [media] = host.partition(2, 1, profile="1g.10gb+me")
        node.await_offer({GPU: (7, 7), f"{SMALL}.me": (1, 1)})
        assert node.schedule("media", {f"{SMALL}.me": 1}).report().allowed_caps == caps_of(media)
        host.partition(2, None)
        node.await_offer(WHOLE)


@pytest.mark.slow
def test_mig_under_single(node, host):
    with chart_with(node, migStrategy="single"):
        migs = [host.partition(0, 2)]
        node.await_event("GPUUnhealthy", "this node has 1g.10gb and whole GPUs")
        node.await_offer({GPU: (0, 9)})
        migs += [host.partition(index, 2) for index in range(1, 8)]
        node.await_offer({GPU: (16, 16)})
        first, second = (node.schedule(name, {GPU: 1}).report() for name in ("first", "second"))
        assert [first.allowed_caps, second.allowed_caps] == [*map(caps_of, migs[0])]
        assert first.allowed_minors == second.allowed_minors == {host.gpus[0].minor}


@pytest.mark.slow
def test_nvlink_outweighs_pci(node, host):
    for one, other in (0, 5), (5, 0):
        host.gpus[one].nvlinks = {host.gpus[other].bus_id: 12}
    host.unload()
    node.await_offer({GPU: (0, 8)})
    host.load()
    assert gpus_of(node.schedule("linked", {GPU: 2}), host) == {0, 5}


@pytest.mark.slow
def test_time_slicing(node, host):
    slicing = {
        "renameByDefault": True,
        "failRequestsGreaterThanOne": True,
        "resources": [{"name": GPU, "replicas": 3}],
    }
    shared = f"{GPU}.shared"
    old = node.plugin_pod()
    settings = json.dumps({"version": "v1", "sharing": {"timeSlicing": slicing}})
    node.cluster.install_chart(devicePlugin={"enabled": True, "config": settings})
    try:
        old = node.plugin_pod(other_than=old)
        node.wait_for(lambda: node.offered().get(shared) == (24, 24), "the replicas")
        first, second = (node.schedule(name, {shared: 1}) for name in ("first", "second"))
        assert (gpus_of(first, host), gpus_of(second, host)) == ({0}, {1})
        assert node.allocations(first) == {0: {f"{host.gpus[0].uuid}::0"}}
        node.submit("greedy", {shared: 2})
        message = node.wait_for(
            lambda: node.cluster.get("Pod", "greedy")["status"].get("message"), "the refusal"
        )
        assert "failRequestsGreaterThanOne is set; ask for 1" in message
    finally:
        node.cluster.install_chart(devicePlugin={"enabled": True})
        node.plugin_pod(other_than=old)
        # The kubelet would show the capacity of a resource that has gone for five more minutes.
        node.restart_kubelet()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["envvar", "volume-mounts", "cdi-annotations", "cdi-cri"])
def test_each_device_list_strategy(node, host, strategy):
    config = "accept-nvidia-visible-devices-as-volume-mounts = true\n" * (
        strategy == "volume-mounts"
    )
    uses_cdi = strategy.startswith("cdi")
    with chart_with(node, config, deviceListStrategy=strategy):
        node.await_offer(WHOLE)
        pod = node.schedule("pod", {GPU: 2}, **{} if uses_cdi else {"runtimeClassName": "nvidia"})
        assert gpus_of(pod, host) == {0, 1}
        assert ("GPUHOOK_CDI_" in (pod.bundle / "config.json").read_text()) == uses_cdi


@pytest.mark.slow
def test_an_administrators_spec_is_not_widened(node, host):
    own = "/etc/cdi/nvidia.yaml"
    generate = ("cdi", "generate", "--device-id=3", "--device-id=5", f"--output={own}")
    node.gpuhook_pod().exec("gpuhook", *generate)
    try:
        node.await_offer({GPU: (2, 8)})
        assert gpus_of(node.schedule("pod", {GPU: 2}), host) == {3, 5}
    finally:
        os.unlink(own)


@pytest.mark.slow
def test_no_gpu_is_offered_while_the_engine_has_cdi_off(node):
    installed = kube_node.CONFIG.read_text()
    write(kube_node.CONFIG, installed.replace("enable_cdi = true", "enable_cdi = false"))
    node.systemctl("restart", "containerd")
    try:
        node.await_offer({GPU: (0, 8)})
        node.await_event("GPUUnhealthy", "CDI is off in containerd")
    finally:
        write(kube_node.CONFIG, installed)
        node.systemctl("restart", "containerd")


@pytest.mark.slow
def test_another_plugin_is_left_alone_until_it_goes(node, host):
    with kube_plugin.rival([gpu.uuid for gpu in host.gpus[1:4]]):
        node.await_event("GPUPluginConflict", "nvidia-gpu.sock")
        node.await_offer({GPU: (3, 3)})
        # News that the plugin would otherwise send, over the other's list.
        host.lose(0)
        host.load()
        node.wait_for(lambda: metrics()[f"devices:healthy:{GPU}"] == 7, "the plugin to see it")
        theirs = node.schedule("meanwhile", {GPU: 3})
        assert node.offered() == {GPU: (3, 3)}
        assert metrics()["rivals"] == 1
    node.await_offer({GPU: (7, 8)})
    assert gpus_of(node.schedule("afterwards", {GPU: 4}), host) == {4, 5, 6, 7}
    assert gpus_of(theirs, host) == {1, 2, 3}
