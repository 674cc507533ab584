"""The runtime shim: edit the spec when a container is created, then become runc or crun.

Descriptors 0 to 2 become the container's, so nothing is read or printed on the way.
launcher/shortcut.c does the same for calls that need no GPU work; keep the two in step.
"""

from __future__ import annotations

import os
import sys

from hook import config as configuration
from hook import jsonio, log, oci, programs, start
from hook.entry import runtime_args
from hook.errors import ConfigError, InputError, describe
from hook.request import environment
from hook.request.model import SHIM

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
        config = configuration.load_or_last_good()
        log.Sinks.debug_file = config.runtime_log
        if forced_mode := programs.program_name().partition(".")[2]:
            config = config.replace(mode=forced_mode)
        if os.environ.get(WRAPPED_VARIABLE) == _fingerprint(args):
            raise ConfigError(
                "the runtime calls gpuhook back, which would never end", programs.RUNTIME_REMEDY
            )
        runtime = programs.find_runtime(programs.runtimes_of(sys.argv[0], config.runtimes))
        if "version" in call.global_options:
            # Engines take the last line with "version" in it, which is the runtime's.
            print(programs.version_text("NVIDIA Container Runtime version") + "\n", flush=True)
        elif call.verb in runtime_args.CREATING_VERBS and "help" not in call.options:
            _edit_spec(call, runtime, config)
        elif call.verb == "update" and call.value("resources"):
            from hook.entry import update

            args = update.keep_grant(args, call, config)
        _become(runtime, args)
    except Exception as error:
        log.event("error", "refusal", describe(error))
        _tell_engine(call, f"gpuhook: {describe(error)}")
        raise
    return 1


def _fingerprint(args: list[str]) -> str:
    return (
        os.fsdecode(os.fsencode("".join(f"{word}\n" for word in args))[:FINGERPRINT_LIMIT]) or "\n"
    )


def _edit_spec(call: Invocation, runtime: str, config: Config) -> None:
    from hook.apply import spec_record

    log.Sinks.container = container_id = "".join(call.operands[-1:])
    bundle = os.path.abspath(call.value("bundle") or ".")
    # crun looks for any other name in the working directory.
    name = call.value("config") or "config.json"
    path = f"{bundle}/{name}" if name == "config.json" else os.path.abspath(name)
    if not os.path.exists(path):
        return  # The runtime says so in its own words.
    data = oci.read_spec(path)
    try:
        spec = oci.Spec(data, bundle, path)
        spec_record.undo(spec)
        container = start.Container(spec, 0, "", container_id, runtime, call.uses_systemd())
        plan = start.serve(environment.read(spec, SHIM), container, config)
    except InputError:
        if any(
            sign.encode() in data
            for sign in (*SIGNS_OF_A_REQUEST, *configuration.signs_of_a_request(config))
        ):
            raise
        return
    if plan and plan.live_steps and programs.is_bundle():
        from hook.entry import finisher

        finisher.leave(spec)
    if plan or spec.document != jsonio.loads(data):
        spec_record.save(spec)


def _become(runtime: str, args: list[str]) -> None:
    if not programs.is_bundle():
        import signal

        # Python ignores these, and a container would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
    os.putenv(WRAPPED_VARIABLE, _fingerprint(args))
    try:
        os.execv(runtime, [runtime, *args])
    except OSError as error:
        raise ConfigError(f"cannot run {runtime}: {error.strerror}", "reinstall it") from None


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
