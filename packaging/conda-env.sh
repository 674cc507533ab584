#!/bin/bash
# conda-env.sh PREFIX SPEC...
#
# Makes a conda-forge environment at PREFIX, unless it is there with the same SPECs.
# Writes only to PREFIX and to gpuhook's cache.
set -euo pipefail
prefix=$(realpath -m "$1")
shift
cache=${GPUHOOK_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuhook}
mkdir -p "$cache/conda" "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9
[[ ! -e $prefix/.specs || $(<"$prefix/.specs") != "$*" ]] || exit 0
rm -rf "$prefix"
echo "Installing $* from conda-forge" >&2

if command -v micromamba >/dev/null; then
  # micromamba lists every environment in $HOME.
  HOME=$cache/conda micromamba create --quiet --yes --root-prefix "$cache/conda" \
    --override-channels --channel conda-forge --prefix "$prefix" "$@" >&2
else
  # conda's own installer library is on PyPI, and needs no more than Python with pip.
  if [[ ! -d $cache/conda/installer/rattler ]]; then
    python3 -m pip install --quiet --no-cache-dir --target "$cache/conda/installer" 'py-rattler>=0.15' >&2 || {
      echo "conda-env.sh: install micromamba, or python3 with pip, and run this again" >&2
      exit 1
    }
  fi
  PYTHONPATH=$cache/conda/installer RATTLER_CACHE_DIR=$cache/conda/rattler python3 - "$prefix" "$@" <<'END'
import asyncio, os, sys
import rattler

async def create(prefix, *specs):
    host = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], specs, virtual_packages=host)
    await rattler.install(packages, prefix, show_progress=False)

asyncio.run(create(*sys.argv[1:]))
os._exit(0)  # Its worker threads can crash an orderly shutdown.
END
fi
echo "$*" >"$prefix/.specs"
