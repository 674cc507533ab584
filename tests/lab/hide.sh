# Sourced by confine.sh and vm.sh, which hide once / is an overlay and before systemd starts.

# hide_container_software KEPT
#
# Takes the machine's engines, runtimes, NVIDIA files and gpuhook out of the lab, with their units,
# configuration and state. KEPT lists, with colons, directories that stay whatever they lie in.
hide_container_software() {
  local kept=$1 dir found IFS=$'\n'
  local places=(
    {,/usr,/usr/local}/{bin,sbin,lib,lib32,lib64,libexec} /opt/bin /snap/bin
    /usr/lib{,64,/*-linux-gnu}{,/gbm,/tls,/vdpau,/xorg/modules/{drivers,extensions}}
    {/etc,/usr/share,/usr/local/share}{,/OpenCL/vendors,/{vulkan,glvnd,egl,X11}/*.d}
    {/etc,/lib,/usr/local/lib}/{systemd/{system,user}{,/*.wants,-generators},udev/rules.d}
    {/etc,/lib}/{tmpfiles,modprobe}.d /etc/{alternatives,default,init.d} ~root/.config
    /lib/firmware{,/updates}
    # The loader's cache leads to a driver wherever it is.
    $(/sbin/ldconfig -p | sed -nE '/lib(cuda\.|nvidia)/ s,.* => (.*)/.*,\1,p' | uniq)
  )
  found=($(container_software_in "$kept" "${places[@]}"))
  rm -rf "${found[@]}"

  # An image store can hold millions of files. With redirect_dir, an overlay moves them in one step.
  for dir in /var/lib /opt ~root/.local/share; do
    found=($(container_software_in "$kept" "$dir"))
    [[ ! ${found[*]} ]] || mv -t "$(mktemp -d "$dir/.hidden-XXXXXX")" "${found[@]}"
  done

  # dpkg would hold these against the packages that tests install.
  local packages='^Package: (gpuhook|(lib)?nvidia-(container|docker))' status=/var/lib/dpkg/status
  if grep -qsE "$packages" $status; then
    awk -v RS= -v ORS='\n\n' "!/$packages/" $status >$status.lab
    mv $status.lab $status
  fi
}

# container_software_in KEPT DIRECTORY...
container_software_in() {
  local kept=":${1//://:}/" path IFS='|'
  local names=(
    '([0-9]+-)?(docker|dockerd|containerd|crio|podman|conmon|conmonrs|k3s|rke2|k0s|microk8s|gpuhook)([-.@][^/]*)?'
    ctr crictl runc crun containers oci cdi cni rancher kubernetes 'kubelet(\.[^/]*)?'
    '[^/]*nvidia[^/]*' 'lib(cuda|cudadebugger|nvcuvid|nvoptix)\.so[^/]*' nv-fabricmanager cufile.json
  )
  find -H "${@:2}" -mindepth 1 -maxdepth 1 -regextype egrep -regex ".*/(${names[*]})" 2>/dev/null |
    while read -r path; do [[ $kept == *":$path/"* ]] || echo "$path"; done || true
}
