#!/usr/bin/env bash
# The GPU checks and then the benchmarks. Needs the development extras, and no network.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'error: torch sees no GPU')"
ELECTRA_TEST_GPU=1 python -m pytest -q -n 4 -m gpu tests/test_{triton,devices,fused_step}.py
python bench/kernel_times.py
python bench/speed.py --turns 3
