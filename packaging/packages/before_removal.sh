if [ -d /run/systemd/system ]; then
  systemctl stop gpuhook-refresh.path gpuhook-refresh.service || true
fi
# If this fails the package stays, since an engine may still depend on its shim.
/usr/lib/gpuhook/bin/gpuhook uninstall || exit 1
if [ -d /run/systemd/system ]; then
  systemctl disable --now --quiet gpuhook-watch.service || true
fi
