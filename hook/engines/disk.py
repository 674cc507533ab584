"""What is at a path, and putting something else there in one step."""

import errno
import os
import stat
from dataclasses import dataclass

from hook import files
from hook.engines.edit.document import Document, Syntax
from hook.errors import ConfigError

SIZE_LIMIT = files.MIB // 4


@dataclass(frozen=True)
class Link:
    target: str


Content = bytes | Link | None


def read_file(path: str) -> bytes | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ConfigError(f"{path} is not a regular file", "name the configuration file itself")
        return files.read(path, SIZE_LIMIT)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "mend that first") from None


def read_document(path: str, syntax: Syntax) -> Document:
    return Document(path, read_file(path), syntax)


def read(path: str, is_link: bool) -> Content:
    """A link of ours is read as a link. A configuration file is read through any link."""
    if not is_link:
        return read_file(path)
    if os.path.islink(path):
        return Link(os.readlink(path))
    return b"" if os.path.exists(path) else None


def write(path: str, content: Content, is_link: bool, mode: int = 0o644) -> None:
    """Durable, and a file keeps its mode, owner and attributes, such as its SELinux label."""
    target = path if is_link else os.path.realpath(path)
    try:
        if content is None:
            sweep(path, is_link)
            if not os.path.lexists(target):
                return
            os.unlink(target)
        else:
            files.make_directories(os.path.dirname(target))
            with files.Replacement(target, draft=_draft_of(target)) as draft:
                if isinstance(content, Link):
                    os.symlink(content.target, draft)
                else:
                    _write_like(draft, content, target, mode)
        with files.Descriptor(os.open(os.path.dirname(target), os.O_DIRECTORY)) as directory:
            os.fsync(directory)
    except OSError as error:
        advice = "run this as root" if os.geteuid() else "mend that and run this again"
        raise ConfigError(f"cannot write {path}: {error.strerror}", advice) from None


def sweep(path: str, is_link: bool) -> None:
    """Remove what a write that was killed has left."""
    files.remove(_draft_of(path if is_link else os.path.realpath(path)))


def missing_directories(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if os.path.exists(parent) else [parent, *missing_directories(parent)]


def is_writable(directory: str) -> bool:
    """Whether the filesystem that holds it, or would hold it, takes writes."""
    while not os.path.exists(directory):
        directory = os.path.dirname(directory)
    return not os.statvfs(directory).f_flag & os.ST_RDONLY


def _draft_of(path: str) -> str:
    directory, name = os.path.split(path)
    return f"{directory}/.{name}.gpuhook-draft"


def _write_like(draft: str, data: bytes, model: str, mode: int) -> None:
    with files.create(draft, 0o600) as fd:
        files.write_all(fd, data)
        if os.path.exists(model):
            status = os.stat(model)
            os.fchown(fd, status.st_uid, status.st_gid)
            os.fchmod(fd, stat.S_IMODE(status.st_mode))
            _copy_attributes(model, fd)
        else:
            os.fchmod(fd, mode)
        os.fsync(fd)


def _copy_attributes(model: str, fd: int) -> None:
    try:
        for name in os.listxattr(model):
            # These two sign the old content.
            if name not in ("security.ima", "security.evm"):
                os.setxattr(fd, name, os.getxattr(model, name))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
