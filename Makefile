# demo, wheel, test, lint, bench and docs set up .venv by themselves. The other tests use $(PYTHON).
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
IN_VENV := PATH="$(BIN):$$PATH"
# Most of torch's and transformers' modules are never imported.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
C_SOURCES = $(shell find benchmarks csrc examples kernels tests -regextype egrep -regex '.*\.(c|h|cpp|cu|cuh)')

.PHONY: core core-tests build build-oldest wheel install demo bench format docs clean
.PHONY: test test-core test-gpu test-vllm test-installs test-sanitizer test-oldest test-stacks
.PHONY: lint lint-python lint-core lint-shim

$(VENV)/has-torch: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) "setuptools>=70.1" ninja numpy "torch>=2.11,<2.15"
	$(BIN)/python csrc/toolkit.py
	touch $@

# Both pip and the core's tests would build it, and under `make -j` they would do so at once.
core:
	$(MAKE) --silent -C csrc -j$(shell nproc)

$(VENV)/installed: $(VENV)/has-torch | core
	$(IN_VENV) $(PIP_INSTALL) --no-build-isolation --editable ".[dev]"
	touch $@

build: $(VENV)/installed
	$(IN_VENV) python setup.py --quiet build_ext --inplace

# For the Python and the torch in .venv. It has the CUDA engine, also if it is built without a GPU.
wheel: $(VENV)/has-torch
	$(BIN)/python csrc/toolkit.py --always
	$(IN_VENV) pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist .

# The C library alone. A relative PREFIX is from this folder.
install:
	$(MAKE) -C csrc install $(if $(PREFIX),PREFIX="$$(realpath -ms "$(PREFIX)")")

demo: build
	$(IN_VENV) torchrun --standalone --nproc-per-node 2 examples/demo.py

# Ranks have deadlines, so the tests wait for the compilers, also under `make -j lint test`.
# A file stays with one worker, whose rank processes it reuses.
test: build test-core
	$(IN_VENV) pytest tests --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Under `make -j`, this uses the processors that are idle while pip compiles the shim.
core-tests: core
	$(MAKE) --silent -C csrc test-programs

test-core: core-tests | $(filter lint,$(MAKECMDGOALS))
	$(MAKE) -C csrc test

# PART=name runs tests/name alone. The metadata in build/site shows torch the entry point.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'test-gpu needs a GPU'"
	mkdir -p build/site
	$(PYTHON) setup.py --quiet egg_info --egg-base build/site build_ext --inplace
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m pytest -m cuda tests/$(PART)

test-sanitizer:
	SANITIZER_TOOLS="memcheck racecheck synccheck" $(MAKE) test-gpu PART=collectives/test_sanitizer.py

# vLLM and tccl must both be installed for $(PYTHON). The build in this folder is not used.
test-vllm:
	cd tests/with_vllm && $(PYTHON) -m pytest -o pythonpath=tests .

# The oldest torch alone, in front of .venv, whose CUDA libraries it uses.
OLDEST := $(CURDIR)/build/oldest
$(OLDEST)/torch: | $(VENV)/has-torch
	$(PIP_INSTALL) --no-deps --target $(OLDEST) "torch==2.11.*"

# Under `make -j`, it takes the time that the other builds leave idle.
build-oldest: $(OLDEST)/torch | core
	PYTHONPATH=$(OLDEST) $(IN_VENV) nice -n 19 python setup.py --quiet build --build-lib $(OLDEST)

# The tests of what leans on torch's insides. From tests/, Python does not find this folder's build.
test-oldest: build-oldest
	cd tests && PYTHONPATH=$(OLDEST) $(IN_VENV) pytest -o pythonpath=tests -n 2 --dist loadfile \
		switch $(addprefix process_group/test_,calls.py groups.py torch_features.py) \
		$(addprefix observing/test_,flight_recorder.py work.py) training/test_fsdp.py

STACKS := $(CURDIR)/build/stacks
IN_STACKS := PATH="$(STACKS)/bin:$$PATH"
$(STACKS)/installed: tests/stacks/requirements.txt
	$(PYTHON) -m venv $(STACKS)
	$(STACKS)/bin/pip install --quiet "setuptools>=70.1" ninja --requirement $<
	touch $@

test-stacks: $(STACKS)/installed
	$(IN_STACKS) pip install --quiet --no-build-isolation .
	cd tests && $(IN_STACKS) pytest -o pythonpath=tests -rP stacks/test_stacks.py

test-installs: build
	$(IN_VENV) pytest tests/installation/test_new_environments.py

bench: build
	$(IN_VENV) pytest benchmarks

lint: lint-python lint-core lint-shim
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

lint-python: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m tccl.tools.options_page | diff docs/options.md -

lint-core: $(VENV)/installed
	$(MAKE) -C csrc tidy CLANG_TIDY=$(BIN)/clang-tidy

# The analyzer does not follow calls into templates: torch's would more than double its time.
lint-shim: build
	$(BIN)/clang-tidy --quiet -p build csrc/torch/UnifiedSource.cpp \
		$(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang c++-template-inlining=false)

format: $(VENV)/installed
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_SOURCES)

docs: build
	$(BIN)/python -m tccl.tools.options_page > docs/options.md

clean:
	rm -rf build tccl/*.so* tccl/torch_version.txt
