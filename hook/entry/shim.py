"""The runtime shim: edit the spec when a container is created, then become runc or crun.

Descriptors 0 to 2 become the container's, so nothing is read or printed on the way.
launcher/shortcut.c does the same for calls that need no GPU work; keep the two in step.
"""

from __future__ import annotations

import os

from hook import __version__, jsonio, log, oci, pipeline, places
from hook.entry import runtime_args
from hook.errors import ConfigError, InputError, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.config import Config
    from hook.entry.runtime_args import Invocation

# Set to the arguments that were passed on. Seeing it again means that the runtime is us.
WRAPPED_VARIABLE = "_GPUHOOK_WRAPPED"
FINGERPRINT_LIMIT = 4096
SIGNS_OF_A_REQUEST = ("NVIDIA_VISIBLE_DEVICES", "CUDA_VERSION", "nvidia-container-devices")


def main(args: list[str]) -> int:
    call = runtime_args.parse(args)
    try:
        config, broken = pipeline.load_config()
        log.Sinks.debug_file = config.runtime_log
        runtime = find_runtime(config, args)
        if "version" in call.global_options:
            # Engines take the last line with "version" in it, which is the runtime's.
            print(f"NVIDIA Container Runtime version {__version__} (gpuhook)\n", flush=True)
        elif call.verb in runtime_args.CREATING_VERBS and "help" not in call.options:
            _edit_spec(call, config.replace(runtimes=(runtime,)), broken)
        elif call.verb == "update" and call.value("resources"):
            from hook.entry import update

            args = update.keep_grant(args, call, config)
        _become(runtime, args)
    except Exception as error:
        log.event("error", "refusal", describe(error))
        _tell_engine(call, f"gpuhook: {describe(error)}")
        raise
    return 1


def find_runtime(config: Config, args: list[str]) -> str:
    advice = "set `runtimes` in config.toml to the real runc or crun"
    if os.environ.get(WRAPPED_VARIABLE) == _fingerprint(args):
        raise ConfigError(f"the runtime calls gpuhook back, which would never end; {advice}")
    for name in config.runtimes:
        for path in places.find_programs(name):
            if not _is_shim(path):
                return path
    raise ConfigError(f"none of {', '.join(config.runtimes)} is found; install one, or {advice}")


def _is_shim(path: str) -> bool:
    real = os.path.realpath(path) if os.path.islink(path) else path
    return places.has_shim_name(real)


def _fingerprint(args: list[str]) -> str:
    return (
        os.fsdecode(os.fsencode("".join(f"{word}\n" for word in args))[:FINGERPRINT_LIMIT]) or "\n"
    )


def _edit_spec(call: Invocation, config: Config, broken: ConfigError | None) -> None:
    from hook.apply import note

    log.Sinks.container = "".join(call.operands[-1:])
    bundle = os.path.abspath(call.value("bundle") or ".")
    # crun looks for any other name in the working directory.
    name = call.value("config") or "config.json"
    path = f"{bundle}/{name}" if name == "config.json" else os.path.abspath(name)
    if not os.path.exists(path):
        return  # The runtime says so in its own words.
    data = oci.read_spec(path)
    try:
        spec = oci.Spec(data, bundle, path)
        changed = note.undo(spec)
        request = pipeline.request_of(spec, config, broken, every_capability=True)
    except InputError:
        if any(sign.encode() in data for sign in (*SIGNS_OF_A_REQUEST, *config.swarm_resource)):
            raise
        return
    if request is not None:
        # Before the wait for a driver: a spec with an unsafe root is refused at once.
        rootfs = spec.rootfs()
        note.drop_gpu_hooks(spec)
        if plan := pipeline.plan_for_start(request, config):
            from hook.apply import spec as spec_applier

            spec_applier.apply(plan, spec, rootfs, config, call.uses_systemd())
            # A bundle can be used again while this container runs.
            spec.document[oci.SHIM_FIELD]["id"] = log.Sinks.container
    if changed or request is not None:
        note.save(spec)


def _become(runtime: str, args: list[str]) -> None:
    if not places.is_bundle():
        import signal

        # Python ignores these, and a container would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
    os.putenv(WRAPPED_VARIABLE, _fingerprint(args))
    try:
        os.execv(runtime, [runtime, *args])
    except OSError as error:
        raise ConfigError(f"cannot run {runtime}: {error.strerror}; reinstall it") from None


def _tell_engine(call: Invocation, message: str) -> None:
    """containerd and Docker show the last error in the runtime's log, and not its stderr."""
    path = call.global_value("log").removeprefix("file:")
    if not path or path.startswith(("journald:", "syslog:")):
        return
    if call.global_value("log-format") == "json":
        line = jsonio.dumps({"level": "error", "msg": message, "time": log.timestamp()})
    else:
        line = f'time="{log.timestamp()}" level=error msg='.encode() + jsonio.dumps(message)
    log.append(path, line + b"\n")
