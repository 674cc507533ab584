"""Pack the bundle, a shell and their libraries into an image archive, with no registry or engine.

The archive is an OCI layout, and for a single processor also a `docker save` file. The same input
gives the same bytes.
"""

from __future__ import annotations

import argparse
import gzip
import hashlib
import io
import json
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from targets import TARGETS, Target  # noqa: E402

# isort: split
from binaries import needs, require_loadable  # noqa: E402

from hook import __version__  # noqa: E402
from hook.architecture import NATIVE  # noqa: E402

HOME = "usr/lib/gpuhook"
# glibc opens these by itself, to resolve names.
RESOLVERS = ("libnss_files.so.2", "libnss_dns.so.2")
# The GPU Operator starts the image by these names, each of which is a command of `gpuhook node`.
OPERATOR_COMMANDS = ("driver-manager", "nvidia-toolkit")
NODE_SCRIPT = f"#!/{HOME}/bin/gpuhook node\n".encode()
# What the operator's entry script for the toolkit runs.
SHELL_PROGRAMS = ("bash", "cat", "sleep")
FILES = {
    "etc/passwd": "root:x:0:0::/:/sbin/nologin\nnobody:x:65534:65534::/:/sbin/nologin\n",
    "etc/group": "root:x:0:\nnobody:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}
OCI = "application/vnd.oci.image"


class Entry(NamedTuple):
    name: str
    content: bytes = b""
    mode: int = 0o644
    kind: bytes = tarfile.REGTYPE
    target: str = ""


def bundle_entries(bundle: Path) -> Iterator[Entry]:
    for path in bundle.rglob("*"):
        name = f"{HOME}/{path.relative_to(bundle)}"
        if path.is_symlink():
            yield Entry(name, mode=0o777, kind=tarfile.SYMTYPE, target=str(path.readlink()))
        elif path.is_dir():
            yield Entry(name, mode=0o755, kind=tarfile.DIRTYPE)
        else:
            yield Entry(name, path.read_bytes(), 0o755 if path.stat().st_mode & 0o100 else 0o644)


def shell_entries(target: Target) -> list[Entry]:
    names = target.architecture.conda_platform, target.architecture.package_name
    if subprocess.run([HERE / "shell.sh", target.shell, *names], check=False).returncode:
        sys.exit("the image needs a shell, since the GPU Operator starts it with a script")
    return [
        Entry(f"usr/bin/{name}", (target.shell / "bin" / name).read_bytes(), 0o755)
        for name in SHELL_PROGRAMS
    ]


def library_entries(programs: list[Entry], *directories: Path) -> list[Entry]:
    """The libraries that these files need and do not bring."""
    provided = {PurePosixPath(entry.name).name for entry in programs}
    wanted = {*RESOLVERS, *(name for entry in programs for name in needs(entry.content))}
    entries: dict[str, Entry] = {}
    while wanted:
        name = wanted.pop()
        place = name.lstrip("/") if name.startswith("/") else f"lib64/{name}"
        if name in provided or place in entries:
            continue
        candidates = [directory / PurePosixPath(name).name for directory in directories]
        if not (source := next(filter(Path.exists, candidates), None)):
            sys.exit(f"the image needs {name}, which is not in {directories[-1]}")
        entries[place] = Entry(place, source.read_bytes(), 0o755)
        wanted |= needs(entries[place].content)
    return list(entries.values())


def pack(entries: Iterable[Entry]) -> bytes:
    named = {entry.name: entry for entry in entries}
    for name in list(named):
        for parent in map(str, PurePosixPath(name).parents[:-1]):
            named.setdefault(parent, Entry(parent, mode=0o755, kind=tarfile.DIRTYPE))
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for _, entry in sorted(named.items()):
            header = tarfile.TarInfo(entry.name)
            header.type, header.mode, header.linkname = entry.kind, entry.mode, entry.target
            header.size = len(entry.content)
            archive.addfile(header, io.BytesIO(entry.content))
    return packed.getvalue()


def image_archive(roots: dict[str, bytes], name: str, settings: dict[str, Any]) -> bytes:
    """An image of one layer. `roots` has a tar file for each processor; `settings` is "config"."""
    blobs = []

    def add(content: bytes, kind: str) -> dict[str, Any]:
        digest = hashlib.sha256(content).hexdigest()
        blobs.append(Entry(f"blobs/sha256/{digest}", content))
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    def encode(document: object) -> bytes:
        return json.dumps(document, sort_keys=True).encode()

    def add_image(architecture: str, root: bytes) -> dict[str, Any]:
        platform = {"architecture": architecture, "os": "linux"}
        layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(root).hexdigest()}"]}
        layer = add(gzip.compress(root, compresslevel=6, mtime=0), "layer.v1.tar+gzip")
        config = add(encode({**platform, "config": settings, "rootfs": layers}), "config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json"}
        listed = add(encode({**manifest, "config": config, "layers": [layer]}), "manifest.v1+json")
        return {**listed, "platform": platform}

    images = [add_image(architecture, root) for architecture, root in roots.items()]
    files = {"oci-layout": encode({"imageLayoutVersion": "1.0.0"})}
    if len(images) == 1:
        [named] = images
        for_docker = [{"Config": blobs[1].name, "RepoTags": [name], "Layers": [blobs[0].name]}]
        files["manifest.json"] = encode(for_docker)
    else:
        # A name belongs to one entry of index.json, so that entry is an index of its own.
        choice = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": images}
        named = add(encode(choice), "index.v1+json")
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
    index = {"schemaVersion": 2, "manifests": [{**named, "annotations": names}]}
    files["index.json"] = encode(index)
    return pack([*blobs, *(Entry(path, content) for path, content in files.items())])


