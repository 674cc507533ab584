#!/bin/bash
# shell.sh PREFIX CONDA_PLATFORM DEBIAN_ARCH
#
# Puts the image's bash, cat and sleep in PREFIX/bin. They are conda-forge's. A mirror of it may
# carry little for other processors than x86-64, and then they are Debian's static ones.
set -euo pipefail
prefix=$1 platform=$2 arch=$3
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

"$(dirname "$0")/../conda-env.sh" --platform "$platform" "$prefix" bash coreutils && exit
command -v apt-get >/dev/null && [[ -e $keyring ]] || {
  echo "shell.sh: conda-forge gave no shell for $arch; Debian's needs apt-get and debian-archive-keyring" >&2
  exit 1
}
echo "conda-forge gave no shell for $arch, so installing Debian's bash-static and busybox-static" >&2

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state"/{lists/partial,empty} "$prefix/bin"
mirror=${GPUHOOK_DEBIAN_MIRROR:-$(apt-get indextargets --format '$(ORIGIN) $(LABEL) $(REPO_URI)' |
  awk '$1 == "Debian" && $2 == "Debian" && !seen++ { print $3 }')}
echo "deb [arch=$arch signed-by=$keyring] ${mirror:-http://deb.debian.org/debian} bookworm main" >"$state/sources"
# The host's settings stay, for its proxies; its hooks go, since they change the host.
cat >"$state/apt.conf" <<END
#clear APT::Update;
#clear APT::Architectures;
#clear APT::Default-Release;
APT { Architecture "$arch"; Sandbox::User "$(id -un)"; };
Acquire { Languages "none"; Retries "3"; };
Dir { State "$state"; State::status "/dev/null"; Cache "$state"; };
Dir::Etc { sourcelist "$state/sources"; sourceparts "$state/empty"; };
END
(
  cd "$state"
  apt-get -c apt.conf -qq --error-on=any update
  apt-get -c apt.conf -qq download bash-static busybox-static
  for package in *.deb; do dpkg-deb --extract "$package" files; done
)
cp "$state/files/bin/bash-static" "$prefix/bin/bash"
for name in cat sleep; do cp "$state/files/bin/busybox" "$prefix/bin/$name"; done
