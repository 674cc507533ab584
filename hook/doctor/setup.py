"""Checks of what lies between an engine and the driver: cgroups, the runtime, the engines."""

import os
from collections.abc import Iterator

import cgroups
from hook import programs
from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, WARNING, Finding
from hook.engines import daemons, distribution, install_record, own, setup, shim_runtime, verdict
from hook.engines.base import NO_ANSWER, Engine, Options
from hook.engines.change import is_hook, plan_install
from hook.engines.install_record import Installed, InstallRecord
from hook.engines.view import View
from hook.errors import GpuhookError, describe
from hook.node import tarball


def check_cgroup(config: Config) -> Iterator[Finding]:
    if config.no_cgroups:
        message = "no-cgroups is set, so a rootful container gets nodes that it cannot open"
        remedy = f"remove no-cgroups from {config.path}; rootless containers do not need it"
        yield Finding("cgroup", WARNING, message, remedy)
        return
    try:
        version = cgroups.hierarchy().version
    except cgroups.CgroupError as error:
        yield Finding("cgroup", PROBLEM, describe(error), "mount -t cgroup2 none /sys/fs/cgroup")
        return
    has_systemd = daemons.has_systemd()
    if version == 1 and has_systemd and not config.guard_cgroup:
        message = "v1 with systemd and no guard-cgroup: a reload can interrupt access"
        yield Finding("cgroup", WARNING, message, f"remove guard-cgroup from {config.path}")
    else:
        yield Finding("cgroup", OK, f"v{version}, {'with' if has_systemd else 'without'} systemd")


def check_runtime(config: Config) -> Iterator[Finding]:
    if tarball.is_pending():
        home = own.tarball_directory()
        message = f"the gpuhook that is unpacked in {home} is not yet the one in use"
        yield Finding("runtime", WARNING, message, f"{home}/bin/gpuhook install")
    links = [path for name in setup.ENGINES for path in shim_runtime.links_of(name)]
    wrapped = [os.readlink(one) for one in links if one.endswith(f"/{programs.WRAPPED_LINK}")]
    # A distribution keeps its runc where only its own containerd looks.
    beside = [
        f"{os.path.dirname(process.program)}/{name}"
        for process in distribution.containerds()
        for name in config.runtimes
    ]
    elsewhere = [path for path in (*wrapped, *beside) if programs.find(path)]
    for path in wrapped:
        if not programs.find(path):
            message = f"the shim wraps {path} for an engine, and that is gone"
            yield Finding("runtime", PROBLEM, message, "gpuhook install")
    try:
        runtime = programs.find_runtime([*config.runtimes, *elsewhere])
    except GpuhookError as error:
        yield Finding("runtime", PROBLEM, error.cause, error.remedy)
        return
    result = daemons.run(runtime, "--version")
    if result.returncode:
        message = f"{runtime} does not run: {daemons.complaint(result)}"
        yield Finding("runtime", PROBLEM, message, "reinstall it")
    else:
        version = result.stdout.partition("\n")[0]
        yield Finding("runtime", OK, f"{version}, at {runtime}")
    name = programs.HOOK_NAMES[0]
    for path in programs.find(name)[:1]:
        if not own.is_gpuhook(path):
            message = f"`--gpus` runs {path}, which is not this gpuhook"
            yield Finding("runtime", WARNING, message, "gpuhook install")


def check_engines(config: Config) -> Iterator[Finding]:
    record = InstallRecord(install_record.default_directory())
    options = Options(own.program(own.SHIM), settings=config)
    found = setup.present(record)
    for engine in found:
        remedy = f"gpuhook install --engine {engine.name}"
        try:
            yield _judge(engine, options, record, remedy)
        except GpuhookError as error:
            status = WARNING if os.geteuid() else PROBLEM
            yield Finding("engines", status, f"{engine.name}: {describe(error)}", remedy)
    if not found:
        yield Finding("engines", OK, "none is installed")


def _judge(engine: Engine, options: Options, record: InstallRecord, remedy: str) -> Finding:
    name, process = engine.name, engine.process()
    part = record.parts.get(name, Installed())
    is_stale = process is not None and process.identity == part.stale_process
    if is_stale and part.is_leaving:
        message = f"{name} was not restarted after the uninstall, and may call the shim"
        return Finding("engines", WARNING, message, "gpuhook uninstall --force-restart")
    caller = engine.caller(process) if process else None
    running = engine.in_force(process) if process and engine.can_be_asked(process) else None
    for program in filter(programs.has_shim_name, running.programs.values() if running else ()):
        if process and (hidden := verdict.out_of_reach(engine, process, program)):
            return Finding("engines", PROBLEM, f"{name}: {hidden}", "put gpuhook where it can")
        if own.is_own_path(program) and not own.find_as_service(program, caller):
            return Finding("engines", PROBLEM, f"{name} calls {program}, which is gone", remedy)

    change = plan_install(engine, options, record)
    for path in filter(os.path.exists, change.released):
        message = f"{name} lets any image take GPUs, through {path}"
        return Finding("engines", WARNING, message, f"{remedy}, with --hook to keep that")
    edits = change.edits
    if engine.runtime_request:
        # By whatever path or name: nvidia-ctk and install write different ones.
        shim = engine.configured(View()).programs.get(options.runtime_name)
        if shim and own.is_gpuhook(shim, caller):
            edits = [*filter(is_hook, edits)]
        elif not edits:
            return Finding("engines", WARNING, f"{name} is not set up for gpuhook", remedy)
    if edits:
        message = f"{name} is not set up for gpuhook, in {edits[-1].path}"
        return Finding("engines", WARNING, message, remedy)
    if process and engine.can_be_asked(process) and not running:
        return Finding("engines", WARNING, f"{name}: {NO_ANSWER}", "read its log")
    unmet = verdict.unmet(engine, process, options) if process else ""
    if unmet or is_stale:
        message = f"{name} still runs on its old configuration{f': {unmet}' * bool(unmet)}"
        return Finding("engines", WARNING, message, f"{remedy} --force-restart")
    is_default = running is not None and running.default == options.runtime_name
    return Finding("engines", OK, f"{name} is set up{', with gpuhook as its default' * is_default}")
