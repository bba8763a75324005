#!/usr/bin/env bash
# Usage: tests/install.sh PYTHON...
# With each Python, installs the last commit as a wheel and from git, and uses it from another folder.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
git clone --quiet "$repository" "$work/clone"

try_out() {
  local python=$1 requirement=$2 folder
  folder=$(mktemp -d "$work/a user's folder.XXXX")
  "$python" -m venv "$folder.venv"
  (
    cd "$folder"
    export PATH="$folder.venv/bin:$PATH" PUMICE_CACHE_DIR="$folder/cache"
    pip install "$requirement"
    python - <<'END'
from importlib.metadata import files

installed = {path.parts[0] for path in files("pumice") if not path.parts[0].endswith(("..", ".dist-info"))}
assert installed == {"pumice"}, installed
END
    pumice driver install
    pumice demo
    cp -r "$work/clone/examples/c" example
    pumice explain example/blur.pum H=64 W=64 gain=1 -o blur.html > /dev/null
    cmake -S example -B build > /dev/null
    cmake --build build > /dev/null
    build/blur_example | grep "0.0 0.0 2.0 2.0 2.0 0.0 0.0"
    echo "OK: $(python --version), $requirement"
  )
  rm -rf "$folder.venv"
}

for python in "$@"; do
  "$python" -m pip wheel --no-deps --wheel-dir "$work/wheel" "$work/clone"
  try_out "$python" "$(echo "$work"/wheel/pumice-*.whl)[demo]"
  try_out "$python" "git+file://$work/clone"
done
