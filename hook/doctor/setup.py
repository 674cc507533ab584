"""Checks of what lies between an engine and the driver: cgroups, the runtime, the engines."""

import os
from collections.abc import Iterator

import cgroups
from hook import programs
from hook.config import Config
from hook.doctor.findings import OK, PROBLEM, WARNING, Finding
from hook.engines import daemons, install_record
from hook.engines.base import Options, same_file
from hook.engines.setup import ENGINES
from hook.errors import GpuhookError, describe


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
    try:
        runtime = programs.find_runtime(config.runtimes)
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
        if not same_file(path, programs.own(name)):
            message = f"`--gpus` runs {path}, which is not this gpuhook"
            yield Finding("runtime", WARNING, message, "gpuhook install")


def check_engines(config: Config) -> Iterator[Finding]:
    record = install_record.InstallRecord(install_record.default_directory())
    options = Options(programs.own("gpuhook-runtime"), settings=config)
    engines = [
        make(record.parts.get(name, install_record.Installed()).config_file)
        for name, make in ENGINES.items()
    ]
    found = [one for one in engines if one.name in record.installed or one.is_found()]
    for engine in found:
        remedy = f"gpuhook install --engine {engine.name}"
        try:
            edits = [edit for edit in engine.plan(options) if edit.before != edit.after]
        except GpuhookError as error:
            status = WARNING if os.geteuid() else PROBLEM
            yield Finding("engines", status, f"{engine.name}: {describe(error)}", remedy)
            continue
        part = record.parts.get(engine.name, install_record.Installed())
        process = engine.process() if part.stale_process else None
        is_stale = process is not None and process.identity == part.stale_process
        if is_stale and part.is_leaving:
            message = f"{engine.name} was not restarted after the uninstall, and may call the shim"
            yield Finding("engines", WARNING, message, "gpuhook uninstall --force-restart")
        elif edits:
            message = f"{engine.name} is not set up for gpuhook, in {edits[0].path}"
            yield Finding("engines", WARNING, message, remedy)
        elif is_stale:
            message = f"{engine.name} still runs on its old configuration"
            yield Finding("engines", WARNING, message, f"{remedy} --force-restart")
        else:
            yield Finding("engines", OK, f"{engine.name} is set up")
    if not found:
        yield Finding("engines", OK, "none is installed")
