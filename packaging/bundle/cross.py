"""Turn what PyInstaller collected here into the same for another processor, running none of it.

Bytecode is portable, and the Python that runs this is the same release as the target's. So only
the compiled files and Python's record of its own build have to change.
"""

import importlib.metadata
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import binaries
from headers import PYTHON
from targets import PROJECT, Target

from hook.architecture import NATIVE


def retarget(internal: Path, target: Target) -> None:
    native = [path for path in internal.rglob("*.so*") if not path.is_dir()]
    modules = [path.relative_to(internal) for path in native if path.suffix == ".so"]
    for path in native:
        path.unlink()
    places = [target.python / "lib", compile_own_modules(target), fetch_wheels(modules, target)]
    wanted = {f"lib{PYTHON}.so.1.0"} | {
        str(module).replace(NATIVE.triplet, target.architecture.triplet) for module in modules
    }
    while wanted:
        name = wanted.pop()
        if (internal / name).exists() or (target.sysroot / "lib64" / name).exists():
            continue
        if not (source := next(filter(Path.exists, (place / name for place in places)), None)):
            sys.exit(f"the bundle needs {name}, which is in none of {', '.join(map(str, places))}")
        shutil.copyfile(source, internal / name)
        (internal / name).chmod(0o755)
        wanted |= binaries.needs(source.read_bytes())
    replace_build_record(internal, target)


def compile_own_modules(target: Target) -> Path:
    directory, compiler = target.work / "modules", target.tool("gcc")
    subprocess.run(
        [
            *(sys.executable, "setup.py", "--quiet", "build_ext", "--force"),
            *(f"--build-lib={directory}", f"--build-temp={target.work}/objects"),
            f"--include-dirs={target.python}/include/{PYTHON}",
        ],
        cwd=PROJECT,
        env={**os.environ, "CC": str(compiler), "LDSHARED": f"{compiler} -shared", "CFLAGS": "-O2"},
        check=True,
    )
    return directory


def fetch_wheels(modules: list[Path], target: Target) -> Path:
    """The packages that have these modules, in the versions that the bytecode came from."""
    names = set(map(str, modules))
    pins = [
        f"{package.name}=={package.version}"
        for package in importlib.metadata.distributions()
        if names.intersection(map(str, package.files or ()))
    ]
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(17, binaries.GLIBC[1] + 1))]
    directory = target.work / "wheels"
    shutil.rmtree(directory, ignore_errors=True)
    subprocess.run(
        [
            *(sys.executable, "-m", "pip", "install", "--quiet", "--quiet"),
            *("--no-deps", "--no-compile", "--only-binary=:all:", f"--target={directory}"),
            *(f"--platform=manylinux{glibc}_{target.architecture.name}" for glibc in glibcs),
            *pins,
        ],
        check=True,
    )
    return directory


def replace_build_record(internal: Path, target: Target) -> None:
    """`sysconfig` imports it by a name that has the processor in it."""
    for native in internal.glob(f"_sysconfigdata*{NATIVE.triplet}.pyc"):
        native.unlink()
        name = native.stem.replace(NATIVE.triplet, target.architecture.triplet)
        source = target.python / "lib" / PYTHON / f"{name}.py"
        py_compile.compile(str(source), str(internal / f"{name}.pyc"), source.name, True, 2)
