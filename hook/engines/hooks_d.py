"""Entries in hooks.d, which Podman and CRI-O read."""

import os
from collections.abc import Iterable, Sequence

from hook import programs
from hook.engines import disk, own
from hook.engines.base import Edit, Options
from hook.engines.edit import lookup
from hook.engines.edit.document import Document
from hook.engines.view import View

# The only directory that they read unasked.
DEFAULT_DIRECTORY = "/usr/share/containers/oci/hooks.d"
LOCAL_DIRECTORY = "/etc/containers/oci/hooks.d"
FILE_NAME = "gpuhook.json"


def entry(document: Document, program: str, name: str = "gpuhook") -> Edit:
    """Point a hooks.d file at gpuhook. The conditions of an existing one stay."""
    is_new = not document.table
    if is_new:
        document.put(("version",), "1.0.0")
    document.put(("hook", "path"), program)
    document.put(("hook", "args"), [name, "prestart"])
    # With no env of its own, a hook could inherit one that is not the host's.
    if not document.get(("hook", "env"), list):
        document.put(("hook", "env"), [f"PATH={programs.FALLBACK_PATH}"])
    if is_new:
        document.put(("when", "always"), True)
        document.put(("stages",), ["prestart"])
    return Edit.of(document)


def with_a_writable(directories: Sequence[str], options: Options) -> list[str]:
    """The directories that the engine has to read, for an entry to have a place."""
    needs_more = options.hook and not any(map(disk.is_writable, directories))
    return [*directories, *[LOCAL_DIRECTORY] * needs_more]


def plan(directories: Sequence[str], options: Options, notes: list[str]) -> list[Edit]:
    """NVIDIA's entries are taken over, so that no container is served twice."""
    writable = [*filter(disk.is_writable, directories)]
    documents = entries(writable, View())
    if options.hook:
        path = f"{[*writable, LOCAL_DIRECTORY][0]}/{FILE_NAME}"
        documents = documents or [disk.read_document(path, "json")]
        who = (
            "any"
            if options.settings.accept_envvar_unprivileged
            else "in a privileged container, any"
        )
        notes.append(
            f"through {documents[0].path}, {who} image that sets NVIDIA_VISIBLE_DEVICES, or only "
            "CUDA_VERSION, takes GPUs without being given them"
        )
    return [entry(document, own.program()) for document in documents]


def entries(directories: Iterable[str], view: View) -> list[Document]:
    """Ours and NVIDIA's."""
    paths = [path for directory in directories for path in view.list(directory, "*.json")]
    documents = [view.read(path, "json") for path in paths]
    names = ("gpuhook", *programs.HOOK_NAMES)
    return [one for one in documents if os.path.basename(program_of(one)) in names]


def program_of(document: Document) -> str:
    return str(lookup(document.table, ("hook", "path")))
