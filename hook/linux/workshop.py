"""Making mounts where no container can see them, to be moved into one when they are whole.

A bind mount is writable at first, and a running process would need only that instant.
"""

import errno
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hook import files
from hook.files import Descriptor
from hook.linux import descriptors, mounts, syscalls

# The source that mountinfo shows for a file that was made here.
NAME = "gpuhook"


def is_possible() -> bool:
    """Whether the kernel has open_tree. A seccomp filter that does not know it says EPERM."""
    try:
        os.close(syscalls.open_tree(-1))
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EPERM)
    return True


class _Position:
    """A mount namespace, and our root in it, which setns forgets."""

    def __init__(self, stack: ExitStack) -> None:
        namespace = os.open("ns/mnt", os.O_RDONLY, dir_fd=descriptors.own_proc())
        self._namespace = stack.enter_context(Descriptor(namespace))
        self._root = stack.enter_context(Descriptor(os.open("/", os.O_PATH)))

    def resume(self) -> None:
        syscalls.setns(self._namespace, syscalls.CLONE_NEWNS)
        os.fchdir(self._root)
        os.chroot(".")


class Workshop:
    """A private copy of the host's mounts, with a tmpfs on `directory`. `stack` ends it."""

    def __init__(self, stack: ExitStack, directory: str, options: str = "") -> None:
        self._directory = directory
        self._numbers = itertools.count()
        files.make_directories(directory)
        home = _Position(stack)
        try:
            syscalls.unshare(syscalls.CLONE_NEWNS)
            with Descriptor(os.open("/", os.O_PATH)) as root:
                mounts.make_private(root)
            syscalls.mount(NAME, directory, "tmpfs", 0, f"mode=755,size=64m{options}")
            self._position = _Position(stack)
        finally:
            home.resume()

    @contextmanager
    def bench(self) -> Iterator[str]:
        """Inside this block the host's paths hold, and this directory is empty."""
        with ExitStack() as stack:
            stack.callback(_Position(stack).resume)
            self._position.resume()
            os.mkdir(path := f"{self._directory}/{next(self._numbers)}", 0o755)
            yield path
