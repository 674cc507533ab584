"""Jetson boards. JetPack lists the driver's nodes and files, and their names have no version."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hook import files, paths
from hook.config import Config
from hook.config.settings import COMPAT_DIR, JETPACK
from hook.driver import kernel, module_nodes, store
from hook.driver.facts import Devices, Driver, GpuNodes, Share, Wanted
from hook.driver.gpus import plain_survey
from hook.driver.gpus.inventory import ASSUMED, Gpu, Inventory, Need
from hook.driver.nodes import HostNodes, Node
from hook.driver.platforms import csv_lists
from hook.driver.state import ABSENT, READY, State
from hook.driver.store import manifest, mirror, verify
from hook.driver.store.manifest import DriverFiles, Stamps
from hook.errors import UnavailableError
from hook.image.confined import Root

NAME, TITLE = "tegra", "a Jetson"
RELEASE_FILE = "/etc/nv_tegra_release"
_RUNNING_RELEASE = f"{paths.SYSTEM_RUN_DIR}/tegra-release"
ORIN_COMPAT_DIR = "/usr/local/cuda/compat_orin"
# The nodes by which the integrated GPU is reached, the best first. Thor has only the last.
_GPU_NODES = (
    *("/dev/nvgpu/igpu0/power", "/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-ctrl-gpu"),
    *("/dev/nvhost-gpu", "/dev/nvidia0"),
)
# With a discrete GPU, that has minor 1, and the board's display moves on to 2.
_DISCRETE_MINOR, _MOVED_DISPLAY = 1, "/dev/nvidia2"
_THORS_ADDRESS = "0000:01:00.0"


def is_in_use(config: Config) -> bool:
    """A board can run the ordinary driver in its place. The libcuda that the host loads tells."""
    with Root("/") as root:
        libcuda = mirror.loaded_paths(root, config.ldcache, ["libcuda.so.1"])["libcuda.so.1"]
    if os.path.exists(libcuda):
        return not kernel.is_version(os.path.realpath(libcuda).rpartition(".so.")[2])
    if any(map(os.path.exists, _GPU_NODES[:-1])):
        return True
    return bool(csv_lists.paths(config)) and not os.path.isdir(manifest.OPERATOR_ROOT)


def version(_config: Config) -> str:
    """An upgrade changes the release file at once, and the kernel's driver at the next boot."""
    running = files.read_text(_RUNNING_RELEASE)
    return running if manifest.is_home(running) else parse_release(files.read_text(RELEASE_FILE))


def parse_release(text: str) -> str:
    """That of Jetson Linux, from a line like `# R36 (release), REVISION: 4.3, GCID: 1`."""
    words = text.partition("\n")[0].replace(",", " ").split()
    major = next((word[1:] for word in words if word[:1] == "R" and word[1:].isdigit()), "")
    revision = "".join(words[words.index("REVISION:") + 1 :][:1]) if "REVISION:" in words else "0"
    found = f"{major}.{revision}"
    return found if manifest.is_home(found) and len(found) < 20 else "0.0"


def observe(config: Config, _capabilities: Sequence[str], read_only: bool) -> State:
    release, where = version(config), csv_lists.directory(config)
    if not any(not entry.goes_with for entry in csv_lists.entries(config)):
        cause = f"{where} has no list of a Jetson's driver, such as drivers.csv or l4t.csv"
        remedy = 'set mode to "auto"' if not os.path.exists(RELEASE_FILE) else ""
        return State(ABSENT, cause, remedy or "reinstall nvidia-l4t-init", release)
    if not _integrated_node(_listed_nodes(config, "")):
        cause = f"the host has none of the GPU's nodes that the lists in {where} name"
        return State(ABSENT, cause, "see `dmesg` for why its driver did not load", release)
    if not read_only and not paths.is_rootless() and not os.path.exists(_RUNNING_RELEASE):
        _note_release(release)
    if not (driver_files := store.find(config, release, read_only, search)):
        cause = f"the host has no libcuda that the lists in {where} name"
        return State(ABSENT, cause, "reinstall nvidia-l4t-cuda", release)
    return State(READY, f"Jetson Linux {release} is ready", "", release, driver_files)


