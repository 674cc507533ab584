"""What keeps our CDI spec from hiding another's."""

import json

from hook.cdi import refresh


def test_no_spec_is_added_that_would_hide_anothers_devices(tmp_path):
    def spec(kind):
        return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": [{"name": "0"}]})

    ours, theirs = spec("nvidia.com/gpu").encode(), tmp_path / "other.json"
    theirs.write_text(spec("management.nvidia.com/gpu"))
    assert refresh.rival_of(ours, f"{tmp_path}/nvidia.yaml") == ""
    theirs.write_bytes(ours)
    assert refresh.rival_of(ours, f"{tmp_path}/nvidia.yaml") == str(theirs)
