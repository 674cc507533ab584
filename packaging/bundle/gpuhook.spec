# PyInstaller finds and collects what gpuhook needs. build.py puts the launcher in front of it.
from pathlib import Path

project = Path(SPECPATH).parents[1]
own_modules = [
    ".".join(path.relative_to(project).with_suffix("").parts).removesuffix(".__init__")
    for package in ("hook", "cgroups", "ctypes_nvml")
    for path in (project / package).rglob("*.py")
]

analysis = Analysis(
    [str(project / "packaging/bundle/main.py")],
    pathex=[str(project)],
    hiddenimports=[*own_modules, "_cffi_backend"],
    excludes=[
        *("cffi", "pycparser", "setuptools", "pkg_resources", "distutils", "_distutils_hack"),
        *("pygments", "markdown_it", "IPython", "pytest", "_pytest", "hypothesis", "mypy"),
        *("tkinter", "doctest", "pydoc", "pydoc_data", "pdb", "xmlrpc"),
        *("readline", "curses", "_pyrepl", "jeepney", "elftools", "_multibytecodec"),
        *(f"_codecs_{region}" for region in ("cn", "hk", "iso2022", "jp", "kr", "tw")),
        # protobuf's compiled core would bring this machine's libstdc++. Its Python one needs none.
        "google._upb",
        "sqlite3",  # See no_sqlite3.py.
    ],
    noarchive=True,
    optimize=2,
)
loader = EXE(PYZ(analysis.pure), analysis.scripts, exclude_binaries=True, name="loader")
COLLECT(loader, analysis.binaries, analysis.datas, name="collected")
