#!/usr/bin/env bash
# Runs the tests that need a vLLM engine, or says why this machine cannot. The arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

not_here() {
  echo "SKIPPED: the vLLM engine tests, because $1."
  exit 0
}

[[ "$(uname -sm)" == "Linux x86_64" ]] || not_here "the CPU build that they use is for Linux on x86-64"
grep -qw avx2 /proc/cpuinfo || not_here "this CPU has no AVX2"
make --no-print-directory .venv-vllm/ready

echo "vLLM engine tests on$(grep -m1 'model name' /proc/cpuinfo | cut -d: -f2)"
export OMP_NUM_THREADS=1
status=0
.venv-vllm/bin/python -m tests.vllm_engine.probe || status=$?
((status != 132)) || not_here "the engine's kernels use an instruction that this CPU lacks"
((status == 0)) || exit $status
exec .venv-vllm/bin/python -m pytest -ra --durations 5 tests/vllm_engine "$@"
