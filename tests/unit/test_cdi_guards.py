"""What keeps a CDI container to its own devices, and our spec from hiding another's."""

import json
from types import SimpleNamespace

import pytest

from hook import oci
from hook.cdi import inject, refresh
from hook.driver.nodes import Node
from hook.errors import DeviceError


def test_a_node_under_another_gpus_name_does_not_unlock_that_gpu():
    def given(minor):
        devices = [{"path": "/dev/nvidia0", "major": 195, "minor": minor}]
        data = json.dumps({"linux": {"devices": devices}}).encode()
        return inject.given_nodes(oci.Spec(data, "/", "config.json"))

    plan = SimpleNamespace(nodes=[Node("/dev/nvidia0", 195, 0)])
    inject.check_nodes(plan, given(0))
    with pytest.raises(DeviceError, match="/dev/nvidia0 is not the host's"):
        inject.check_nodes(plan, given(3))


def test_no_spec_is_added_that_would_hide_anothers_devices(tmp_path):
    def spec(kind):
        return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": [{"name": "0"}]})

    ours, theirs = spec("nvidia.com/gpu").encode(), tmp_path / "other.json"
    theirs.write_text(spec("management.nvidia.com/gpu"))
    assert refresh.rival_of(ours, f"{tmp_path}/nvidia.yaml") == ""
    theirs.write_bytes(ours)
    assert refresh.rival_of(ours, f"{tmp_path}/nvidia.yaml") == str(theirs)
