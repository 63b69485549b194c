#!/bin/sh
# Creates .venv with the Python in .python-version, whichever Python this machine has, and installs duelcap into it.
# Usage: ./install.sh [EXTRAS], such as dev or dev,aws
set -eu
root=$(cd "$(dirname "$0")" && pwd)
PATH=$PATH:$root/.uv/bin
if ! command -v uv >/dev/null; then
    # From another directory, because pyenv's python3 fails here if it lacks the version in .python-version.
    (cd / && python3 -m venv "$root/.uv" && "$root/.uv/bin/pip" install --quiet uv)
fi
cd "$root"
version=$(cat .python-version)
if ! .venv/bin/python --version 2>/dev/null | grep -q "^Python $version\."; then
    if [ -e .venv/bin/python ]; then
        echo "$root/.venv does not have Python $version. Move or delete it, then run this again." >&2
        exit 1
    fi
    uv venv --allow-existing --python "$version" .venv
fi
# Every Ray worker imports torch, which takes several times as long without bytecode.
UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1} uv pip install --python .venv --editable ".${1:+[$1]}"
