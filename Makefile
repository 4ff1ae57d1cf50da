PYTHON ?= python3
BIN := .venv/bin
ARM ?= build/arm
# Compiling every installed module doubles the install's time. Python compiles and keeps those that are used.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow lint extras trainers store arm

demo: .venv/.base
	$(BIN)/dsir select sample_data/pool --target sample_data/target/contracts.jsonl --fraction 0.05 --out demo_output --overwrite

# One thread each for BLAS and PyTorch: the test processes fill the cores, and idle threads spin.
# A test that hangs prints every thread's stack and fails.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true

slow: .venv/.extras
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every extra that pyproject.toml names, so that no test is skipped and the benchmarks run.
extras: .venv/.extras

# The exports and the token files, read by trainers that cannot be installed beside the extras. Takes about 11 GB.
trainers: .venv-tokens/.installed .venv-trainers/.installed .venv-levanter/.installed
	.venv-tokens/bin/python -m pytest tests/trainers_tokens.py
	.venv-trainers/bin/python -m pytest tests/trainers.py
	.venv-levanter/bin/python -m pytest tests/real_levanter.py

# Object stores and Ray against a real S3 server, which the tests start, kill and start again on loopback.
store: .venv/.extras .seaweedfs/bin/weed
	WEED=$(CURDIR)/.seaweedfs/bin/weed $(BIN)/python -m pytest tests/real_store.py

# The kernels' tests as 64-bit Arm code, under emulation. TESTS may give other arguments to pytest.
arm:
	scripts/arm_tests.sh $(ARM) $(TESTS)

.venv-trainers/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-trainers
	.venv-trainers/bin/python -m pip install --quiet --editable . hypothesis pytest megatron-core mosaicml-streaming
	touch $@

# datatrove needs a later huggingface-hub than Mosaic allows.
.venv-tokens/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-tokens
	.venv-tokens/bin/python -m pip install --quiet --editable '.[tokenizers]' hypothesis pytest \
		ai2-olmo-core datatrove megatron-core
	touch $@

# Levanter needs Python 3.12, and a later transformers than Mosaic allows. All its releases are pre-releases.
.venv-levanter/.installed: pyproject.toml | .venv-levanter/bin/uv
	.venv-levanter/bin/uv pip install --quiet --python .venv-levanter/bin/python --prerelease allow \
		--editable . hypothesis pytest 'marin-levanter>=0.2.227.dev0'
	touch $@

.venv-levanter/bin/uv:
	micromamba create --yes --quiet --prefix ./.venv-levanter --channel conda-forge python=3.12 pip
	.venv-levanter/bin/python -m pip install --quiet uv

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.base

# pip takes minutes to pair moto's boto3 with s3fs's botocore, and uv a second. PyTorch comes through pip,
# whose settings may name a CPU build.
.venv/.extras: pyproject.toml | $(BIN)/python
	$(INSTALL) --no-deps uv $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable . --requirements pyproject.toml --all-extras
	touch $@ .venv/.dev .venv/.base

.seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix ./.seaweedfs --channel conda-forge seaweedfs
