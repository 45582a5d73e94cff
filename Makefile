# Each target uses the active virtual environment, else .venv, which it makes if need be.
VENV ?= $(or $(VIRTUAL_ENV),.venv)
PYTHON ?= python3
BIN := $(abspath $(VENV))/bin
# Whatever may start Ray runs under this, which cuts it off from the network.
WRAP ?= $(abspath lab/seal)
RUN := PATH="$(BIN):$$PATH" $(WRAP)
HOROVOD := .venv-horovod
ZOO := .venv-zoo
BENCHMARKS := halves epochs one_device coordinator softmax footprint startup faults runs replicas tables resumable sync_batch_norm checkpoints sparse data recordio

.PHONY: demo test test-slow test-cluster test-zoo test-horovod lint reference bench bench-quick bench-steps horovod soak env-%

demo: env-examples
	PATH="$(BIN):$$PATH" python examples/digits.py

test: env-test
	$(RUN) pytest -n 2 --dist loadscope -m 'not slow' tests/unit tests/simulated tests/compatibility

test-slow: env-test
	$(RUN) pytest -n 2 --dist loadscope -m slow tests/unit tests/simulated tests/compatibility
	$(RUN) pytest -n 2 --dist loadscope tests/processes

# GluonTS needs an older NumPy than users are likely to have, so it gets an environment of its own.
env-zoo:
	@$(PYTHON) .ci/environment.py $(ZOO) zoo

test-zoo: env-zoo
	PATH="$(abspath $(ZOO))/bin:$$PATH" $(WRAP) pytest -m zoo

test-horovod: env-test horovod
	$(RUN) pytest -m horovod

test-cluster: env-test
	@echo "This needs root, sshd, rsync, iproute2, nftables and procps."
	PATH="$(BIN):$$PATH" pytest -m hosts

lint: env-lint
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports

reference: env-test
	$(BIN)/python docs/make_reference.py

# Every figure of docs/performance.md, in under three hours. The test hosts need what test-cluster does.
bench: bench-steps
	OMP_NUM_THREADS=1 $(RUN) python -m benchmarks.passes
	for each in $(BENCHMARKS); do $(RUN) python -m benchmarks.$$each || exit; done
	PATH="$(BIN):$$PATH" python -m benchmarks.hosts --horovod $(HOROVOD)/bin/python
	$(RUN) python -m benchmarks.versus_horovod $(HOROVOD)/bin/python
	PATH="$(BIN):$$PATH" python -m benchmarks.versus_horovod $(HOROVOD)/bin/python --hosts 2
	PATH="$(BIN):$$PATH" python -m benchmarks.sync_batch_norm --hosts
	PATH="$(BIN):$$PATH" python -m benchmarks.scale
	PATH="$(BIN):$$PATH" python -m benchmarks.one_device --hosts
	PATH="$(BIN):$$PATH" python -m benchmarks.tables --hosts
	PATH="$(BIN):$$PATH" python -m benchmarks.runs --hosts
	PATH="$(BIN):$$PATH" python -m benchmarks.ray_data
	$(RUN) python -m benchmarks.projection

bench-steps: env-bench horovod
	$(RUN) python -m benchmarks.steps --horovod $(HOROVOD)/bin/python

bench-quick: env-bench
	$(RUN) python -m benchmarks.steps --minutes 9.5 --only Floor dist_sync process

soak: env-examples
	$(RUN) python -m benchmarks.soak

# Horovod needs an older NumPy, a C++ compiler, CMake and Debian's libopenmpi-dev and openmpi-bin.
# It builds in about four minutes.
horovod: $(HOROVOD)/built
$(HOROVOD)/built:
	$(PYTHON) -m venv $(HOROVOD)
	$(HOROVOD)/bin/pip install -q numpy==1.23.5 'setuptools<70' wheel mxnet==1.9.1
	HOROVOD_WITH_MXNET=1 HOROVOD_WITHOUT_GLOO=1 $(HOROVOD)/bin/pip install -q --no-build-isolation horovod==0.28.1
	touch $@

env-%:
	@$(PYTHON) .ci/environment.py $(VENV) $*
