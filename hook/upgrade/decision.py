"""What to do about the loaded driver. This reads nothing and changes nothing."""

from enum import Enum, auto

from hook.record import Record

HOST_MANAGED, REUSE, INSTALL, UNLOAD, BUSY = "host-managed", "reuse", "install", "unload", "busy"


class Options(Record):
    # A full version, or with a digest also a branch or "".
    version: str
    timeout: float
    stop_holders: bool = False
    evict: bool = False
    force: bool = False
    # Of the driver container's settings.
    digest: str = ""
    evict_unmanaged: bool = False
    delete_emptydir_data: bool = False
    # The rest is for the GPU Operator's driver manager.
    under_operator: bool = False
    reinstall: bool = False
    needs_mofed: bool = False

    def goes_by_digest(self) -> bool:
        return self.under_operator or bool(self.digest)

    def coming(self) -> str:
        return self.version or "the new driver"


class Facts(Record):
    # The loaded module's version.
    loaded: str | None = None
    is_hosts: bool = False
    # What the driver container that loaded the module wrote in its state file.
    stored_digest: str = ""
    has_upgrade_controller: bool = False


class Step(Enum):
    LABEL_PREINSTALLED = auto()
    CHECK_HOLDERS = auto()
    EVICT = auto()
    STOP_OPERANDS = auto()
    STOP_DRA_PLUGIN = auto()
    UNLOAD = auto()
    CLEAR_ROOT = auto()
    FORGET_DIGEST = auto()
    REMOVE_RIVALS = auto()
    EXPECT_DRIVER = auto()
    RESTORE_NODE = auto()
    AWAIT_MOFED = auto()


class Decision(Record):
    # Never `busy`, which is what an `unload` comes to when its holders stay.
    verdict: str
    reason: str
    steps: tuple[Step, ...]


def decide(options: Options, facts: Facts) -> Decision:
    verdict, reason = _verdict(options, facts)
    if options.under_operator:
        return Decision(verdict, reason, _managers_steps(verdict, options, facts))
    steps = {
        INSTALL: (Step.EXPECT_DRIVER,),
        UNLOAD: (*[Step.EVICT] * options.evict, Step.UNLOAD, Step.EXPECT_DRIVER),
    }
    return Decision(verdict, reason, steps.get(verdict, ()))


def is_branch(word: str) -> bool:
    return len(word) >= 3 and word.isascii() and word.isdigit()


def _verdict(options: Options, facts: Facts) -> tuple[str, str]:
    loaded = facts.loaded
    advice = "use it, or remove it from the host"
    if loaded is None:
        if facts.is_hosts and options.goes_by_digest():
            return HOST_MANAGED, f"the host has its own driver, which is not loaded yet; {advice}"
        return INSTALL, f"no driver is loaded, so {options.coming()} can be installed"
    if facts.is_hosts:
        return HOST_MANAGED, f"the host's own driver, {loaded}, is loaded; {advice}"
    if why := _why_reload(options, loaded, facts.stored_digest):
        return UNLOAD, f"driver {loaded} must be unloaded, since {why}"
    return REUSE, f"driver {loaded} is loaded already"


def _why_reload(options: Options, loaded: str, stored_digest: str) -> str:
    """NVIDIA's driver container skips its reload only for a digest that equals the stored one."""
    if options.reinstall:
        return "FORCE_REINSTALL is set"
    if options.version not in ("", loaded, loaded.partition(".")[0]):
        return f"{options.version} is wanted"
    if not options.goes_by_digest():
        return ""
    if not options.digest:
        return "a driver container with no digest always reloads it"
    if not stored_digest:
        return "no digest of its settings was stored"
    return "" if options.digest == stored_digest else "its settings have changed"


def _managers_steps(verdict: str, options: Options, facts: Facts) -> tuple[Step, ...]:
    if verdict == HOST_MANAGED:
        return Step.LABEL_PREINSTALLED, Step.RESTORE_NODE
    # The operands have the old driver root bound, and would never see the new one.
    if verdict == REUSE:
        return Step.STOP_OPERANDS, Step.STOP_DRA_PLUGIN, Step.CLEAR_ROOT, Step.RESTORE_NODE
    make_room = (
        *(Step.CLEAR_ROOT, Step.FORGET_DIGEST, Step.REMOVE_RIVALS, Step.EXPECT_DRIVER),
        *(Step.RESTORE_NODE, *[Step.AWAIT_MOFED] * options.needs_mofed),
    )
    # A pod with a claim cannot end without the DRA plugin, which cannot start without a driver.
    if verdict == INSTALL:
        return Step.STOP_DRA_PLUGIN, *make_room
    # Workloads go first, so that the operands serve for as long as a budget keeps one. The second
    # eviction is for a pod that opened its GPU while the operands were stopping.
    evict = [Step.EVICT] * (options.evict and not facts.has_upgrade_controller)
    return (
        *(Step.CHECK_HOLDERS, *evict, Step.STOP_OPERANDS, *evict),
        *(Step.STOP_DRA_PLUGIN, Step.UNLOAD, *make_room),
    )
