if [ -d /run/systemd/system ]; then
  systemctl stop gpuhook-refresh.path gpuhook-refresh.service || true
fi
# If this fails the package stays, since an engine may still depend on its shim.
/usr/lib/gpuhook/bin/gpuhook uninstall || exit 1
if [ -e /var/lib/gpuhook/install.json ]; then
  echo "gpuhook: an engine may still call the shim; restart it, and remove the package again" >&2
  exit 1
fi
if [ -d /run/systemd/system ]; then
  systemctl disable --now --quiet gpuhook-watch.service || true
fi
