#!/usr/bin/env bash
# Runs Python 3.14 with our dependencies and pytest: `tools/on_python_3.14.sh -m pytest tests/ir`.
# The first run makes an environment in build/python3.14: from PYTHON_3_14, from a python3.14 on
# the PATH, or else from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."
place=$PWD/build/python3.14

make_environment() {
    local python=${PYTHON_3_14:-python3.14} tool
    if "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14))' 2> /dev/null; then
        "$python" -m venv "$place"
        return
    fi
    for tool in micromamba mamba conda; do
        if command -v "$tool" > /dev/null; then
            "$tool" create -q -y -p "$place" --override-channels -c conda-forge \
                "python=3.14.*=*cp314" pip
            return
        fi
    done
    return 1
}

if [ ! "$place/ready" -nt pyproject.toml ]; then
    rm -rf "$place"
    if ! make_environment; then
        echo "NOTHING WAS RUN ON PYTHON 3.14: it was not found, and could not be fetched." >&2
        echo "Put python3.14 or micromamba on the PATH, or name the former in PYTHON_3_14." >&2
        exit 1
    fi
    "$place/bin/python" -m pip install -q -e . pytest
    touch "$place/ready"
fi

exec "$place/bin/python" "$@"
