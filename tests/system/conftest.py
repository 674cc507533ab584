"""The fixtures of the system tests. See docs/lab.md."""

import pytest

from tests.lab import containers as lab_containers
from tests.lab.base import current_lab
from tests.lab.host import Host

MARKERS = (
    "labs(*names): the labs that the test runs in; v1 and v2 by default",
    "parts(*names): the parts that the test needs beyond the default ones",
    "slow: runs only with --slow",
)


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if not current_lab():
        message = "system tests run only inside a lab: use `python -m tests.lab test`"
        pytest.exit(message, pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(scope="session")
def lab():
    """The name of this lab."""
    return current_lab()


@pytest.fixture(scope="session")
def shared_host():
    """The host, not reset: for fixtures that outlive a test."""
    return Host()


@pytest.fixture
def host(shared_host):
    shared_host.reset()
    with shared_host.cleanups:
        yield shared_host


@pytest.fixture
def containers(host):
    return lab_containers.Containers(host)


@pytest.fixture
def gpuhook(host):
    return lab_containers.gpuhook
