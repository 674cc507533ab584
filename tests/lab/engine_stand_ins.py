"""Programs that stand in for the engines that the lab cannot have: `python THIS NAME [FLAG...]`.

The distributions start a real containerd, and write its file anew each time, as they do.
"""

import glob
import http.server
import os
import re
import shutil
import signal
import socketserver
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import tomlkit
import yaml

CRI = {2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
RUNC_TYPE = "io.containerd.runc.v2"
K0S_HEADING = "# k0s_managed=true\n"


def config_version():
    return 2 if " 1." in subprocess.check_output(["containerd", "--version"], text=True) else 3


def start_containerd(config, run_directory, address):
    places = ["--state", run_directory, "--root", f"{os.environ['SCRATCH']}/root"]
    return subprocess.Popen(["containerd", "--config", config, "--address", address, *places])


def supervise(start, watched=lambda: None):
    """Start containerd, and again whenever what is watched has changed and come to rest."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    seen, child = watched(), start()
    try:
        while child.poll() is None:
            time.sleep(0.05)
            if watched() != seen:
                time.sleep(0.5)
                child.terminate()
                child.wait()
                seen, child = watched(), start()
    finally:
        child.terminate()
        child.wait()


def rancher(name):
    version, directory = config_version(), Path(f"/var/lib/rancher/{name}/agent/etc/containerd")
    settings = {}
    for path in sorted(glob.glob(f"/etc/rancher/{name}/config.yaml*/*.yaml")):
        settings |= yaml.safe_load(Path(path).read_text())
    if settings.get("docker"):
        signal.pause()
    runtimes = {"runc": {"runtime_type": RUNC_TYPE}}
    if shim := shutil.which("nvidia-container-runtime"):
        runtimes["nvidia"] = {"runtime_type": RUNC_TYPE, "options": {"BinaryName": shim}}
    default = settings.get("default-runtime", "runc")
    if default not in runtimes:
        sys.exit(f"default runtime {default} was not found")
    cri = {"containerd": {"default_runtime_name": default, "runtimes": runtimes}}
    text = tomlkit.dumps({"version": version, "plugins": {CRI[version]: cri}})
    for template in sorted(directory.glob("*.tmpl"))[:1]:
        text = template.read_text().replace('{{ template "base" . }}', text)
    directory.mkdir(parents=True, exist_ok=True)
    (config := directory / "config.toml").write_text(text)
    run = "/run/k3s/containerd"
    supervise(lambda: start_containerd(config, run, f"{run}/containerd.sock"))


def merged(base, over):
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


def k0s():
    version, config = config_version(), Path("/etc/k0s/containerd.toml")
    drop_ins = Path("/etc/k0s/containerd.d")

    def generate():
        drop_ins.mkdir(parents=True, exist_ok=True)
        imported = f"{drop_ins}/*.toml"
        if version == 2:
            # With containerd 1.x, k0s merges the drop-ins itself.
            cri = {"containerd": {"runtimes": {"runc": {"runtime_type": RUNC_TYPE}}}}
            table = {"version": 2, "plugins": {CRI[2]: cri}}
            for path in sorted(drop_ins.glob("*.toml")):
                table = merged(table, tomllib.loads(path.read_text()))
            os.makedirs("/run/k0s", exist_ok=True)
            Path(imported := "/run/k0s/containerd-cri.toml").write_text(tomlkit.dumps(table))
        config.write_text(K0S_HEADING + tomlkit.dumps({"version": version, "imports": [imported]}))

    def start():
        if is_managed:
            generate()
        return start_containerd(config, "/run/k0s/containerd", "/run/k0s/containerd.sock")

    is_managed = not config.exists() or config.read_text().startswith(K0S_HEADING)
    supervise(start, lambda: [(path, path.read_bytes()) for path in drop_ins.glob("*.toml")])


def microk8s():
    """Its service is containerd itself, with the file of the snap's present revision."""
    args = Path("/var/snap/microk8s/current/args").resolve()
    values = {"RUNTIME": "runc", "RUNTIME_TYPE": RUNC_TYPE, "SNAP_DATA": str(args.parent)}
    text = (args / "containerd-template.toml").read_text()
    (args / "containerd.toml").write_text(re.sub(r"\$\{(\w+)\}", lambda m: values[m[1]], text))
    run = "/var/snap/microk8s/common/run"
    flags = ["--config", f"{args}/containerd.toml", "--address", f"{run}/containerd.sock"]
    flags += ["--state", f"{run}/containerd", "--root", f"{os.environ['SCRATCH']}/root"]
    os.execvp("containerd", ["containerd", *flags])


def crio():
    """Only /config, with what it read as it started. Its environment overrides its files."""
    built_in = {"runtime_path": shutil.which("crun") or "", "runtime_root": "/run/crun"}
    runtime = {"default_runtime": "crun", "hooks_dir": ["/usr/share/containers/oci/hooks.d"]}
    handlers = {"crun": built_in}
    for path in sorted(Path("/etc/crio/crio.conf.d").glob("*")):
        table = tomllib.loads(path.read_text()).get("crio", {}).get("runtime", {})
        handlers |= table.pop("runtimes", {})
        runtime |= table
    if default := os.environ.get("CONTAINER_DEFAULT_RUNTIME"):
        runtime["default_runtime"] = default
    if hooks := os.environ.get("CONTAINER_HOOKS_DIR"):
        runtime["hooks_dir"] = [hooks]
    config = tomlkit.dumps({"crio": {"runtime": runtime | {"runtimes": handlers}}})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status = "200 OK" if self.path == "/config" else "404 Not Found"
            self.wfile.write(f"HTTP/1.0 {status}\r\n\r\n{config}".encode())

    socket = Path("/run/crio/crio.sock")
    socket.parent.mkdir(exist_ok=True)
    socket.unlink(missing_ok=True)
    socketserver.UnixStreamServer(str(socket), Handler).serve_forever()


if __name__ == "__main__":
    name = sys.argv[1]
    Path("/proc/self/comm").write_text({"k3s": "k3s-server"}.get(name, name))
    {"k0s": k0s, "microk8s": microk8s, "crio": crio}.get(name, lambda: rancher(name))()
