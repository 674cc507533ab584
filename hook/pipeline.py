"""The steps that the hook, the shim and the commands share, from a spec to a plan."""

from __future__ import annotations

from hook import config as configuration
from hook import log, oci, request
from hook.errors import ConfigError, UnavailableError, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hook.config import Config
    from hook.oci import Spec, State
    from hook.plan import Plan
    from hook.request import Request


def run_hook(work: Callable[[State, Spec], None]) -> int:
    """Do an OCI hook's work on the container whose state is on stdin."""
    log.Sinks.stderr = True
    try:
        state = oci.read_state()
        log.Sinks.container = state.id
        spec = oci.Spec.load(state.bundle)
        spec.require("process", "root")
        work(state, spec)
    except Exception as error:
        # crun drops a hook's stderr.
        log.event("error", "refusal", describe(error))
        raise
    return 0


def load_config(named: str = "") -> tuple[Config, ConfigError | None]:
    """A broken file must not stop containers that ask for no GPU, so its error comes apart."""
    try:
        return configuration.load(named), None
    except ConfigError as error:
        return configuration.last_good(), error


def request_of(
    spec: Spec, config: Config, broken: ConfigError | None, every_capability: bool = False
) -> Request | None:
    if broken is None:
        return request.from_spec(spec, config, every_capability)
    # The file might have accepted any way of asking.
    permissive = config.replace(accept_volume_mounts=True, accept_envvar_unprivileged=True)
    if request.from_spec(spec, permissive, every_capability) is not None:
        raise broken
    return None


def plan_for(asked: Request, config: Config) -> Plan:
    """Waits for a driver that is on its way, and prepares the store."""
    from hook.driver import nodes, ready_driver, store
    from hook.plan import make_plan

    migs = any(map(request.devices.is_mig, asked.devices))
    driver = ready_driver(config, asked.needed, migs)
    view = store.view(config, driver.libraries, asked.capabilities)
    return make_plan(asked, driver, view, nodes.Host(config, driver.libraries.root), config)


def plan_for_start(asked: Request, config: Config) -> Plan | None:
    """A plan whose nodes exist on the host, or None for a start that goes on without a GPU."""
    from hook.driver import nodes

    try:
        plan = plan_for(asked, config)
    except UnavailableError as error:
        if asked.on_unavailable != "cpu":
            raise
        log.warning("fallback", f"starting without a GPU, as on-unavailable is cpu: {error}")
        return None
    for warning in config.warnings:
        log.warning("config", warning)
    for warning in plan.warnings:
        log.warning("fallback" if "NVML" in warning else "start", warning)
    return plan.replace(nodes=nodes.create_missing(plan.nodes, config))
