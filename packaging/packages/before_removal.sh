if [ -d /run/systemd/system ]; then
  systemctl stop gpuhook-refresh.path gpuhook-refresh.timer gpuhook-refresh.service || true
fi
# The package stays if an engine may still depend on its shim.
stay() {
  if [ -d /run/systemd/system ]; then
    systemctl --no-block start gpuhook-refresh.path || true
  fi
  exit 1
}
/usr/lib/gpuhook/bin/gpuhook uninstall || stay
if [ -e /var/lib/gpuhook/install.json ]; then
  echo "gpuhook: an engine may still call the shim; restart it, and remove the package again" >&2
  stay
fi
if [ -d /run/systemd/system ]; then
  systemctl disable --now --quiet gpuhook-watch.service || true
fi
