# No engine is touched here, so an upgrade disturbs no container.
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  systemctl --no-block start gpuhook-refresh.path gpuhook-refresh.service || true
  systemctl --no-block try-restart gpuhook-watch.service || true
fi
if [ -S /run/udev/control ]; then
  udevadm control --reload-rules || true
fi