def _note_release(release: str) -> None:
    """Only the first start of a boot does: the store goes by this file's stamp."""
    with suppress(OSError):
        files.make_directories(paths.SYSTEM_RUN_DIR)
        with files.Umask(), files.create(_RUNNING_RELEASE, 0o644) as fd:
            files.write_all(fd, release.encode())


def search(config: Config, release: str) -> tuple[DriverFiles, Stamps]:
    """Once an upgrade has replaced a library, those that match the kernel's driver are kept."""
    boot: Stamps = {_RUNNING_RELEASE: manifest.stamp(_RUNNING_RELEASE)}
    kept, stamps = manifest.read(config, release, manifest.homes(config, release)[0])
    if kept and boot[_RUNNING_RELEASE] and boot.items() <= stamps.items() and _is_outdated(kept):
        retained = [one.replace(origin=one.source) for one in kept.files]
        return kept.replace(files=retained, is_installed=False), boot
    found, stamps = _installed(config, release)
    return found, stamps | boot


def _is_outdated(kept: DriverFiles) -> bool:
    if not all(os.path.exists(one.source) for one in kept.files):
        return False
    libraries = [one for one in kept.files if one.kind() == "lib"]
    return not kept.is_installed or not all(
        os.path.exists(one.origin) and verify.is_same(one.origin, one.source) for one in libraries
    )


def _installed(config: Config, release: str) -> tuple[DriverFiles, Stamps]:
    lists = (csv_lists.directory(config), *csv_lists.paths(config))
    stamps: Stamps = {path: manifest.stamp(path) for path in lists}
    with Root(config.root or "/") as root:
        found = mirror.Mirror(root, config.ldcache)
        found.add(RELEASE_FILE)
        for entry in csv_lists.entries(config):
            if entry.kind not in (csv_lists.LIB, csv_lists.SYM) or entry.pattern[:5] == "/dev/":
                continue
            directory = os.path.dirname(entry.pattern)
            for watched in _glob_directories(root.path, entry.pattern, directory):
                found.watch(watched)
            for path in csv_lists.matches(root.path, entry.pattern):
                found.add(path, [*filter(None, [entry.goes_with])])
        listed = DriverFiles(release, root.path, "", found.files(), "", False, True)
    if not listed.source_of("libcuda"):
        listed = listed.replace(files=())
    return listed.replace(links=[*found.links.items()]), stamps | found.stamps


def _glob_directories(root: str, pattern: str, directory: str) -> Iterator[str]:
    """Those in which a new name could match."""
    while csv_lists.has_glob(pattern):
        yield from csv_lists.matches(root, directory)
        pattern, directory = directory, os.path.dirname(directory)


def gpus(
    config: Config, driver_files: DriverFiles, need: Need, read_only: bool, _end: float
) -> Inventory:
    found = plain_survey.obtain(config, driver_files, need, read_only, _completed)
    may_load = config.load_kmods and not read_only and not paths.is_rootless()
    if may_load and not all(map(is_integrated, found.gpus)) and "nvidia-uvm" not in kernel.majors():
        from hook.driver import modprobe

        modprobe.load("nvidia-uvm")
    return found


def _completed(told: Sequence[Gpu]) -> list[Gpu]:
    """The integrated GPU is the first, though libcuda puts the fastest there."""
    ordered = sorted(told, key=lambda gpu: not is_integrated(gpu))
    return [_with_minor(gpu).replace(index=index) for index, gpu in enumerate(ordered)]


def _with_minor(gpu: Gpu) -> Gpu:
    if not is_integrated(gpu):
        return gpu.replace(minor=_DISCRETE_MINOR if gpu.minor is None else gpu.minor)
    if "Thor" in gpu.model:
        return gpu.replace(minor=0, bus_id=gpu.bus_id or _THORS_ADDRESS)
    # Its /dev/nvidia0 is only the display's.
    return gpu.replace(minor=None, bus_id="", uuid=gpu.uuid.removeprefix("GPU-"))


def is_integrated(gpu: Gpu) -> bool:
    return (not gpu.bus_id and not gpu.fault) or "(nvgpu)" in gpu.model or "Thor" in gpu.model


