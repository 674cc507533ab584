if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
fi
# A container that is still running may yet load a library from the store.
if ! grep -qs 'gpuhook/store/' /proc/[0-9]*/mountinfo; then
  rm -rf /var/lib/gpuhook/store /var/lib/gpuhook/install.lock
  rmdir /var/lib/gpuhook 2>/dev/null || true
fi
