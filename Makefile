PYTHON ?= python3
VENV ?= .venv
ARM_MARKER ?= simd
RUN := $(VENV)/bin/python

.PHONY: demo test test-sklearn test-libraries test-gpu test-bounds test-compile test-x86 test-arm lint bench docs figures clean

demo: $(VENV)/.has-nearkin
	@$(RUN) -m nearkin demo

test: $(VENV)/.has-test
	$(RUN) -m pytest -q -n auto --dist worksteal

# scikit-learn's own tests of its neighbours, run on our classes.
test-sklearn: $(VENV)/.has-test
	SKLEARN_RUN_FLOAT32_TESTS=1 $(RUN) -m pytest -q -n auto -o addopts= -p sklearn_plugin --pyargs \
		$(addprefix sklearn.neighbors.tests.test_,neighbors graph neighbors_pipeline lof) \
		$(addprefix sklearn.neighbors.tests.test_,neighbors_tree kd_tree ball_tree kde nca nearest_centroid) \
		$(addprefix sklearn.impute.tests.test_,knn common)

# The recipes for other libraries. These cap the versions of what they share with nearkin, so they
# get an environment of their own.
test-libraries:
	$(MAKE) VENV=$(VENV)/libraries $(VENV)/libraries/.has-test-libraries
	$(VENV)/libraries/bin/python -m pytest -q tests/system/other_library_tests.py

# On a GPU if there is one, and otherwise in Triton's interpreter.
test-gpu: $(VENV)/.has-test $(VENV)/.has-test-gpu
	$(RUN) -m pytest -q tests/algorithms/gpu_tests.py

# The kernels' tests, compiled with bounds checks.
test-bounds: $(VENV)/.has-test
	$(RUN) -m pytest -q tests/system/bounds_tests.py

# What `nearkin compile` promises, checked in new processes.
test-compile: $(VENV)/.has-test
	$(RUN) -m pytest -q tests/system/compile_tests.py

# The kernels' tests, compiled for each other x86 instruction set that this CPU runs.
test-x86: $(VENV)/.has-test
	$(RUN) -m pytest -q -n auto --dist load --maxschedchunk 1 tests/system/x86_tests.py

# On an Arm CPU if this is one, and otherwise under QEMU.
test-arm: $(VENV)/.has-test
	.ci/test-arm $(RUN) $(VENV)/arm $(ARM_MARKER)

lint: $(VENV)/.has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.has-bench
	$(RUN) -m benchmarks $(ONLY)

# From scratch, since Sphinx repeats no warning for a page that it has cached.
docs: $(VENV)/.has-docs
	rm -rf docs/_build docs/generated
	$(RUN) -m sphinx -q -W --conf-dir docs --doctree-dir docs/_build/doctrees . docs/_build/html
	@echo "Open docs/_build/html/index.html"

figures: $(VENV)/.has-test
	$(RUN) docs/draw.py

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache .hypothesis .import_linter_cache
	rm -rf docs/_build docs/generated
	find . -name __pycache__ -prune -exec rm -rf {} +

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-nearkin: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	@touch $@
