"""The module that `modprobe` would load now, judged before the loaded one is touched."""

import os

from hook import files
from hook.config import Config
from hook.driver import origin
from hook.driver.store import search
from hook.engines import daemons
from hook.errors import UnavailableError

_SECONDS = 120


def version(config: Config) -> str:
    """Raises unless it is built for this kernel, may be loaded, and matches the libraries."""
    release = os.uname().release
    installed = search.installed_versions("/", config)
    if not installed:
        raise UnavailableError("the host has no NVIDIA libraries", "install the driver's packages")
    on_disk = {_field(path, "version"): path for path in origin.module_files()}
    if not (fitting := [one for one in installed if one in on_disk]):
        found = f"only {', '.join(sorted(on_disk))}" if on_disk else "none"
        raise UnavailableError(
            f"there is no nvidia module {installed[-1]} for the running kernel, {release}, "
            f"which has {found}",
            "build it with `dkms autoinstall`, or reboot into a kernel that has it",
        )
    path = on_disk[fitting[-1]]
    if _needs_signature() and not _field(path, "signer"):
        raise UnavailableError(
            f"{path} is not signed, and this kernel loads only signed modules",
            "sign it and enrol the key",
        )
    modprobe("--dry-run", "nvidia")
    return fitting[-1]


def modprobe(*arguments: str) -> None:
    _run("modprobe", *arguments)


def _needs_signature() -> bool:
    lockdown = files.read_text("/sys/kernel/security/lockdown")
    is_enforced = files.read_text("/sys/module/module/parameters/sig_enforce").strip() == "Y"
    return is_enforced or bool(lockdown and "[none]" not in lockdown)


def _field(path: str, name: str) -> str:
    return _run("modinfo", "-F", name, path).strip()


def _run(*command: str) -> str:
    done = daemons.run(*command, seconds=_SECONDS)
    if complaint := daemons.complaint(done):
        raise UnavailableError(f"`{' '.join(command)}` failed ({complaint})", "see `dmesg`")
    return done.stdout
