#!/bin/busybox sh
# The arm64 guest's first process: lays an overlay on Debian's files, and runs the shared job.
set -e
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done
share() { mkdir -p "$2" && mount -t 9p -o "msize=512000,$3" "$1" "$2"; }

share root /lower ro,cache=loose
mkdir /rw /new
mount -t tmpfs -o size=75% rw /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work,redirect_dir=on root /new
for name in checkout packages parts python; do share $name /new/$name ro,cache=loose; done
share job /new/job rw

mount -t devtmpfs dev /new/dev
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t bpf bpf /new/sys/fs/bpf
mount -t tmpfs -o mode=755 run /new/run
chroot /new /usr/bin/busybox --install -s /usr/bin
exec switch_root /new /bin/sh -c 'mount --make-rshared /; sh /job/run; poweroff -f'
