# The bundle is finished: nothing in it is to be stripped, compiled or split off.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global nvidia_config /etc/nvidia-container-runtime/config.toml

Name: gpuhook
Version: @@version
Release: @@release
Summary: NVIDIA GPUs for Linux containers
License: NOASSERTION
AutoReqProv: no
Requires: glibc >= 2.28
@@relations

%description
An OCI hook, a runtime shim and a CDI generator that take the place of the
NVIDIA Container Toolkit under Docker, containerd, CRI-O and Podman.

Run "gpuhook install" to set the engines up.

%install
mkdir -p '%{buildroot}'
cp -a '@@staged/.' '%{buildroot}'

%files
%defattr(-,root,root,-)
@@files

%pre
# NVIDIA's older packages own this file, and take it with them.
if [ "$1" = 1 ] && { [ -e %{nvidia_config} ] || [ -L %{nvidia_config} ]; }; then
  cp -a %{nvidia_config} %{nvidia_config}.gpuhook-kept
fi

%post
[ "$1" != 1 ] || echo "gpuhook: run 'gpuhook install' to set your engines up"

%posttrans
if [ -e %{nvidia_config}.gpuhook-kept ] || [ -L %{nvidia_config}.gpuhook-kept ]; then
  mv -f %{nvidia_config}.gpuhook-kept %{nvidia_config}
fi
# NVIDIA's package deletes this link as it goes.
ln -sfn ../lib/gpuhook/compat/nvidia-container-toolkit /usr/bin/nvidia-container-toolkit
@@after_install

%preun
[ "$1" = 0 ] || exit 0
@@before_removal

%postun
[ "$1" = 0 ] || exit 0
@@after_removal
