"""`nvidia-cdi-hook`: the verb of our own CDI spec, and those that NVIDIA's specs call.

An old spec gives its hooks no env, and runc then hands them the container's. So NVIDIA's verbs
read no variable and write no log.
"""

from __future__ import annotations

import os

from hook import config, files, log, oci, programs
from hook.config.settings import COMPAT_DIR
from hook.entry import go_flags, hooks
from hook.errors import ContainerError, InputError, describe, quote
from hook.request import builder
from hook.request.environment import INJECT_VERB
from hook.request.model import CDI

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hook.image.root import Image

# The flags of each verb. All of them take a value.
VERBS = {
    "create-symlinks": ("link",),
    "update-ldcache": ("folder", "ldconfig-path"),
    "enable-cuda-compat": (
        "host-driver-version",
        "host-cuda-version",
        "cuda-compat-container-root",
    ),
    "disable-device-node-modification": (),
    "update-application-profile": (),
    "chmod": ("mode", "path"),
}
# As hook.cdi.management writes it, which a start need not import.
MANAGEMENT_VARIABLE = "GPUHOOK_CDI_MANAGEMENT"
_SWITCHES = ("debug", "d", "quiet")
USAGE = f"usage: nvidia-cdi-hook {{{','.join(VERBS)}}} [--FLAG VALUE]..."


def main(args: list[str]) -> int:
    for at, (verb, flag, _) in enumerate(go_flags.read(args, lambda _: False), 1):
        if not flag:
            return _run_verb(verb, args[at:])
        if flag in ("version", "v", "help", "h"):
            print(programs.version_text("NVIDIA CDI Hook version") if flag[0] == "v" else USAGE)
            return 0
        if flag not in _SWITCHES:
            raise InputError(f"unknown flag {quote(flag)}", USAGE)
    raise InputError("a verb is missing", USAGE)


def _run_verb(verb: str, args: list[str]) -> int:
    if verb == INJECT_VERB and MANAGEMENT_VARIABLE in os.environ:
        from hook.entry import management

        return management.run()
    if verb == INJECT_VERB:
        return hooks.run(CDI)
    if verb in VERBS:
        os.environ.clear()
        _run(verb, parse_flags(verb, args))
    else:
        # As NVIDIA's does: a newer spec must not stop containers.
        log.to_stderr(f"nvidia-cdi-hook: warning: {quote(verb)} is not supported, and is skipped")
    return 0


def parse_flags(verb: str, args: list[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {name: [] for name in (*VERBS[verb], "container-spec")}
    for word, name, value in go_flags.read(args, lambda _: True):
        if name not in flags:
            known = ", ".join(f"--{name}" for name in flags)
            raise InputError(f"{verb} does not support {quote(word)}", f"it takes {known}")
        if value is None:
            raise InputError(f"--{name} needs a value")
        flags[name].append(value)
    return flags


def _run(verb: str, flags: dict[str, list[str]]) -> None:
    from hook.image.root import Image
    from hook.linux.namespaces import MountNamespace

    rootfs, spec = _find_container(flags["container-spec"])
    # Our pid as the host's /proc has it.
    pid = int(os.readlink("/proc/self"))
    # Each of NVIDIA's specs has this verb, and has it once.
    if spec and verb == "update-ldcache":
        from hook.apply import given_access

        given_access.keep_from_inside(pid, spec, config.load_or_last_good(read_only=True))
    namespace = MountNamespace(pid)
    try:
        # The root first: entering the namespace changes the working directory.
        with Image(rootfs) as image:
            work = _work_of(verb, flags, image)
            with namespace, files.Umask():
                image.claim(namespace)
                work()
    except OSError as error:
        raise ContainerError(
            f"{verb} failed in {rootfs}: {describe(error)}",
            "a spec from `gpuhook cdi generate` needs no writable root",
        ) from None


def _work_of(verb: str, flags: dict[str, list[str]], image: Image) -> Callable[[], None]:
    """What to do in the namespace, where nothing can be imported."""
    from hook.apply import nvidia_verbs as verbs

    def last(name: str) -> str:
        return ["", *flags[name]][-1]

    if verb == "create-symlinks":
        return lambda: verbs.create_symlinks(image, flags["link"])
    if verb == "update-ldcache":
        return lambda: verbs.update_ldcache(image, flags["folder"])
    if verb == "disable-device-node-modification":
        return lambda: verbs.disable_device_node_modification(image)
    if verb == "update-application-profile":
        return lambda: verbs.update_application_profile(image)
    if verb == "chmod":
        return lambda: verbs.chmod(image, last("mode"), flags["path"])
    directory = last("cuda-compat-container-root") or COMPAT_DIR
    is_allowed = image.is_directory(directory) and "cuda-compat" not in builder.withheld(
        config.load_or_last_good(read_only=True)
    )
    gpus = verbs.known_gpus() if is_allowed else ()
    version, cuda = last("host-driver-version"), last("host-cuda-version")
    return lambda: verbs.enable_cuda_compat(image, directory, version, cuda, gpus, is_allowed)


def _find_container(state_files: list[str]) -> tuple[str, oci.Spec | None]:
    """Its root, and its spec if that can be read."""
    data = (
        oci.read_stdin()
        if state_files[-1:] in ([], ["-"])
        else files.read(state_files[-1], oci.SIZE_LIMIT)
    )
    advice = "run this as a createContainer hook"
    state = oci.parse_object(data, "the container's state", advice)
    bundle, root = oci.bundle_of(state, advice), state.get("root")
    if os.access(f"{bundle}/config.json", os.R_OK):
        spec = oci.Spec.load(bundle)
        return spec.rootfs(), spec
    # A user namespace may not read the bundle. crun names the root, and runc starts us in it.
    if isinstance(root, str) and root.startswith("/") and "\0" not in root:
        return root, None
    if os.path.ismount("proc") and os.path.ismount("dev"):
        return ".", None
    raise InputError(f"cannot read {bundle}/config.json", advice)
