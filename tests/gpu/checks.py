"""`make test-gpu`: the bundle against a real driver. It needs only the standard library.

Nothing is loaded, and no setting of the GPU is changed. With $GPUHOOK_FIXTURES set to a
directory, what the driver reports is kept there.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
GPUHOOK = CHECKOUT / "dist/gpuhook/bin/gpuhook"
PROC = Path("/proc/driver/nvidia")

CUDA_PROGRAM = """
import ctypes, json, uuid
cuda = ctypes.CDLL("libcuda.so.1")
def call(name, *args):
    status = getattr(cuda, name)(*args)
    assert status == 0, f"{name} returned {status}"
count, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
identity, back = ctypes.create_string_buffer(16), ctypes.create_string_buffer(4)
call("cuInit", 0)
call("cuDeviceGetCount", ctypes.byref(count))
call("cuDeviceGetUuid", identity, 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(4))
call("cuMemsetD8_v2", memory, 42, ctypes.c_size_t(4))
call("cuMemcpyDtoH_v2", back, memory, ctypes.c_size_t(4))
mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")}
print(json.dumps({
    "uuid": f"GPU-{uuid.UUID(bytes=identity.raw)}",
    "bytes": list(back.raw),
    "libraries": [path for path in mapped if "/libcuda" in path or "/libnvidia" in path],
}))
"""
NVML_PROGRAM = """
import ctypes, glob, os
nvml = ctypes.CDLL("libnvidia-ml.so.1")
count, handle = ctypes.c_uint(), ctypes.c_void_p()
assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0
for index in range(count.value):
    nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
