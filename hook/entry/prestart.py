"""The OCI hook: `gpuhook prestart`, and `nvidia-container-runtime-hook`."""

from __future__ import annotations

from hook import __version__, log, oci, pipeline
from hook.errors import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hook.config import Config
    from hook.plan import Plan

_USAGE = "usage: nvidia-container-runtime-hook [-config FILE] [-debug] [-version] prestart"
_IDLE_VERBS = ("poststart", "poststop")


def main(args: list[str]) -> int:
    config_path = ""
    finish = False
    verbs = []
    words = iter(args)
    for word in words:
        flag, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            verbs.append(word)
        elif flag == "config":
            config_path = value if equals else next(words, "")
        elif flag == "finish":
            finish = True
        elif flag in ("version", "help", "h"):
            version = f"NVIDIA Container Runtime Hook version {__version__} (gpuhook)"
            print(version if flag == "version" else _USAGE)
            return 0
        elif flag != "debug":
            log.to_stderr(f"unknown flag {quote(word)}; {_USAGE}")
            return 2
    if verbs[:1] == ["prestart"]:
        return run(config_path, finish)
    if verbs and verbs[0] in _IDLE_VERBS:
        return 0
    log.to_stderr(f"unknown verb {quote(verbs[0])}; {_USAGE}" if verbs else _USAGE)
    return 2


def run(config_path: str = "", finish: bool = False) -> int:
    """With `finish`, do what the shim had to leave for a hook."""
    return pipeline.run_hook(lambda state, spec: _serve(state, spec, config_path, finish))


def _serve(state: oci.State, spec: oci.Spec, config_path: str, finish: bool) -> None:
    if (oci.SHIM_FIELD in spec.document) != finish:
        return
    steps = spec.items(f"{oci.SHIM_FIELD}.pending", str) if finish else ["files", "access"]
    config, broken = pipeline.load_config(config_path)
    log.Sinks.debug_file = config.hook_log
    if "files" not in steps:
        from hook.apply import access

        access.grant(state.pid, access.decode(spec.document[oci.SHIM_FIELD]), config, spec)
        return
    request = pipeline.request_of(spec, config, broken, every_capability=finish)
    if request is None:
        return
    rootfs = spec.rootfs()
    if finish:
        # The shim has waited and warned already.
        plan: Plan | None = pipeline.plan_for(request, config.replace(wait_seconds=0))
    else:
        plan = pipeline.plan_for_start(request, config)
    if plan is not None:
        _apply(plan, state.pid, rootfs, spec, config, steps)


def _apply(
    plan: Plan, pid: int, rootfs: str, spec: oci.Spec, config: Config, steps: list[str]
) -> None:
    from hook.apply import access, live

    live.apply_files(plan, pid, rootfs, spec.get("linux.mountLabel", str))
    if "access" in steps:
        access.grant(pid, plan.nodes, config, spec)
    if oci.SHIM_FIELD not in spec.document:
        access.warn_of_groups(plan.nodes, spec)
