#!/bin/bash
# confine.sh v1|v2 plain|systemd COMMAND...
#
# Runs COMMAND as root on a throwaway copy of this machine: an overlay of /, empty /dev and /run,
# its own PID, mount, network and cgroup namespaces, and with "systemd" a real systemd as PID 1.
# The machine's own container software is hidden (hide.sh).
# Nothing that COMMAND writes or starts outlives it. The host must have that cgroup version mounted.
#
# LAB_PATHS lists, with colons, directories to carry in even if they lie on another filesystem.
# The v1 memory controller is left out, so the caller's memory limit keeps applying.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
source "$(dirname "$0")/hide.sh"

own_cgroups() {
  local controllers path dir
  while IFS=: read -r _ controllers path; do
    dir=/sys/fs/cgroup/${controllers#name=}
    [[ $controllers || -e $dir/cgroup.controllers ]] || dir+=unified
    [[ $controllers == memory || ! -d $dir ]] || echo "${dir%/}${path%/}/confine-$$"
  done </proc/$$/cgroup
}

# A frozen process ignores SIGKILL on v1, and would keep the PID namespace from ending.
thaw() {
  find "$@" -name freezer.state -exec sh -c 'for f; do echo THAWED >"$f"; done' - {} + 2>/dev/null || true
}

outside() {
  mapfile -t cgroups < <(own_cgroups)
  trap clean_up EXIT
  trap 'exit 143' TERM INT HUP
  for dir in "${cgroups[@]}"; do
    mkdir "$dir"
    if [[ -e $dir/cpuset.cpus && ! -e $dir/cgroup.controllers ]]; then
      for file in cpuset.cpus cpuset.mems; do cat "$dir/../$file" >"$dir/$file"; done
    fi
  done
  (
    for dir in "${cgroups[@]}"; do echo $BASHPID >"$dir/cgroup.procs"; done
    # The cgroup namespace also stops systemd from moving controllers between hierarchies.
    exec setpriv --pdeathsig KILL unshare -Cmpnuif --kill-child --propagation private "$0" --inside "$@"
  ) <&0 &
  child=$!
  status=0
  wait $child || status=$?
  child=
  exit $status
}

clean_up() {
  [[ -z ${child:-} ]] || kill -KILL "$child"
  thaw "${cgroups[@]}"
  for _ in {1..100}; do
    left=
    for dir in "${cgroups[@]}"; do
      [[ ! -d $dir ]] || find "$dir" -depth -type d -exec rmdir {} + 2>/dev/null || left=1
    done
    [[ $left ]] || break
    sleep 0.1
  done
}

inside() {
  local version=$1 init=$2 cwd=$PWD name=$1
  shift 2
  [[ $init == plain ]] || name+=-systemd
  # Any mount point would do; this one exists already, and nothing beneath it is wanted.
  scratch=/sys/fs/cgroup
  mount -t tmpfs -o mode=755 scratch $scratch
  root=$scratch/root
  overlay /
  cd $root
  mount -t proc proc proc
  mount --bind -o ro proc/sys proc/sys
  mount -t sysfs -o ro sys sys
  mount -t bpf bpf sys/fs/bpf
  mount -t tmpfs -o mode=755 run run
  mkdir run/lab
  echo "$name" >run/lab/name
  make_dev
  carry_paths "/usr:/var:${LAB_PATHS:-}:$cwd"
  mount_cgroups "$version"
  mkdir .old
  pivot_root . .old
  umount -l /.old
  rmdir /.old
  # As on a real host, so that a mount which leaks from a container shows.
  mount --make-rshared /
  hide_container_software "${LAB_PATHS:-}:$cwd"
  cd "$cwd"
  if type -P ip >/dev/null; then ip link set lo up; fi
  if [[ $init == plain ]]; then
    run_command "$@" <&0 &
    wait $!
  else
    boot_systemd "$@"
  fi
}

run_command() {
  local status=0
  env --default-signal=INT,QUIT "$@" || status=$?
  thaw /sys/fs/cgroup
  return $status
}

overlay() {
  local layer
  layer=$(mktemp -d -p $scratch)
  mkdir -p "$layer"/{upper,work} "$root$1"
  # Through a link, since the mount options cannot hold every path.
  ln -s "$1" "$layer/lower"
  mount -t overlay overlay -o "lowerdir=$layer/lower,upperdir=$layer/upper,workdir=$layer/work" \
    -o redirect_dir=on "$root$1"
}

carry_paths() {
  local path
  # Sorted, so that a parent is mounted before its children.
  while read -r path; do
    [[ ! -d $path || $(findmnt -fno TARGET -T "$path") == / ]] || overlay "$path"
  done < <(tr : '\n' <<<"$1" | LC_ALL=C sort -u)
}

make_dev() {
  mount -t tmpfs -o mode=755 dev dev
  for node in null:3 zero:5 full:7 random:8 urandom:9; do mknod -m 666 "dev/${node%:*}" c 1 "${node#*:}"; done
  mknod -m 666 dev/tty c 5 0
  mkdir dev/pts dev/shm
  chmod 1777 dev/shm
  mount -t devpts -o newinstance,ptmxmode=666 pts dev/pts
  ln -s pts/ptmx dev/ptmx
  ln -s /proc/self/fd dev/fd
  for stream in stdin:0 stdout:1 stderr:2; do ln -s "fd/${stream#*:}" "dev/${stream%:*}"; done
  touch dev/console
}

mount_cgroups() {
  if [[ $1 == v2 ]]; then
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    return
  fi
  mount -t tmpfs -o mode=755 cgroups sys/fs/cgroup
  local controllers controller dir
  while IFS=: read -r _ controllers _; do
    [[ $controllers && $controllers != memory ]] || continue
    dir=sys/fs/cgroup/${controllers#name=}
    mkdir "$dir"
    mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$dir"
    [[ $controllers == *,* ]] || continue
    for controller in ${controllers//,/ }; do ln -s "$controllers" "sys/fs/cgroup/$controller"; done
  done </proc/self/cgroup
  # systemd mounts every controller that this file lists.
  awk '$2 != 0 && $1 != "memory"' /proc/cgroups >run/lab/cgroups
  mount --bind run/lab/cgroups proc/cgroups
}

boot_systemd() {
  # Without libbpf, systemd cannot attach its kernel-wide BPF LSM program.
  rm -f /usr/lib/*/libbpf.so*
  # Under systemd, crun insists on a directory for each controller that the kernel has.
  [[ ! -d /sys/fs/cgroup/devices ]] || mount -t tmpfs -o X-mount.mkdir none /sys/fs/cgroup/memory
  local units=/etc/systemd/system
  printf '[Unit]\nDefaultDependencies=no\nWants=dbus.service dbus.socket\n' >$units/confined.target
  for unit in dbus.service dbus.socket; do
    mkdir -p $units/$unit.d
    printf '[Unit]\nDefaultDependencies=no\n' >$units/$unit.d/confined.conf
  done
  ln -sf /dev/null $units/sysinit.target
  (
    until systemctl is-active --quiet dbus.service 2>/dev/null; do sleep 0.05; done
    status=0
    run_command "$@" || status=$?
    systemctl --force exit $status
  ) <&0 &
  exec env container=confined setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-sys_rawio \
    /lib/systemd/systemd --unit=confined.target --log-target=null --show-status=no
}

if [[ ${1:-} == --inside ]]; then
  shift
  inside "$@"
elif [[ $# -ge 3 && $1 == v[12] && $2 =~ ^(plain|systemd)$ ]]; then
  outside "$@"
else
  echo "usage: confine.sh v1|v2 plain|systemd COMMAND..." >&2
  exit 125
fi
