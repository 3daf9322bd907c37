#!/usr/bin/env bash
# Builds a venv, in the folder given, with the lowest version of each dependency that pyproject.toml allows.
# On Linux, UV_TORCH_BACKEND=cpu spares the download of CUDA's libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=$1
uv=("$venv/bin/uv" pip)
into=(--quiet --python "$venv/bin/python")

test -x "$venv/bin/python" || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check uv

# The package imports ipywidgets only through anywidget. This is the version in Google Colab.
echo 'ipywidgets==7.7.1' | "${uv[@]}" compile "${into[@]}" --resolution lowest-direct pyproject.toml - >"$venv/lowest.txt"

# Whatever only the tests need may be recent, but must not raise the versions above.
tools=(bitsandbytes comet_ml hypothesis kaleido nbclient nbdev openai playwright pytest tensorboard trl wandb)
"${uv[@]}" install "${into[@]}" --compile-bytecode -r "$venv/lowest.txt" -e . "${tools[@]}"
touch "$venv/ready"
