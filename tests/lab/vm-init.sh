#!/bin/busybox sh
# The guest's first process: lays an overlay on the host's files, and hands over to vm.sh's job.
set -e
/bin/busybox --install -s /bin
mkdir /host /rw /new
modprobe -a virtio_pci 9pnet_virtio 9p overlay veth
mount -t 9p -o ro,cache=loose,msize=512000 host /host
mount -t tmpfs -o size=75% rw /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work,redirect_dir=on root /new
mount -t devtmpfs dev /new/dev
mount -t tmpfs -o mode=755 run /new/run
mkdir /new/run/vm /new/run/vm-root
mount -o bind /new /new/run/vm-root
mount -t 9p -o msize=512000 job /new/run/vm
exec switch_root /new /bin/bash -ec '. /run/vm/job; boot_systemd'