def root_filesystem(target: Target, bundle: Path) -> bytes:
    bundled = list(bundle_entries(bundle))
    shell, glibc = shell_entries(target), target.sysroot / "lib64"
    root = [
        *bundled,
        *library_entries(bundled, glibc),
        *shell,
        *library_entries(shell, glibc, target.shell / "lib"),
        *(
            Entry(f"bin/{name}", b"", 0o777, tarfile.SYMTYPE, "/usr/bin/bash")
            for name in ("sh", "bash")
        ),
        *(Entry(name, text.encode()) for name, text in FILES.items()),
        Entry("usr/bin/gpuhook", b"", 0o777, tarfile.SYMTYPE, f"/{HOME}/bin/gpuhook"),
        *(Entry(f"usr/bin/{name}", NODE_SCRIPT, 0o755) for name in OPERATOR_COMMANDS),
        Entry("tmp", mode=0o1777, kind=tarfile.DIRTYPE),
        # Not a link to /run, which would lead out of the pod when followed from the node.
        Entry("var/run", mode=0o755, kind=tarfile.DIRTYPE),
    ]
    require_loadable(((entry.name, entry.content) for entry in root), target.architecture)
    return pack(root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--arch", choices=TARGETS, action="append", help="default: this machine's")
    parser.add_argument("--bundle", type=Path, help="default: the one that make built")
    parser.add_argument("--name", default=f"localhost/gpuhook:{__version__}")
    options = parser.parse_args()

    roots = {
        target.architecture.package_name: root_filesystem(target, options.bundle or target.bundle)
        for target in (TARGETS[name] for name in options.arch or [NATIVE.name])
    }
    settings = {
        "Entrypoint": ["gpuhook"],
        "Env": ["PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=void"],
        "Labels": {
            "org.opencontainers.image.title": "gpuhook",
            "org.opencontainers.image.version": __version__,
        },
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    draft = options.output.with_suffix(".draft")
    draft.write_bytes(image_archive(roots, options.name, settings))
    draft.replace(options.output)
    size = options.output.stat().st_size
    print(f"{options.output}: {options.name} for {' and '.join(roots)}, {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
