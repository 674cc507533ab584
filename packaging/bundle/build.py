"""build.py TOOL_PREFIX: write dist/gpuhook/. TOOL_PREFIX + "gcc" is the compiler to use."""

import os
import py_compile
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(PROJECT))

import headers  # noqa: E402

from hook import programs  # noqa: E402

WORK = PROJECT / "build/bundle"


def collect(bundle: Path, tools: str) -> None:
    subprocess.run(
        [
            *(sys.executable, "-m", "PyInstaller", "--noconfirm", "--log-level=ERROR"),
            *(f"--workpath={WORK}/analysis", f"--distpath={WORK}"),
            PROJECT / "packaging/bundle/gpuhook.spec",
        ],
        env={**os.environ, "PYI_LOG_LEVEL": "ERROR", "PYINSTALLER_CONFIG_DIR": str(WORK / "cache")},
        check=True,
    )
    internal = (WORK / "collected/_internal").rename(bundle / "_internal")
    restore_help(internal)
    libraries = [path for path in internal.rglob("*.so*") if not path.is_symlink()]
    subprocess.run([f"{tools}strip", "--strip-unneeded", *libraries], check=True)
    # The compiler builds in a path to its own libraries, where root must never look.
    subprocess.run(["patchelf", "--remove-rpath", *internal.rglob("_native.*")], check=True)


def restore_help(internal: Path) -> None:
    """The bundle saves megabytes by having no docstrings, but the commands' are their --help."""
    for source in (PROJECT / "hook/cli").rglob("*.py"):
        name = source.relative_to(PROJECT)
        py_compile.compile(str(source), str(internal / name.with_suffix(".pyc")), str(name), True)


def add_launchers(bundle: Path, tools: str) -> None:
    (WORK / "names.h").write_text(headers.names())
    (WORK / "frozen.h").write_text(headers.frozen())
    launcher = WORK / "launcher"
    subprocess.run(
        [
            *(f"{tools}gcc", "-O2", "-s", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE=1"),
            *("-fPIE", "-pie", "-fstack-protector-strong", "-D_FORTIFY_SOURCE=2"),
            *("-Wl,-z,relro,-z,now", f"-I{WORK}", f"-I{sysconfig.get_path('include')}"),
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


def main(tools: str) -> None:
    os.umask(0o022)
    staged, final = WORK / "gpuhook", PROJECT / "dist/gpuhook"
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    collect(staged, tools)
    add_launchers(staged, tools)
    final.parent.mkdir(exist_ok=True)
    shutil.rmtree(final, ignore_errors=True)
    staged.rename(final)


if __name__ == "__main__":
    main(sys.argv[1])