def devices(config: Config, driver: Driver, wanted: Wanted) -> Devices:
    """The lists name the nodes of all GPUs together, and each GPU gets only its own."""
    host, every_gpu = HostNodes(config, driver.files.root), driver.inventory.gpus
    cards = [gpu for gpu in every_gpu if not is_integrated(gpu)]
    of_cards = {f"/dev/nvidia{gpu.minor}" for gpu in cards}
    addresses = {gpu.bus_id for gpu in cards}
    if driver.inventory.source == ASSUMED:  # There may be one.
        of_cards.add(f"/dev/nvidia{_DISCRETE_MINOR}")
        addresses = {*kernel.bus_ids()} - {_THORS_ADDRESS}
    of_cards |= {node.path for one in addresses for node in module_nodes.drm_nodes(host, one)}
    listed = _listed_nodes(config, "")
    listed += _listed_nodes(config, JETPACK) if JETPACK in wanted.uses else ()
    listed += host.existing(_MOVED_DISPLAY)[:1] if cards else ()
    listed = [node for node in listed if node.path not in of_cards]
    # Those of the board's other engines, which its libraries open for any GPU.
    common = [node for node in listed if not _is_integrated_gpus(node.path)]
    each_gpu = {gpu.key(): _of_card(host, gpu, wanted, common) for gpu in cards if not gpu.fault}
    for gpu in filter(is_integrated, every_gpu):
        if not (node := _integrated_node(listed)):
            raise UnavailableError("the nodes of the integrated GPU have gone", "see `dmesg`")
        each_gpu[gpu.key()] = GpuNodes(node, others=listed)
    is_orin = any("Orin" in gpu.model for gpu in every_gpu)
    return Devices(
        gpus=each_gpu,
        shares=[*_directories(config, driver.files.root)],
        has_masks=False,
        has_branches=False,
        compat_dir=(config.csv_compat_dir or ORIN_COMPAT_DIR) if is_orin else COMPAT_DIR,
    )


def _of_card(host: HostNodes, gpu: Gpu, wanted: Wanted, common: Sequence[Node]) -> GpuNodes:
    control = module_nodes.control_nodes(host)
    return GpuNodes(
        module_nodes.gpu_node(host, gpu.minor or 0),
        kernel.is_off_the_bus(gpu.bus_id),
        others=[
            *(node for use in ("", *wanted.uses) for node in control.get(use, ())),
            *(module_nodes.drm_nodes(host, gpu.bus_id) if "graphics" in wanted.uses else ()),
            *common,
        ],
        lacking_module="" if control["compute"] else "nvidia-uvm",
    )


def _listed_nodes(config: Config, goes_with: str) -> list[Node]:
    """Looked up at each start: most appear only when the GPU is first powered up."""
    host = HostNodes(config, config.root or "/")
    return [
        node
        for entry in csv_lists.entries(config)
        if entry.goes_with == goes_with and entry.kind != csv_lists.DIR
        if entry.pattern.startswith("/dev/")
        for path in csv_lists.matches(config.dev_root or "/", entry.pattern)
        for node in host.existing(path)[:1]
    ]


def _integrated_node(listed: Sequence[Node]) -> Node | None:
    return next((node for path in _GPU_NODES for node in listed if node.path == path), None)


def _is_integrated_gpus(path: str) -> bool:
    """Its own nodes, and those of the display that it draws on."""
    is_numbered = path.removeprefix("/dev/nvidia").isdigit()
    return (
        is_numbered
        or path.startswith(("/dev/nvgpu/", "/dev/dri/", "/dev/fb"))
        or path.endswith("-gpu")
    )


def _directories(config: Config, root_path: str) -> Iterator[Share]:
    with Root(root_path) as root:
        for entry in csv_lists.entries(config):
            named = (
                csv_lists.matches(root_path, entry.pattern) if entry.kind == csv_lists.DIR else ()
            )
            for path in filter(root.is_directory, named):
                source = root.host_path(path)
                yield Share("", entry.goes_with, path, True, source=source, executable=True)
