"""`nvidia-cdi-hook`: the verb of our own CDI spec, and those that NVIDIA's specs call.

An old spec gives its hooks no env, and runc then hands them the container's. So NVIDIA's verbs
read no setting and write no log.
"""

from __future__ import annotations

import os

from hook import __version__, cdi, files, log, oci
from hook.errors import ContainerError, InputError, describe, quote

TYPE_CHECKING = False
if TYPE_CHECKING:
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
_SWITCHES = ("debug", "d", "quiet")
USAGE = f"usage: nvidia-cdi-hook {{{','.join(VERBS)}}} [--FLAG VALUE]..."


def main(args: list[str]) -> int:
    while args and args[0].startswith("-"):
        flag, args = args[0].lstrip("-").partition("=")[0], args[1:]
        if flag in ("version", "v", "help", "h"):
            version = f"NVIDIA CDI Hook version {__version__} (gpuhook)"
            print(version if flag[0] == "v" else USAGE)
            return 0
        if flag not in _SWITCHES:
            raise InputError(f"unknown flag {quote(flag)}; {USAGE}")
    if not args:
        raise InputError(f"a verb is missing; {USAGE}")
    if args[0] == cdi.INJECT_VERB:
        from hook.cdi import inject

        return inject.run()
    if args[0] not in VERBS:
        # As NVIDIA's does: a newer spec must not stop containers.
        log.to_stderr(
            f"nvidia-cdi-hook: warning: {quote(args[0])} is not supported, and is skipped"
        )
        return 0
    _run(args[0], parse_flags(args[0], args[1:]))
    return 0


def parse_flags(verb: str, args: list[str]) -> dict[str, list[str]]:
    """Go's syntax: one dash or two, and the value after `=` or in the next word."""
    flags: dict[str, list[str]] = {name: [] for name in (*VERBS[verb], "container-spec")}
    words = iter(args)
    for word in words:
        name, equals, joined = word.lstrip("-").partition("=")
        if not word.startswith("-") or name not in flags:
            known = ", ".join(f"--{name}" for name in flags)
            raise InputError(f"{verb} does not support {quote(word)}; it takes {known}")
        value = joined if equals else next(words, None)
        if value is None:
            raise InputError(f"--{name} needs a value")
        flags[name].append(value)
    return flags


def _run(verb: str, flags: dict[str, list[str]]) -> None:
    # Everything is imported here, before the namespace forbids it.
    from hook.cdi import nvidia_hooks  # noqa: F401
    from hook.image.root import Image
    from hook.linux import descriptors
    from hook.linux.namespaces import MountNamespace

    rootfs = _find_root(flags["container-spec"])
    # Our pid as the host's /proc has it.
    namespace = MountNamespace(int(os.readlink("/proc/self")))
    try:
        # The root first: entering the namespace changes the working directory.
        with Image(rootfs) as image, namespace, files.Umask():
            if descriptors.identity(os.fstat(image.fd)) == descriptors.identity(os.stat("/")):
                raise ContainerError(f"{rootfs} is the host's root; give the container its own")
            image.own_mounts = own_mounts = namespace.claim(image.fd)
            _dispatch(verb, flags, image, own_mounts)
    except OSError as error:
        raise ContainerError(
            f"{verb} failed in {rootfs}: {describe(error)}; a spec from `gpuhook cdi generate` "
            "needs no writable root"
        ) from None


def _dispatch(verb: str, flags: dict[str, list[str]], image: Image, own_mounts: set[str]) -> None:
    from hook.cdi import nvidia_hooks
    from hook.image.layout import COMPAT_DIR

    def last(name: str) -> str:
        return ["", *flags[name]][-1]

    if verb == "create-symlinks":
        nvidia_hooks.create_symlinks(image, flags["link"])
    elif verb == "update-ldcache":
        nvidia_hooks.update_ldcache(image, flags["folder"])
    elif verb == "enable-cuda-compat":
        if last("cuda-compat-container-root") not in ("", COMPAT_DIR):
            raise InputError(f"--cuda-compat-container-root is supported only as {COMPAT_DIR}")
        nvidia_hooks.enable_cuda_compat(image, last("host-driver-version"))
    elif verb == "disable-device-node-modification":
        nvidia_hooks.disable_device_node_modification(image, own_mounts)
    elif verb == "update-application-profile":
        nvidia_hooks.update_application_profile(image)
    else:
        nvidia_hooks.chmod(image, last("mode"), flags["path"])


def _find_root(state_files: list[str]) -> str:
    if state_files and state_files[-1] != "-":
        data = files.read(state_files[-1], oci.SIZE_LIMIT)
    elif os.isatty(0):
        raise InputError("a runtime runs this hook, with the container's state on stdin")
    else:
        data = files.read_all(0, "the state on stdin", oci.SIZE_LIMIT)
    advice = "run this as a createContainer hook"
    state = oci.parse_object(data, "the container's state", advice)
    bundle, root = state.get("bundle"), state.get("root")
    if not isinstance(bundle, str) or not bundle.startswith("/") or "\0" in bundle:
        raise InputError(f"the state's bundle is {quote(bundle)}, not an absolute path; {advice}")
    if os.access(f"{bundle}/config.json", os.R_OK):
        return oci.Spec.load(bundle).rootfs()
    # A user namespace may not read the bundle. crun names the root, and runc starts us in it.
    if isinstance(root, str) and root.startswith("/") and "\0" not in root:
        return root
    if os.path.ismount("proc") and os.path.ismount("dev"):
        return "."
    raise InputError(f"cannot read {bundle}/config.json; {advice}")
