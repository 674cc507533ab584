#!/bin/bash
# enroot.sh ROOT FLAG...
#
# In a new user and mount namespace, sets ROOT up as enroot does, calls nvidia-container-cli as its
# hook does, and runs $COMMAND inside. OWN_DEV stands for ENROOT_RESTRICT_DEV.
set -eu
root=$1
shift

mount --bind -o nosuid,nodev "$root" "$root"
mount --rbind /proc "$root/proc"
mount -t tmpfs -o nosuid,nodev,mode=755 tmpfs "$root/tmp"
mount -t tmpfs -o nosuid,nodev,mode=755 tmpfs "$root/run"
if [[ $OWN_DEV ]]; then
  mount -t tmpfs -o nosuid,noexec,mode=755 tmpfs "$root/dev"
  touch "$root/dev/null"
  mount --bind /dev/null "$root/dev/null"
else
  mount --rbind /dev "$root/dev"
fi

# The hook is a child of a subshell, and gives no --pid.
(
  nvidia-container-cli --user configure --no-cgroups --ldconfig=@/sbin/ldconfig "$@" "$root"
  :
)

cd "$root"
pivot_root . .
exec /bin/sh -ec "umount -l /; $COMMAND"
