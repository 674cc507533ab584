"""What a confined or unprivileged caller is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hook.driver.gpus import reach
from hook.driver.gpus.inventory import Gpu, Inventory
from hook.errors import DeviceError
from hook.linux import namespaces
from hook.plan import shim
from hook.plan.model import Host
from hook.request.model import FLAGS, HOOK, SHIM
from tests.plans import DRIVER, by_variable, gpus_of, names, plan

USER = Host(is_rootless=True)


def confined(minors=(), migs=()):
    return DRIVER.replace(inventory=reach.narrow(DRIVER.inventory, minors, migs))


@given(st.permutations(range(8)), st.sets(st.integers(0, 9)))
def test_the_gpus_that_are_left_keep_their_order_and_count_from_0(minors, denied):
    host = Inventory([Gpu(at, minor, bus_id=str(at)) for at, minor in enumerate(minors)])
    seen = reach.narrow(host, denied, ())
    left = [minor for minor in minors if minor not in denied]
    assert [(gpu.index, gpu.minor) for gpu in seen.gpus] == [*enumerate(left)]
    assert len(seen.withheld) == 8 - len(left)
    assert reach.narrow(seen, denied, ()) == seen


def test_no_index_is_guessed_after_a_gpu_that_may_not_be_ours():
    host = Inventory([Gpu(0, 0), Gpu(1, 1), Gpu(2, None), Gpu(3, 3)])
    assert [gpu.index for gpu in reach.narrow(host, [0], ()).gpus] == [0, 1, None]


@pytest.mark.parametrize("way", [HOOK, SHIM, FLAGS])
def test_a_job_names_its_own_gpus(way):
    job = confined([4, 7])
    assert gpus_of(plan(way, driver=job, gpus="0")) == [1]
    assert gpus_of(plan(way, driver=job, gpus="all")) == [1, 2]
    for name in ("2", "0000:00:00.0", "MIG-0"):
        with pytest.raises(DeviceError, match="2 that this process may not open"):
            plan(way, driver=job, gpus=name)


@pytest.mark.parametrize("name", ["all", "0:0", "MIG-1"])
def test_a_job_has_only_its_own_mig_devices(name):
    made = plan(FLAGS, driver=confined([4, 5, 6], [(7, 7, 0)]), gpus=name)
    assert {one for one in names(made) if "cap" in one} == {"nvidia-cap80", "nvidia-cap81"}


@pytest.mark.parametrize(
    ("host", "is_stored", "capabilities", "is_own"),
    [
        (USER, True, "compute", False),
        (USER, True, "graphics", True),
        (USER, False, "compute", True),
        (Host(), False, "graphics", False),
    ],
)
def test_a_users_command_mounts_nothing_from_the_run_directory(
    host, is_stored, capabilities, is_own
):
    driver = DRIVER.replace(files=DRIVER.files.replace(is_stored=is_stored))
    view = plan(FLAGS, driver=driver, host=host, capabilities=capabilities).view
    assert (view.directory == "") == is_own
    assert view.is_stored == (is_stored and not is_own)


@by_variable
def test_with_no_directory_on_the_host_a_hook_makes_one(way):
    driver = DRIVER.replace(files=DRIVER.files.replace(home="", is_stored=False))
    made = plan(way, driver=driver, host=USER)
    assert made.view.directory == "" and made.view.files
    assert not shim.may_edit_root(made, USER)


HOST_MOUNTS = "1 0 8:1 / / rw - ext4 sda1 rw\n2 1 0:5 / /dev rw - devtmpfs dev rw\n"
STAGE = "3 1 0:40 / /s rw - tmpfs tmpfs rw\n"
ROOT = "4 3 0:41 / /s/final rw - overlay overlay rw\n5 4 0:41 / /s/final rw - overlay overlay rw\n"


@pytest.mark.parametrize(
    ("mounts", "outside", "is_own"),
    [
        ("6 5 0:40 /dev /s/final/dev rw - tmpfs tmpfs rw", "", True),
        ("6 5 0:40 /dev /s/final/dev rw - tmpfs tmpfs rw", STAGE, False),
        ("6 5 0:5 / /s/final/dev rw - devtmpfs dev rw", "", False),
        ("6 5 0:42 /dev /s/final/dev rw - tmpfs tmpfs rw", "", False),
        ("6 5 0:40 /data /s/final/usr/lib rw - tmpfs tmpfs rw", "", False),
        ("6 5 0:40 /t /s/final/tmp rw - tmpfs x rw\n7 1 0:40 /t /tmp rw - tmpfs x rw", "", False),
    ],
)
def test_only_what_the_caller_staged_is_the_containers_own(mounts, outside, is_own):
    table = f"{HOST_MOUNTS}{STAGE}{ROOT}{mounts}\n"
    found = namespaces.staged(table, HOST_MOUNTS + outside, "5", "/s/final/")
    assert found == ({"6"} if is_own else set())
