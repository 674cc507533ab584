"""build.py ARCH: write the bundle for that processor."""

import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from targets import PROJECT, TARGETS, Target

# isort: split
import binaries
import cross
import headers

from hook import programs


def collect(bundle: Path, target: Target) -> None:
    work = target.work
    subprocess.run(
        [
            *(sys.executable, "-m", "PyInstaller", "--noconfirm", "--log-level=ERROR"),
            *(f"--workpath={work}/analysis", f"--distpath={work}"),
            PROJECT / "packaging/bundle/gpuhook.spec",
        ],
        env={**os.environ, "PYI_LOG_LEVEL": "ERROR", "PYINSTALLER_CONFIG_DIR": str(work / "cache")},
        check=True,
    )
    internal = (work / "collected/_internal").rename(bundle / "_internal")
    restore_help(internal)
    empty = PROJECT / "packaging/bundle/no_sqlite3.py"
    py_compile.compile(str(empty), str(internal / "sqlite3.pyc"), empty.name, True)
    if not target.is_native:
        cross.retarget(internal, target)
    libraries = [path for path in internal.rglob("*.so*") if not path.is_symlink()]
    subprocess.run([target.tool("strip"), "--strip-unneeded", *libraries], check=True)
    # The compiler builds in a path to its own libraries, where root must never look. libpython
    # needs only glibc, and its path would cost each start some twenty look-ups.
    pathless = [*internal.rglob("_native.*"), *internal.glob("libpython*.so.*")]
    subprocess.run(["patchelf", "--remove-rpath", *pathless], check=True)


def restore_help(internal: Path) -> None:
    """The bundle saves megabytes by having no docstrings, but the commands' are their --help."""
    for source in (PROJECT / "hook/cli").rglob("*.py"):
        name = source.relative_to(PROJECT)
        py_compile.compile(str(source), str(internal / name.with_suffix(".pyc")), str(name), True)


def add_launchers(bundle: Path, target: Target) -> None:
    work = target.work
    (work / "names.h").write_text(headers.names())
    (work / "frozen.h").write_text(headers.frozen())
    launcher = work / "launcher"
    subprocess.run(
        [
            *(target.tool("gcc"), "-O2", "-s", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE=1"),
            *("-fPIE", "-pie", "-fstack-protector-strong", "-D_FORTIFY_SOURCE=2"),
            *("-Wl,-z,relro,-z,now", f"-I{work}", f"-I{target.python}/include/{headers.PYTHON}"),
            *sorted((PROJECT / "packaging/launcher").glob("*.c")),
            *("-ldl", "-o", launcher),
        ],
        check=True,
    )
    subprocess.run(["patchelf", "--remove-rpath", launcher], check=True)
    # Not links: each finds its own name in /proc/self/exe, through any link to it.
    for name in programs.NAMES:
        directory = bundle / ("compat" if name.startswith("nvidia") else "bin")
        directory.mkdir(exist_ok=True)
        shutil.copy(launcher, directory / name)


def check(bundle: Path, target: Target) -> None:
    """Last of all, since strip and patchelf can break a file's alignment."""
    paths = [path for path in bundle.rglob("*") if path.suffix != ".pyc" and path.is_file()]
    files = ((str(path.relative_to(bundle)), path.read_bytes()) for path in paths)
    binaries.require_loadable(files, target.architecture)


def main(target: Target) -> None:
    os.umask(0o022)
    staged = target.work / "gpuhook"
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    collect(staged, target)
    add_launchers(staged, target)
    check(staged, target)
    target.dist.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(target.bundle, ignore_errors=True)
    staged.rename(target.bundle)


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
