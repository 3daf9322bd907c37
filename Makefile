PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/quarto-bin:$(PATH)
export PLOTLY_RENDERER := plotly_mimetype
BIN := .venv/bin
LOWEST ?= .venv-lowest
TINY := not slow and not browser and not gpu and not vllm

.PHONY: setup demo lab test check test-notebooks test-tiny test-slow test-site test-gpu test-lowest test-vllm test-vllm-short sync outputs docs results bench

setup: .venv/ready

# pip installs torch first, so that a machine's own pip settings choose the CPU or CUDA build.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt torch uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@

demo: setup
	$(BIN)/odpo-kit demo

# Opens copies: JupyterLab saves into what it opens, and does not render the manual's sources.
lab: setup
	$(BIN)/odpo-kit tutorials runs/tutorials
	$(BIN)/jupyter lab runs/tutorials/01_one_step.ipynb

# The long ones run two at a time, on one thread each. CI adds the vLLM tests through ALSO.
test: check test-tiny
	$(MAKE) --no-print-directory -j2 test-slow test-notebooks test-site $(ALSO)

check: setup
	$(BIN)/python tests/tools/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-tiny: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q -ra -m '$(TINY)'

test-notebooks: setup
	OMP_NUM_THREADS=1 ODPO_KIT_QUICK=1 $(BIN)/python tests/tools/run_notebooks.py

test-slow: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -ra --durations 10 -m '(slow or browser) and not gpu' --ignore tests/docs/test_site.py

test-site: setup
	$(BIN)/pytest -ra tests/docs/test_site.py

# The tiny tests with the lowest versions that pyproject.toml allows. Run it after a change to those.
test-lowest: $(LOWEST)/ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR) $(LOWEST)/bin/pytest -q -ra -m '$(TINY)'

$(LOWEST)/ready: pyproject.toml constraints.txt tests/tools/install_lowest.sh
	PYTHON=$(PYTHON) tests/tools/install_lowest.sh $(LOWEST)

test-vllm:
	tests/tools/test_vllm.sh -m vllm

test-vllm-short:
	tests/tools/test_vllm.sh -m 'vllm and not vllm_long'

.venv-vllm/ready: pyproject.toml constraints.txt tests/tools/install_vllm.sh
	PYTHON=$(PYTHON) tests/tools/install_vllm.sh

test-gpu: setup
	$(BIN)/pytest -ra -m gpu tests/gpu
	$(BIN)/python -m tests.benchmarks.gpu

sync: setup
	$(BIN)/ruff format --quiet .
	$(BIN)/python tests/tools/export.py

# Runs the notebooks in NBS, or all of them, at full length, and stores what they show.
outputs: setup
	$(BIN)/python tests/tools/run_notebooks.py --save $(NBS)
	$(MAKE) --no-print-directory sync

docs: setup
	@command -v quarto >/dev/null || { echo 'The site needs Quarto on PATH: https://quarto.org'; exit 1; }
	$(BIN)/python tests/tools/build_site.py

# Makes the runs that nbs/results_runs lacks, then draws the page again.
results: setup
	$(BIN)/python -m tests.benchmarks.results
	$(MAKE) --no-print-directory outputs NBS=nbs/results.ipynb

bench: setup
	$(BIN)/python -m tests.benchmarks
