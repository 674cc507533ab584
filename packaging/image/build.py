"""Pack the bundle, a shell and their libraries into an image archive, with no registry or engine.

The archive is both an OCI layout and a `docker save` file, and the same input gives the same bytes.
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

from elftools.elf.elffile import ELFFile

HOME = "usr/lib/gpuhook"
ARCHITECTURES = {"x64": "amd64", "AArch64": "arm64"}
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


def needs(content: bytes) -> set[str]:
    """The libraries of an ELF file by name, and its loader by path."""
    found = set()
    if content.startswith(b"\x7fELF"):
        segment: Any
        for segment in ELFFile(io.BytesIO(content)).iter_segments():
            if segment["p_type"] == "PT_INTERP":
                found.add(segment.get_interp_name())
            elif segment["p_type"] == "PT_DYNAMIC":
                found.update(tag.needed for tag in segment.iter_tags("DT_NEEDED"))
    return found


def shell_entries(shell: Path) -> list[Entry]:
    return [
        Entry(f"usr/bin/{name}", (shell / "bin" / name).read_bytes(), 0o755)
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


def image_archive(root: bytes, name: str, architecture: str, settings: dict[str, Any]) -> bytes:
    """An image of one layer. `root` is a tar file, and `settings` the image's "config"."""
    blobs = []

    def add(content: bytes, kind: str) -> dict[str, Any]:
        digest = hashlib.sha256(content).hexdigest()
        blobs.append(Entry(f"blobs/sha256/{digest}", content))
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    def encode(document: object) -> bytes:
        return json.dumps(document, sort_keys=True).encode()

    platform = {"architecture": architecture, "os": "linux"}
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(root).hexdigest()}"]}
    layer = add(gzip.compress(root, compresslevel=6, mtime=0), "layer.v1.tar+gzip")
    config = add(encode({**platform, "config": settings, "rootfs": layers}), "config.v1+json")
    manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json"}
    listed = add(encode({**manifest, "config": config, "layers": [layer]}), "manifest.v1+json")
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
    index = {
        "schemaVersion": 2,
        "manifests": [{**listed, "platform": platform, "annotations": names}],
    }
    for_docker = [{"Config": blobs[1].name, "RepoTags": [name], "Layers": [blobs[0].name]}]
    return pack(
        [
            *blobs,
            Entry("oci-layout", encode({"imageLayoutVersion": "1.0.0"})),
            Entry("index.json", encode(index)),
            Entry("manifest.json", encode(for_docker)),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("sysroot", type=Path, help="of the compiler that built the bundle")
    parser.add_argument("shell", type=Path, help="a prefix that has bash and coreutils")
    parser.add_argument("output", type=Path)
    parser.add_argument("--name", help="default: localhost/gpuhook:VERSION")
    options = parser.parse_args()

    program = options.bundle / "bin/gpuhook"
    version = subprocess.check_output([program, "--version"], text=True).split()[-1]
    bundled = list(bundle_entries(options.bundle))
    shell, glibc = shell_entries(options.shell), options.sysroot / "lib64"
    root = [
        *bundled,
        *library_entries(bundled, glibc),
        *shell,
        *library_entries(shell, glibc, options.shell / "lib"),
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
    settings = {
        "Entrypoint": ["gpuhook"],
        "Env": ["PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=void"],
        "Labels": {
            "org.opencontainers.image.title": "gpuhook",
            "org.opencontainers.image.version": version,
        },
    }
    architecture = ARCHITECTURES[ELFFile(io.BytesIO(program.read_bytes())).get_machine_arch()]
    name = options.name or f"localhost/gpuhook:{version}"
    draft = options.output.with_suffix(".draft")
    draft.write_bytes(image_archive(pack(root), name, architecture, settings))
    draft.replace(options.output)
    print(f"{options.output}: {name}, {options.output.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
