"""The units that keep the store and the CDI spec fresh. The packages ship these same texts."""

SERVICE = "gpuhook-refresh.service"
PATH = "gpuhook-refresh.path"
TIMER = "gpuhook-refresh.timer"
RETRY_SECONDS = 15
WANTED_BY = "multi-user.target"


def texts(program: str) -> dict[str, str]:
    """By path, below /usr/lib for a package and below /etc otherwise."""
    command = program.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return {
        f"systemd/system/{SERVICE}": f"""\
[Unit]
Description=Refresh gpuhook's driver store and CDI spec
After=local-fs.target systemd-modules-load.service nvidia-persistenced.service
# Engines restart their containers at boot, and those may name CDI devices.
Before=docker.service containerd.service crio.service podman-restart.service k3s.service
# A driver upgrade triggers this many times in a row.
StartLimitIntervalSec=0
# Before systemd 244 a oneshot cannot have Restart=, and from 254 that would hold the engines back.
OnFailure={TIMER}

[Service]
Type=oneshot
ExecStart="{command}" refresh
TimeoutStartSec=300
# A slow NVML is left to answer.
KillMode=process

[Install]
WantedBy={WANTED_BY}
""",
        f"systemd/system/{TIMER}": f"""\
[Unit]
Description=Try again to refresh gpuhook's driver store and CDI spec

[Timer]
OnActiveSec={RETRY_SECONDS}
AccuracySec=100ms
RemainAfterElapse=no
""",
        f"systemd/system/{PATH}": f"""\
[Unit]
Description=Watch for a change of the NVIDIA driver's files

[Path]
Unit={SERVICE}
# Add no path under /etc that may be missing: systemd then drops the events for this one.
PathChanged=/etc/ld.so.cache
PathChanged=/lib/modules/%v/modules.dep
PathChanged=/lib/firmware/nvidia
PathChanged=/run/nvidia/validations/driver-ready

[Install]
WantedBy={WANTED_BY}
""",
        "udev/rules.d/99-gpuhook.rules": f"""\
# Refresh gpuhook's driver store and CDI spec when NVIDIA's module is loaded.
ACTION=="add", SUBSYSTEM=="module", KERNEL=="nvidia|nvidia_current", \\
  RUN+="/bin/systemctl --no-block restart {SERVICE}"
""",
    }
