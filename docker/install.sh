#!/usr/bin/env bash
# install.sh FOLDER [EXTRAS [REQUIREMENT ...]]: every install step of the images.
# Puts this checkout and its comma-separated extras into a virtual environment at FOLDER.
set -euo pipefail

folder=${1:?usage: install.sh FOLDER [EXTRAS [REQUIREMENT ...]]}
extras=${2:-}
requirements=("${@:3}")
checkout=$(cd "$(dirname "$0")/.." && pwd)

if [[ ,$extras, == *,mpi,* ]]; then
    requirements+=(mpich)
    if [[ $extras =~ cuda([0-9]+) ]]; then requirements+=("nvidia-nccl-cu${BASH_REMATCH[1]}"); fi
fi

# setuptools writes beside the source, which a build mounts read-only.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$checkout"/{pyproject.toml,README.md,gputensor} "$scratch"

python3 -m venv "$folder"
"$folder/bin/pip" wheel --quiet --no-deps --wheel-dir "$scratch/dist" "$scratch"
wheel=$(echo "$scratch"/dist/*.whl)
# pip only warns of an unknown extra, so CUDA=12.4 would give a GPU image with no CuPy.
"$folder/bin/python" - "$wheel" "$extras" <<'PYTHON'
import sys
from importlib.metadata import distributions

(package,) = distributions(path=[sys.argv[1]])
known = package.metadata.get_all("Provides-Extra")
if unknown := [extra for extra in sys.argv[2].split(",") if extra and extra not in known]:
    sys.exit(f"install.sh: there is no extra {unknown[0]!r}, only {', '.join(known)}")
PYTHON
# The images have no compiler, so every dependency must come as a wheel.
"$folder/bin/pip" install --quiet --only-binary :all: "$wheel${extras:+[$extras]}" "${requirements[@]}"
