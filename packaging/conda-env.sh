#!/bin/bash
# conda-env.sh [--platform PLATFORM] PREFIX SPEC...
#
# Makes a conda-forge environment at PREFIX, unless it is there with the same SPECs.
# PLATFORM is conda's name for a processor, by default this one.
# Writes only to PREFIX and to gpuhook's cache.
set -euo pipefail
platform=
if [[ $1 == --platform ]]; then
  platform=$2
  shift 2
fi
prefix=$(realpath -m "$1")
shift
cache=${GPUHOOK_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuhook}
mkdir -p "$cache/conda" "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9
[[ ! -e $prefix/.specs || $(<"$prefix/.specs") != "$*" ]] || exit 0
rm -rf "$prefix"
echo "Installing $*${platform:+ for $platform} from conda-forge" >&2

if command -v micromamba >/dev/null; then
  # micromamba lists every environment in $HOME.
  HOME=$cache/conda micromamba create --quiet --yes --root-prefix "$cache/conda" \
    --override-channels --channel conda-forge ${platform:+--platform "$platform"} \
    --prefix "$prefix" "$@" >&2
else
  # conda's own installer library is on PyPI, and needs no more than Python with pip.
  if [[ ! -d $cache/conda/installer/rattler ]]; then
    python3 -m pip install --quiet --no-cache-dir --target "$cache/conda/installer" 'py-rattler>=0.15' >&2 || {
      echo "conda-env.sh: install micromamba, or python3 with pip, and run this again" >&2
      exit 1
    }
  fi
  PYTHONPATH=$cache/conda/installer RATTLER_CACHE_DIR=$cache/conda/rattler \
    python3 - "$prefix" "$platform" "$@" <<'END'
import asyncio, os, sys
import rattler

async def create(prefix, platform, *specs):
    host = rattler.VirtualPackage.detect()
    platforms = [platform, "noarch"] if platform else None
    packages = await rattler.solve(["conda-forge"], specs, platforms=platforms, virtual_packages=host)
    await rattler.install(packages, prefix, show_progress=False)

asyncio.run(create(*sys.argv[1:]))
os._exit(0)  # Its worker threads can crash an orderly shutdown.
END
fi
echo "$*" >"$prefix/.specs"
