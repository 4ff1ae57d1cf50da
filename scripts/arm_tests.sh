#!/bin/sh
# Runs the kernels' tests as 64-bit Arm code, under QEMU. Needs x86-64 Linux and micromamba, but not root.
#
#     scripts/arm_tests.sh FOLDER [PYTEST ARGUMENTS]
#
# FOLDER keeps the emulator, an Arm Python and the compiled kernels. QEMU_CPU chooses the processor:
# neoverse-n1 (Graviton 2; NEON alone, as on Apple's) by default, or neoverse-v1 (Graviton 3, with SVE).
set -eu

mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."
if [ $# -eq 0 ]; then
    set -- tests/test_features.py tests/test_scanner.py tests/test_words.py tests/test_stable_hashes.py \
        tests/test_converting.py
fi

create() {
    prefix=$folder/$1
    shift
    micromamba create --yes --quiet --no-pyc --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

if [ ! -e "$folder/created" ]; then
    create host qemu-execve-aarch64 uv python=3.11
    create guest --platform linux-aarch64 python=3.11
    touch "$folder/created"
fi

packages=$folder/guest/lib/python3.11/site-packages
if ! cmp -s pyproject.toml "$folder/pyproject.toml"; then
    "$folder/host/bin/uv" pip install --quiet --python "$folder/host/bin/python" --target "$packages" \
        --python-platform aarch64-manylinux_2_28 --only-binary :all: \
        --requirements pyproject.toml hypothesis psutil pytest
    cp pyproject.toml "$folder/pyproject.toml"
fi

# The checkout's own code is tested. Its folder cli/ is imported as dsir_cli.
ln -sfn "$PWD/cli" "$packages/dsir_cli"
export PYTHONPATH="$PWD"
export NUMBA_CACHE_DIR="$folder/kernels"
export OMP_NUM_THREADS=1
export QEMU_CPU="${QEMU_CPU:-neoverse-n1}"
export QEMU_LD_PREFIX="$folder/host/aarch64-conda-linux-gnu/sysroot"
export QEMU_EXECVE="$folder/host/bin/qemu-execve-aarch64"  # so that the tests' own processes are emulated too
unset PYTHONDONTWRITEBYTECODE
exec "$QEMU_EXECVE" "$folder/guest/bin/python" -m pytest "$@"
