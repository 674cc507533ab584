"""Debian's packages, fetched with a private apt state and unpacked, never installed."""

import contextlib
import os
import pwd
import re
import shutil
import tempfile
from pathlib import Path

from tests.lab import parts
from tests.lab.base import CACHE, LabError, locked, run, sh, write

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
LIBRARIES = "usr/lib/x86_64-linux-gnu"
FETCH_SECONDS = 1800


def mirror():
    if chosen := os.environ.get("GPUHOOK_DEBIAN_MIRROR"):
        return chosen
    known = sh("apt-get", "indextargets", "--format", "$(ORIGIN) $(LABEL) $(REPO_URI)")
    found = re.search(r"^Debian Debian (\S+)$", known, re.MULTILINE)
    return found[1] if found else "http://deb.debian.org/debian"


class Archive:
    """One suite for one architecture. Use it through `archive()`, which locks it."""

    def __init__(self, state, suite, arch):
        self.state = state
        components = "main non-free" if suite == "bullseye" else "main non-free non-free-firmware"
        for directory in ("lists/partial", "archives/partial", "empty", "debs"):
            (state / directory).mkdir(parents=True, exist_ok=True)
        (state / "status").touch()
        write(state / "sources", f"deb [signed-by={KEYRING}] {mirror()} {suite} {components}\n")
        # The host's settings stay, for its proxies; its hooks go, since they change the host.
        write(
            state / "apt.conf",
            f"""
            #clear APT::Update::Pre-Invoke;
            #clear APT::Update::Post-Invoke;
            #clear APT::Update::Post-Invoke-Success;
            #clear APT::Architectures;
            #clear APT::Default-Release;
            APT {{ Architecture "{arch}"; Architectures {{ "{arch}"; }}; }};
            APT::Sandbox::User "{pwd.getpwuid(os.getuid()).pw_name}";
            APT::Install-Recommends "false";
            Acquire {{ Languages "none"; Retries "3"; GzipIndexes "false"; }};
            Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
            Dir::State "{state}";
            Dir::State::status "{state}/status";
            Dir::Log "{state}";
            Dir::Cache "{state}";
            Dir::Cache {{ pkgcache "pkgcache.bin"; srcpkgcache ""; }};
            Dir::Etc {{ sourcelist "{state}/sources"; sourceparts "{state}/empty"; }};
            Dir::Etc {{ preferences "{state}/status"; preferencesparts "{state}/empty"; }};
            """,
        )
        if not (state / "updated").exists():
            self.update()

    def apt(self, program, *args, **options):
        config = self.state / "apt.conf"
        environment = {**os.environ, "LC_ALL": "C"}
        return sh(program, "-c", config, *args, env=environment, timeout=FETCH_SECONDS, **options)

    def update(self):
        self.apt("apt-get", "-q", "--error-on=any", "update")
        (self.state / "updated").touch()

    def download(self, packages):
        try:
            return self._download(packages)
        except LabError:
            # The mirror drops a version once it has a newer one.
            self.update()
            return self._download(packages)

    def _download(self, packages):
        debs = self.state / "debs"
        with tempfile.TemporaryDirectory(dir=self.state) as incoming:
            uris = self.apt("apt-get", "-qq", "--print-uris", "download", *packages, cwd=incoming)
            files = [line.split()[1] for line in uris.splitlines()]
            if missing := [file.split("_")[0] for file in files if not (debs / file).exists()]:
                self.apt("apt-get", "-qq", "download", *missing, cwd=incoming)
            for file in Path(incoming).iterdir():
                file.replace(debs / file.name)
        return [debs / file for file in files]


@contextlib.contextmanager
def archive(suite, arch="amd64"):
    if not (shutil.which("apt-get") and KEYRING.exists()):
        raise LabError("the lab needs apt-get and the package debian-archive-keyring")
    state = CACHE / "apt" / f"{suite}-{arch}"
    with locked(state / "in-use"):
        yield Archive(state, suite, arch)


def download(suite, packages, arch="amd64"):
    """The cached .deb files of exactly these packages."""
    with archive(suite, arch) as source:
        return source.download(packages)


def dependencies(suite, package, arch="amd64"):
    """The names that a package depends on directly."""
    with archive(suite, arch) as source:
        return re.findall(r"Depends: (\S+)", source.apt("apt-cache", "depends", package))


def needed_libraries(suite, packages, arch="amd64"):
    """The library packages that installing `packages` on an empty system would bring."""
    with archive(suite, arch) as source:
        plan = source.apt("apt-get", "--simulate", "install", *packages)
    return re.findall(r"^Inst (z?lib\S+)", plan, re.MULTILINE)


def unpack(root, suite, packages, arch="amd64"):
    """Unpack exactly these packages under `root`, with /bin, /sbin and /lib merged into /usr."""
    root.mkdir(parents=True, exist_ok=True)
    for deb in download(suite, packages, arch):
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            tree = Path(scratch, "tree")
            sh("dpkg", "-x", deb, tree, timeout=FETCH_SECONDS)
            for name in ("bin", "sbin", "lib", "lib64"):
                if (tree / name).is_dir() and not (tree / name).is_symlink():
                    _merge(tree / name, root / "usr" / name)
                    shutil.rmtree(tree / name)
            _merge(tree, root)
    for name in ("doc", "man", "info", "locale", "lintian", "bug"):
        shutil.rmtree(root / "usr/share" / name, ignore_errors=True)


def _merge(source, target):
    target.mkdir(parents=True, exist_ok=True)
    sh("cp", "--archive", "--link", "--remove-destination", f"{source}/.", target)


def unpack_programs(root, suite, packages):
    """Unpack packages under `root` so that their programs run here, and link them in root/bin.

    If the host's libraries will not do, the suite's own come too, and each program is pointed at
    them. A wrapper would not serve: runtimes execute /proc/self/exe again.
    """
    unpack(root, suite, packages)
    programs = [path for path in (root / "usr").rglob("*") if _is_dynamic_program(path)]
    if lacking := [program for program in programs if _lacks_libraries(program)]:
        unpack(root, suite, sorted(set(needed_libraries(suite, packages)) - set(packages)))
        libraries = root / LIBRARIES
        for program in lacking:
            patchelf = parts.path("patchelf") / "bin/patchelf"
            # DT_RPATH, unlike DT_RUNPATH, also serves the libraries' own dependencies.
            sh(patchelf, "--force-rpath", "--set-rpath", libraries, program)
            sh(patchelf, "--set-interpreter", libraries / "ld-linux-x86-64.so.2", program)
    (root / "bin").mkdir(exist_ok=True)
    for program in (*root.glob("usr/bin/*"), *root.glob("usr/sbin/*")):
        if not (root / "bin" / program.name).is_symlink():
            (root / "bin" / program.name).symlink_to(program)


def _is_dynamic_program(path):
    if path.is_symlink() or not path.is_file() or not os.access(path, os.X_OK):
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(b"\x7fELF") and b"/ld-linux" in head


def _lacks_libraries(program):
    result = run("ldd", program)
    return "not found" in result.stdout + result.stderr
