"""Files that keep their host paths in a container, as those of a Jetson and of WSL2 do."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress

from hook.architecture import NATIVE
from hook.driver.store import catalog
from hook.driver.store.manifest import MIRROR, DriverFile, Stamps, stamp
from hook.image import ldcache
from hook.image.confined import Root
from hook.image.elf import Elf


def loaded_paths(root: Root, cache_path: str, names: Iterable[str]) -> dict[str, str]:
    """Where the root's own loader finds each library, or ""."""
    try:
        cache = ldcache.Cache(root.read(cache_path, ldcache.SIZE_LIMIT))
    except (OSError, ValueError):
        cache = ldcache.Cache()
    return {name: cache.path_of(name, NATIVE.cache_flags) or "" for name in names}


class Mirror:
    def __init__(self, root: Root, cache_path: str) -> None:
        self._root = root
        self._cache_path = cache_path
        # By real path.
        self._files: dict[str, DriverFile] = {}
        self.links: dict[str, str] = {}
        self.stamps: Stamps = {}
        self.watch(cache_path)

    def watch(self, path: str) -> None:
        """Stamp what `path` leads to, and every link on the way. It need not exist."""
        for one in (path, self._real(path)):
            host_path = os.path.join(self._root.path, one.lstrip("/"))
            self.stamps.setdefault(host_path, stamp(host_path))

    def add(self, path: str, capabilities: Sequence[str] = (), also: Sequence[str] = ()) -> None:
        """A file, or a chain of links and what it ends in. What is missing is passed over."""
        chain = self._chain(path)
        for one in chain:
            self.watch(one)
        real, status = self._real(path), self._root.status(path)
        if status and stat.S_ISDIR(status.st_mode):
            self.links |= dict.fromkeys(chain[:-1], real)
        elif status and stat.S_ISREG(status.st_mode):
            file = self._files.get(real) or self._describe(real, status, capabilities)
            places = [*dict.fromkeys((*file.places, *chain, real, *also))]
            self._files[real] = file.replace(places=places)

    def files(self) -> list[DriverFile]:
        """Of those with one soname, only the one that the host would load keeps it."""
        rivals: dict[str, list[str]] = {}
        for real, file in self._files.items():
            for soname in file.names:
                rivals.setdefault(soname, []).append(real)
        loaded = loaded_paths(self._root, self._cache_path, rivals)
        chosen = {self._best(soname, them, loaded[soname]) for soname, them in rivals.items()}
        # The links to directories lead to these already.
        linked = tuple(f"{path}/" for path in self.links)
        found = [
            file.replace(
                names=self._names(real, file) if real in chosen else (),
                places=[place for place in file.places if not place.startswith(linked)],
            )
            for real, file in sorted(self._files.items())
        ]
        # Its directory is then the first that a later ldconfig reads.
        return sorted(found, key=lambda file: "libcuda.so.1" not in file.names)

    def _best(self, soname: str, candidates: Iterable[str], loaded: str) -> str:
        def rank(real: str) -> tuple[bool, bool, bool, str]:
            directory, name = os.path.split(real)
            aliases = [os.path.split(place) for place in self._files[real].places]
            return (
                bool(loaded) and self._real(loaded) == real,
                any(one == soname and where != directory for where, one in aliases),
                any(one == soname for _, one in aliases),
                name,  # As ldconfig chooses.
            )

        return max(candidates, key=rank)

    def _names(self, real: str, file: DriverFile) -> list[str]:
        """A link in the driver's directory must not take the place of another file there."""
        stem = file.names[0].partition(".so")[0]
        listed = {f"{stem}.so"} & {*map(os.path.basename, file.places)}
        names = dict.fromkeys((*file.names, *listed, *catalog.ALIASES.get(stem, ())))
        taken = self._files.keys() - {real}
        return [name for name in names if f"{os.path.dirname(real)}/{name}" not in taken]

    def _describe(
        self, real: str, status: os.stat_result, capabilities: Sequence[str]
    ) -> DriverFile:
        source, name = self._root.host_path(real), os.path.basename(real)
        file = DriverFile(MIRROR + real[1:], source, source, status.st_size, capabilities, ())
        # In the store it lies in directories that are open to all.
        above = (source[:end] for end, char in enumerate(source) if char == "/" and end)
        is_hidden = any(not os.stat(one).st_mode & stat.S_IXOTH for one in above)
        file = file.replace(mode=status.st_mode & (0o700 if is_hidden else 0o777))
        with suppress(OSError, ValueError), self._root.open_file(real) as fd:
            elf = Elf(fd)
            if elf.cache_flags() == NATIVE.cache_flags and elf.is_whole():
                soname = elf.soname() or name
                is_library = name.startswith("lib") and ".so" in name and "/" not in soname
                return file.replace(
                    names=[soname] * is_library,
                    cache_flags=NATIVE.cache_flags,
                    interpreter=elf.interpreter(),
                )
        return file

    def _chain(self, path: str) -> list[str]:
        """`path`, and each that it leads to in turn."""
        chain = [path]
        with suppress(OSError):
            while target := self._root.link_target(*os.path.split(chain[-1])):
                following = os.path.join(self._real(os.path.dirname(chain[-1])), target)
                directory, name = os.path.split(following.rstrip("/"))
                if (following := os.path.join(self._real(directory), name)) in chain:
                    break
                chain.append(following)
        return chain

    def _real(self, path: str) -> str:
        try:
            return self._root.resolve(path)
        except OSError:
            return path
