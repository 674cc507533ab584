"""Write a deb, an rpm and a tarball of the bundle. Needs dpkg-deb and rpmbuild."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from string import Template

PACKAGING = Path(__file__).resolve().parents[1]
sys.path.append(str(PACKAGING))

from targets import PROJECT, TARGETS, Target  # noqa: E402

# isort: split
import manuals  # noqa: E402

from hook import TOOLKIT_VERSION, __version__  # noqa: E402
from hook.architecture import NATIVE, Architecture  # noqa: E402
from hook.engines import units  # noqa: E402

HOME = "usr/lib/gpuhook"
REPLACED = (
    "nvidia-container-toolkit",
    "nvidia-container-toolkit-base",
    "nvidia-container-toolkit-operator-extensions",
    "libnvidia-container-tools",
    "nvidia-container-runtime",
    "nvidia-container-runtime-hook",
)


class Form(Template):
    """`@@name`, since the shell and rpm have their own uses for $ and %."""

    delimiter = "@@"


def put(path: Path, data: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    path.chmod(mode)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def add_extras(prefix: Path, home: str) -> None:
    """All but the bundle, which will be at `home`."""
    for name, text in units.texts(f"{home}/bin/gpuhook").items():
        put(prefix / "lib" / name, text)
    for unit in PACKAGING.glob("units/*.service"):
        text = unit.read_text().replace("=/usr/bin/gpuhook ", f"={home}/bin/gpuhook ")
        put(prefix / "lib/systemd/system" / unit.name, text)
    for name, data in manuals.shared_files().items():
        put(prefix / "share" / name, data)
    for page in [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *PROJECT.glob("docs/*.md")]:
        put(prefix / "share/doc/gpuhook" / page.relative_to(PROJECT), page.read_bytes())


def stage(root: Path, target: Target) -> None:
    """The files of the deb and the rpm. Neither owns anything under /etc."""
    shutil.copytree(target.bundle, root / HOME, symlinks=True)
    add_extras(root / "usr", f"/{HOME}")
    for program in [*(root / HOME).glob("bin/*"), *(root / HOME).glob("compat/*")]:
        link(root / "usr/bin" / program.name, program)
    system = root / "usr/lib/systemd/system"
    for unit in units.SERVICE, units.PATH:
        link(system / f"{units.WANTED_BY}.wants" / unit, system / unit)


def fill(path: Path, **fields: str) -> str:
    scripts = {name.stem: name.read_text().strip() for name in PACKAGING.glob("packages/*.sh")}
    return Form(path.read_text()).substitute(version=__version__, **scripts, **fields)


def build_deb(root: Path, architecture: Architecture, release: str, output: Path) -> Path:
    size = sum(path.lstat().st_size for path in root.rglob("*"))
    fields = {
        "release": release,
        "arch": architecture.package_name,
        "size": str(size // 1024),
        "replaced": ", ".join(REPLACED),
        "provided": ", ".join(f"{name} (= {TOOLKIT_VERSION})" for name in REPLACED),
    }
    for form in (PACKAGING / "deb").iterdir():
        mode = 0o644 if form.name == "control" else 0o755
        put(root / "DEBIAN" / form.name, fill(form, **fields), mode)
    sums = subprocess.check_output("find usr -type f -exec md5sum {} +", shell=True, cwd=root)
    put(root / "DEBIAN/md5sums", sums)
    deb = output / f"gpuhook_{__version__}-{release}_{architecture.package_name}.deb"
    # gzip, which every dpkg reads.
    command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", str(root), str(deb)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(root / "DEBIAN")
    return deb


def build_rpm(root: Path, architecture: Architecture, release: str, output: Path) -> Path:
    owned = [HOME, "usr/share/doc/gpuhook"]
    paths = [str(path.relative_to(root)) for path in sorted(root.rglob("*")) if not path.is_dir()]
    owned += [path for path in paths if not path.startswith(tuple(f"{top}/" for top in owned))]
    spec = root.with_name("gpuhook.spec")
    relations = [
        f"Obsoletes: {name} < 4\nProvides: {name} = {TOOLKIT_VERSION}" for name in REPLACED
    ]
    fields = {"relations": "\n".join(relations), "files": "\n".join(f"/{path}" for path in owned)}
    put(spec, fill(PACKAGING / "rpm/gpuhook.spec", release=release, staged=str(root), **fields))
    name = f"gpuhook-{__version__}-{release}.{architecture.name}.rpm"
    scratch = root.with_name("rpm")
    macros = {"_topdir": scratch, "_tmppath": scratch, "_dbpath": scratch / "db"}
    macros |= {"_rpmdir": output, "_rpmfilename": Path(name)}
    defines = [f"--define={macro} {value}" for macro, value in macros.items()]
    command = ["rpmbuild", "--quiet", "-bb", f"--target={architecture.name}-linux", *defines, spec]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return output / name


def build_tarball(root: Path, architecture: Architecture, release: str, output: Path) -> Path:
    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="root", gname="root", deep=False)

    extras = root.with_name("extras")
    add_extras(extras, "/opt/gpuhook/current")
    tarball = output / f"gpuhook-{__version__}-linux-{architecture.name}.tar.gz"
    with tarfile.open(tarball, "w:gz", compresslevel=6) as archive:
        archive.add(root / HOME, "gpuhook", filter=as_root)
        for name in "lib", "share":
            archive.add(extras / name, f"gpuhook/{name}", filter=as_root)
    return tarball


BUILDERS = {"deb": build_deb, "rpm": build_rpm, "tar": build_tarball}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BUILDERS, action="append")
    parser.add_argument("--release", default="1", help="the package's own revision")
    parser.add_argument("--arch", choices=TARGETS, action="append", help="default: this machine's")
    parser.add_argument("--output", type=Path, help="default: beside the bundle")
    args = parser.parse_args()
    os.umask(0o022)
    for target in (TARGETS[name] for name in args.arch or [NATIVE.name]):
        output = (args.output or target.dist).resolve()
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, "root")
            stage(root, target)
            for kind in args.only or BUILDERS:
                print(BUILDERS[kind](root, target.architecture, args.release, output))


if __name__ == "__main__":
    main()
