#!/usr/bin/env bash
# Runs the kernel tests in an Arm Python under qemu-user. $1 is this machine's venv.
set -euo pipefail
work=$PWD/build/neon
root=$work/root

if [ ! -e "$work/ready" ]; then
  mkdir -p "$work"/{lists/partial,debs/archives/partial} "$root"
  apt=(apt-get -qq -y -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State::lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work/debs")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
  for deb in "$work"/debs/archives/*.deb; do dpkg-deb -x "$deb" "$root"; done
  # The last torch whose Arm wheel is for the CPU alone.
  "$1/bin/pip" install -q --target "$work/site" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --no-deps torch==2.9.1 typing_extensions sympy mpmath numpy msgspec pytest pluggy iniconfig packaging pygments
  touch "$work/ready"
fi

# Python 3.11's headers are the same on both processors.
"$1/bin/cmake" -S . -B "$work/build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DPython_EXECUTABLE="$1/bin/python" \
  -DPython_INCLUDE_DIR="$("$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('include'))")" \
  -Dnanobind_DIR="$("$1/bin/python" -m nanobind --cmake_dir)"
"$1/bin/cmake" --build "$work/build"

rm -rf "$work/site/rbln_cli"
cp -r rbln_cli "$work/site"
cp "$work"/build/_native*.so "$work/site/rbln_cli/targets/cpu/_native.so"
cd "$work/site"
PYTHONPATH=$work/../.. OMP_NUM_THREADS=1 qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -c "
import sys, pytest
from rbln_cli.targets.cpu import _native
assert _native.supported_isas() == ['neon', 'plain']
tests = '$work/../../tests/targets/cpu'
sys.exit(pytest.main(['-q', '-k', 'neon', '--confcutdir', tests, '--ignore', tests + '/test_lifetime.py', tests]))"
