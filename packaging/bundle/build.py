"""build.py TOOL_PREFIX: write dist/gpuhook/. TOOL_PREFIX + "gcc" is the compiler to use."""

import importlib.util
import os
import py_compile
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(PROJECT))

import headers  # noqa: E402

from hook.entry import PROGRAMS  # noqa: E402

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
    trim_pyroute2(internal)
    libraries = [path for path in internal.rglob("*.so*") if not path.is_symlink()]
    subprocess.run([f"{tools}strip", "--strip-unneeded", *libraries], check=True)
    # The compiler builds in a path to its own libraries, where root must never look.
    subprocess.run(["patchelf", "--remove-rpath", *internal.rglob("_native.*")], check=True)


def trim_pyroute2(internal: Path) -> None:
    """Its __init__ imports the whole library, sqlite3 and unittest included. We need uevents."""
    package = internal / "pyroute2"
    (WORK / "empty.py").touch()
    py_compile.compile(str(WORK / "empty.py"), str(package / "__init__.pyc"), "pyroute2", True)
    script = (
        "import sys, pyroute2.netlink.uevent\n"
        "for module in sys.modules.values(): print(getattr(module, '__file__', ''))"
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "pyroute2").symlink_to(package)
        loaded = subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True)
        needed = {Path(path).resolve() for path in loaded.splitlines()}
    for path in sorted(package.rglob("*"), reverse=True):
        if path.is_file() and path not in needed:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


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
    for name, module in PROGRAMS.items():
        if importlib.util.find_spec(module):
            # Not links: each finds its own name in /proc/self/exe, through any link to it.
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