print(*map(os.path.realpath, glob.glob("/proc/self/fd/*")))
"""


def output(*command, **env):
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **env}, check=False
    )
    if result.returncode:
        raise AssertionError(
            f"{command[0]} exited with {result.returncode}: {result.stdout}{result.stderr}"
        )
    return result.stdout


def nvidia_smi(*fields):
    table = output("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader")
    return [[cell.strip() for cell in row.split(",")] for row in table.splitlines()]


class RealDriver(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        if not shutil.which("nvidia-smi"):
            raise AssertionError("there is no nvidia-smi: these checks need a machine with a GPU")
        (CHECKOUT / "build").mkdir(exist_ok=True)
        cls.scratch = Path(tempfile.mkdtemp(dir=CHECKOUT / "build"))
        cls.addClassCleanup(shutil.rmtree, cls.scratch)
        store = json.dumps(str(cls.scratch / "store"))
        settings = f"nvidia-container-cli.load-kmods = false\ngpuhook.store = {store}\n"
        (cls.scratch / "config.toml").write_text(settings)
        cls.info = cls.gpuhook("info")

    @classmethod
    def gpuhook(cls, *args):
        return json.loads(output(GPUHOOK, "--config", cls.scratch / "config.toml", *args, "--json"))

    def prepared_directory(self):
        self.gpuhook("list", "--capabilities", "compute,utility")
        version = self.info["driver"]["version"]
        return self.scratch / "store" / version / "views/compute+utility"

    def test_the_inventory_is_nvidia_smis(self):
        self.assertEqual(self.info["source"], "nvml")
        version = self.info["driver"]["version"]
        ours = [
            [str(gpu["index"]), gpu["uuid"], gpu["model"], gpu["architecture"], version]
            for gpu in self.info["gpus"]
        ]
        self.assertEqual(ours, nvidia_smi("index", "uuid", "name", "compute_cap", "driver_version"))
        report = output("nvidia-smi", "-q")
        minors = [int(minor) for minor in re.findall(r"Minor Number\s*: (\d+)", report)]
        self.assertEqual([gpu["minor"] for gpu in self.info["gpus"]], minors)
        self.assertRegex(report, rf"CUDA.* Version\s*: {self.info['driver']['cuda']}\b")

    def test_procfs_agrees_with_nvml(self):
        """The fallback rests on this: NVML's order is PCI order."""
        addresses = [gpu["bus_id"] for gpu in self.info["gpus"]]
        self.assertEqual(addresses, sorted(addresses))
        for gpu in self.info["gpus"]:
            information = (PROC / "gpus" / gpu["bus_id"] / "information").read_text()
            self.assertRegex(information, rf"Device Minor:\s+{gpu['minor']}\n")
            shown = re.findall(r"GPU UUID:\s+(GPU-[0-9a-f-]+)$", information, re.MULTILINE)
            self.assertIn(shown, ([gpu["uuid"]], []))

    def test_procfs_keeps_its_inodes_when_its_times_move(self):
        """A new MIG partition is told by inode, and a second mount of /proc has other times."""
        paths = [PROC / "gpus", *PROC.glob("capabilities/gpu*/mig/gi*/ci*")]
        command = ("unshare", "--mount", "--pid", "--fork", "--mount-proc", "stat", "-c", "%i")
        other = subprocess.run([*command, *paths], capture_output=True, text=True, check=False)
        if other.returncode:
            self.skipTest("it takes a second mount of /proc")
        self.assertEqual(other.stdout.split(), [str(path.stat().st_ino) for path in paths])

    def test_reading_information_never_takes_as_long_as_a_stall(self):
        """Even while NVML initialises the GPUs. After 10 s, gpuhook counts a GPU as silent."""
        slowest = 0
        with subprocess.Popen(["nvidia-smi", "-L"], stdout=subprocess.DEVNULL) as busy:
            while not slowest or busy.poll() is None:
                for path in PROC.glob("gpus/*/information"):
                    started = time.monotonic()
                    path.read_text()
                    slowest = max(slowest, time.monotonic() - started)
        print(f"the slowest read took {slowest:.2f} s")
        self.assertLess(slowest, 10)

    def test_nvml_holds_a_node_of_each_gpu(self):
        """gpuhook takes each newly opened file as a sign that NVML is getting further."""
        opened = output(sys.executable, "-c", NVML_PROGRAM).split()
        self.assertLessEqual({f"/dev/nvidia{gpu['minor']}" for gpu in self.info["gpus"]}, {*opened})

    def test_nvml_leaves_out_a_gpu_whose_node_is_closed_to_it(self):
        gpus = self.info["gpus"]
        usable = [
            int(path.name[6:])
            for path in Path("/dev").glob("nvidia[0-9]*")
            if os.access(path, os.R_OK | os.W_OK)
        ]
        self.assertLessEqual({gpu["minor"] for gpu in gpus}, {*usable})
        self.assertEqual([gpu["index"] for gpu in gpus], [*range(len(gpus))])

    def test_mig_devices_and_their_profiles_are_nvidia_smis(self):
        listed = re.findall(r"MIG (\S+) .*UUID: (MIG-[^)]+)", output("nvidia-smi", "-L"))
        ours = [(mig["profile"], mig["uuid"]) for gpu in self.info["gpus"] for mig in gpu["migs"]]
        self.assertEqual(ours, listed)
        modes = [
            {"Enabled": True, "Disabled": False}.get(row[0])
            for row in nvidia_smi("mig.mode.current")
        ]
        self.assertEqual([gpu["mig_mode"] for gpu in self.info["gpus"]], modes)

    def test_links_and_health_are_nvidia_smis(self):
        status = subprocess.run(
            ["nvidia-smi", "nvlink", "-s"], capture_output=True, text=True, check=False
        )
        ours = sum(sum(gpu["nvlinks"].values()) for gpu in self.info["gpus"])
        self.assertEqual(ours, len(re.findall(r"Link \d+: [\d.]+ GB/s", status.stdout)))
        actions = re.findall(r"GPU Recovery Action\s*: (.*)", output("nvidia-smi", "-q"))
        for gpu, action in zip(
            self.info["gpus"], actions or itertools.repeat("None"), strict=False
        ):
            self.assertEqual(bool(gpu["fault"]), action in ("Reset", "Reboot"), gpu["fault"])

    def test_the_store_has_the_firmware_that_the_gpus_run(self):
        version = self.info["driver"]["version"]
        if (
            version
            not in (PROC / "gpus" / self.info["gpus"][0]["bus_id"] / "information").read_text()
        ):
            self.skipTest("this GPU runs without GSP firmware")
        on_host = {path.name for path in Path("/lib/firmware/nvidia", version).glob("gsp_*")}
        if not on_host:
            self.skipTest("the firmware is not in this mount namespace")
        stored = self.prepared_directory() / "firmware/nvidia" / version
        self.assertEqual({path.name for path in stored.glob("gsp_*")}, on_host)

    def test_every_name_that_a_library_asks_for_is_in_the_directory(self):
        """Those that it links to, and those that it opens by their full names."""
        self.gpuhook("list", "--capabilities", "all")
        version = self.info["driver"]["version"]
        lib = (
            max(
                (self.scratch / "store" / version / "views").iterdir(),
                key=lambda path: len(path.name),
            )
            / "lib"
        )
        full_name = re.compile(rb"lib[\w-]+\.so\." + re.escape(version).encode())
        asked = {
            name.decode()
            for path in lib.glob(f"*.{version}")
            for name in full_name.findall(path.read_bytes())
        }
        on_host = output("/sbin/ldconfig", "-p")
        self.assertIn(f"libcuda.so.{version}", os.listdir(lib))
        self.assertEqual({name for name in asked if name in on_host} - {*os.listdir(lib)}, set())

    def test_nvidia_smi_runs_from_the_prepared_directory(self):
        view = self.prepared_directory()
        trace = self.scratch / "loader"
        env = {
            "LD_LIBRARY_PATH": str(view / "lib"),
            "LD_DEBUG": "libs",
            "LD_DEBUG_OUTPUT": str(trace),
        }
        self.assertEqual(output(view / "bin/nvidia-smi", "-L", **env), output("nvidia-smi", "-L"))
        traces = "".join(path.read_text() for path in self.scratch.glob("loader.*"))
        loaded = re.findall(r"calling init: (.*/lib(?:nvidia|cuda).*)", traces)
        self.assertEqual({Path(path).parent for path in loaded}, {view / "lib"})

    def test_cuda_works_through_the_prepared_directory(self):
        lib = self.prepared_directory() / "lib"
        result = json.loads(output(sys.executable, "-c", CUDA_PROGRAM, LD_LIBRARY_PATH=str(lib)))
        self.assertEqual(result["bytes"], [42] * 4)
        self.assertIn(result["uuid"], [gpu["uuid"] for gpu in self.info["gpus"]])
        self.assertEqual({Path(path).parent for path in result["libraries"]}, {lib})

    def test_a_container_gets_its_gpu(self):
        python = CHECKOUT / "build/venv/bin/python"
        probe = ("unshare", "--mount", "--pid", "--fork", "--mount-proc", "true")
        if subprocess.run(probe, capture_output=True, check=False).returncode:
            self.skipTest("no container can start here: it takes root, and namespaces")
        if not python.exists() or not os.access("/sys/fs/cgroup", os.W_OK):
            self.skipTest("it takes writable cgroups, and the tools that `make env` installs")
        self.assertIn("and no other", output(python, "-m", "tests.demo", PYTHONPATH=str(CHECKOUT)))

    @unittest.skipUnless(os.environ.get("GPUHOOK_FIXTURES"), "GPUHOOK_FIXTURES is not set")
    def test_the_drivers_reports_are_kept(self):
        kept = Path(os.environ["GPUHOOK_FIXTURES"])
        kept.mkdir(parents=True, exist_ok=True)
        reports = [Path("/proc/devices"), PROC / "version", PROC / "params"]
        for path in (*reports, *PROC.glob("gpus/*/information")):
            name = "-".join(path.parts[-2:]).replace(":", "_")
            (kept / name).write_text(path.read_text())
        (kept / "nvidia-smi-q").write_text(output("nvidia-smi", "-q"))
        (kept / "gpuhook.json").write_text(json.dumps([self.info, self.gpuhook("list")], indent=1))
        self.assertIn(self.info["driver"]["version"], (kept / "nvidia-version").read_text())


if __name__ == "__main__":
    unittest.main(verbosity=2)
