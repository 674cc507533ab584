#!/bin/bash
# vm.sh GUEST v1|v2 COMMAND...
#
# Runs COMMAND as root in a throwaway virtual machine: Debian's kernel, an overlay of this machine's
# /, systemd as PID 1 with dbus, every cgroup controller, no network. It keeps the caller's
# directory, HOME and PATH and has no stdin. Exits as COMMAND does, or with 125 if the guest fails.
#
# GUEST is the directory of the part "guest". LAB_PATHS is as for confine.sh.
set -euo pipefail
source "$(dirname "$0")/hide.sh"
die() { echo "vm.sh: $*" >&2; exit 125; }

outside() {
  [[ $# -ge 3 && $2 == v[12] ]] || die "usage: vm.sh GUEST v1|v2 COMMAND..."
  guest=$1 version=$2 paths=${LAB_PATHS:-}
  command=(env -i -C "$PWD" HOME="$HOME" PATH="$PATH" LAB_PATHS="$paths" "${@:3}")
  scratch=$(mktemp -d)
  trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
  trap 'exit 143' TERM INT HUP
  touch "$scratch"/{1,2,console}
  [[ /dev/fd/1 -ef /dev/fd/2 ]] && stderr=3 || stderr=4 # Sharing one pipe keeps the two in order.
  {
    declare -p guest version paths command stderr
    declare -f boot_systemd carry_paths run_command hide_container_software container_software_in
  } >"$scratch/job"
  local accel=tcg options='console=ttyS0 quiet panic=-1 mitigations=off'
  # Without VMX or SVM, /dev/kvm may well open and then hang on an ordinary kernel.
  if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then accel=kvm:tcg; fi
  [[ $version == v2 ]] || options+=' systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1'
  # QEMU 7.2 can crash during a boot. COMMAND itself never runs twice.
  for _ in 1 2 3; do
    run_guest && break
    (($? > 128)) && [[ ! -e $scratch/begun ]] || break
    echo "vm.sh: QEMU crashed before the command began" >&2
  done
  [[ -s $scratch/status ]] || die "the guest stopped early:"$'\n'"$(tail -n 40 "$scratch/console")"
  exit "$(<"$scratch/status")"
}

run_guest() {
  setpriv --pdeathsig KILL qemu-system-x86_64 -machine accel=$accel -cpu max -smp 2 -m 3G \
    -nodefaults -display none -no-reboot -serial stdio \
    -kernel "$guest"/kernel/boot/vmlinuz-* -initrd "$guest/initramfs" -append "$options" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$scratch,mount_tag=job,security_model=none" &>"$scratch/console" &
  local qemu=$! status=0
  for fd in 1 2; do tail -c +1 -f -s 0.1 --pid $qemu "$scratch/$fd" >&$fd || kill $$ & done
  wait $qemu || status=$?
  wait
  return $status
}

boot_systemd() {
  hide_container_software "$paths"
  # Start nothing that the host has enabled. With /.dockerenv, systemd ignores the kernel's options.
  rm -rf /.dockerenv /{etc,lib}/systemd/system/*.target.wants /lib/systemd/system-generators /lib/modules
  ln -s "$guest/kernel/lib/modules" /lib/modules
  # Only busybox's modprobe reads the index that busybox's depmod wrote.
  for applet in modprobe insmod rmmod lsmod; do ln -sf "$guest/busybox" "/sbin/$applet"; done
  printf '%s\n' '[Unit]' {Wants,After}=dbus.service {Success,Failure}Action=poweroff-immediate '[Service]' \
    "ExecStart=/bin/bash -c '. /run/vm/job; run_command'" StandardOutput=tty TasksMax=infinity \
    OOMPolicy=continue IgnoreSIGPIPE=no >/etc/systemd/system/vm.service
  exec /lib/systemd/systemd --unit=vm.service
}

# The share crosses the host's mounts, so only what lies under the guest's /run or /dev is hidden.
carry_paths() {
  local path
  while read -r path; do
    [[ -d $path ]] || { mkdir -p "$path" && mount --bind "/run/vm-root$path" "$path"; }
  done < <(tr : '\n' <<<"$paths" | LC_ALL=C sort -u | grep .)
  umount /run/vm-root
}

run_command() {
  systemctl is-active --quiet dbus.service || exit
  carry_paths
  # Each open of a node that no driver serves would run modprobe twice.
  echo >/proc/sys/kernel/modprobe
  mkdir /run/lab
  echo "vm-$version" >/run/lab/name
  exec 3> >(cat >/run/vm/1) 4> >(cat >/run/vm/2)
  touch /run/vm/begun
  setsid "${command[@]}" >&3 2>&"$stderr" 3>&- 4>&-
  echo $? >/run/vm/status
  # What COMMAND left behind, frozen or not, would hold the pipes open.
  killall5 -9
  find /sys/fs/cgroup -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \;
  exec 3>&- 4>&-; wait
}

outside "$@"
