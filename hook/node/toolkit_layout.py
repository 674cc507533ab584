"""ROOT/toolkit, where engines and CDI specs expect NVIDIA's programs.

It holds only links into ROOT/gpuhook, since NVIDIA's pod empties it. The engine's handlers call the
same paths under either toolkit, so they follow whichever was the last to start.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from hook import cdi, config, files, programs
from hook.cdi import management
from hook.config import parse
from hook.engines import disk, hooks_d
from hook.engines.edit.document import Document
from hook.errors import ConfigError
from hook.node.bundles import Bundles

HOOK = programs.HOOK_NAMES[0]
# The last is the operator's choice on OpenShift.
_HOOK_DIRECTORIES = (
    hooks_d.DEFAULT_DIRECTORY,
    hooks_d.LOCAL_DIRECTORY,
    "/run/containers/oci/hooks.d",
)
_NAMES = [name for name in programs.NAMES if name.startswith("nvidia")]


class Layout:
    def __init__(self, root: str) -> None:
        self.home = os.path.join(root, "gpuhook")
        self.directory = os.path.join(root, "toolkit")
        self.config_file = f"{self.directory}/.config/{config.FILE_NAMES[1]}"

    @classmethod
    def beside(cls, bundles: Bundles) -> "Layout":
        return cls(str(bundles.directory.parent))

    def program(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def programs(self) -> list[str]:
        return [*map(self.program, _NAMES)]

    def wrapped_runtimes(self) -> Sequence[str]:
        """Those of the toolkit that was here last."""
        with suppress(ConfigError):
            earlier = parse.parse(disk.read_file(self.config_file) or b"", self.config_file)
            return [*earlier.get("runtimes", ())]
        return ()

    def lay_out(self, settings: str) -> None:
        """Each path is replaced in one step. NVIDIA's other files stay: one may be running."""
        for name in _NAMES:
            link = disk.Link(f"{Bundles(self.home).current}/compat/{name}")
            _put(self.program(name), link)
        # NVIDIA's would go on restricting, whatever the variables now say.
        _put(self.config_file, settings.encode())

    def add_hook(self, path: str) -> None:
        _put(path, hooks_d.entry(Document(path, None, "json"), self.program(HOOK), HOOK).after)

    def remove_hooks(self, directories: Sequence[str], keep: str = "") -> None:
        for directory in directories:
            for path in (f"{directory}/{name}" for name in files.list_directory(directory)):
                if path != keep and f'/toolkit/{HOOK}"' in files.read_text(path):
                    disk.write(path, None, is_link=False)

    def withdraw(self) -> None:
        """All but the programs, which running containers may need."""
        self.remove_hooks(_HOOK_DIRECTORIES)
        files.remove(self.config_file)
        management.withdraw(os.path.dirname(cdi.SPEC_PATH))


def _put(path: str, content: disk.Content) -> None:
    is_link = isinstance(content, disk.Link)
    if disk.read(path, is_link) != content:
        disk.write(path, content, is_link)
