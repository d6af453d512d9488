#!/usr/bin/env bash
# Runs Python for aarch64 Linux under QEMU: `tools/on_aarch64.sh -m pytest tests/platforms`.
# It needs Debian 12 or later with `qemu-user-static`. The first run unpacks Debian's arm64 Python
# and our dependencies into build/aarch64, without root. QEMU_CPU chooses the processor.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
place=$PWD/build/aarch64

if ! command -v qemu-aarch64-static > /dev/null; then
    echo "qemu-aarch64-static is missing: install the package qemu-user-static" >&2
    exit 1
fi

if [ ! -e "$place/ready" ]; then
    rm -rf "$place"
    mkdir -p "$place"/{lists/partial,cache/archives/partial,root}
    touch "$place/status"
    apt=(
        apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1
        -oAPT::Sandbox::User="$(id -un)" -oDir::Cache="$place/cache"
        -oDir::State::Lists="$place/lists" -oDir::State::status="$place/status"
    )
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
    for package in "$place"/cache/archives/*.deb; do dpkg-deb -x "$package" "$place/root"; done
    [ -e "$place/root/lib" ] || ln -s usr/lib "$place/root/lib"
    version=$(readlink "$place/root/usr/bin/python3")
    "$python" - > "$place/requirements.txt" <<'END'
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], "pytest", sep="\n")
END
    "$python" -m pip install -q --only-binary=:all: --target "$place/site" \
        --python-version "${version#python}" -r "$place/requirements.txt" \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64
    touch "$place/ready"
fi

export PYTHONPATH=$PWD:$place/site QEMU_CPU=${QEMU_CPU:-neoverse-n1}
exec qemu-aarch64-static -L "$place/root" "$place/root/usr/bin/python3" "$@"
