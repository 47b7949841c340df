BIN := .venv/bin
UV := scripts/uv
# A folder with Alibaba's trace, which is not in the repository.
TRACES ?= ../shared/openb
# And one with Microsoft's.
JOBS ?= ../shared/philly
# The commit of the last release, which `make upgrade` starts from.
FROM ?= dec2184
# The tests that start no cluster.
BESIDE := tests/limiter tests/unit
# What `make core-1.32` and the like run: admission, placing, waking, the kubelet and restarts.
CORE := $(patsubst %,tests/cluster/test_%.py,admission dialects placement preemption scheduler restarts)
# By its own name, `make --dry-run` would run the whole line that calls it, tests and all.
AGAIN := $(MAKE)

.PHONY: demo test beside $(BESIDE) artifacts bytecode long tensorflow faults upgrade check bench pin generate

demo: .venv/installed
	$(BIN)/gpuallot demo

# Everything that CI runs. Without root, the tests that need a cluster skip. Those mostly wait, so
# the rest runs beside them, and reports last. The limiter's go first, during the first downloads.
test: bytecode
ifdef TESTS
	$(AGAIN) check
	$(BIN)/pytest $(TESTS)
else
	@mkdir -p build
	$(AGAIN) --keep-going --jobs=1 beside >build/beside.log 2>&1 & rest=$$!; trap 'kill $$rest' INT TERM; \
	$(BIN)/pytest -m 'not long' $(BESIDE:%=--ignore %); clusters=$$?; \
	wait $$rest; rest=$$?; cat build/beside.log; exit $$((rest ? rest : clusters))
endif

beside: tests/limiter check $(BESIDE) artifacts

# For the chart's test, which reports a failure itself, or skips without root.
artifacts: .venv/installed
	-nice -n 19 $(BIN)/python scripts/artifacts.py

$(BESIDE):
	$(BIN)/pytest $@

# Tests start our programs hundreds of times, where Python may be told to keep no bytecode itself.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q src

# Cluster tests that wait out real timeouts, or repeat a case in another setting. They would take
# CI past half an hour.
long: bytecode
	$(BIN)/pytest -m long $(BESIDE:%=--ignore %)

# On another Kubernetes, as in `make cluster-1.31`. conda-forge has 1.31 to 1.34.
cluster-%: bytecode
	programs=$$($(BIN)/python scripts/kubernetes.py $*) && \
	PATH=$$programs:$$PATH $(BIN)/pytest $(or $(TESTS),tests/cluster tests/sandbox tests/faults)

core-%:
	$(AGAIN) cluster-$* TESTS="$(CORE)"

# Real TensorFlow in a share. It is a download of 600 MB, so CI leaves it out.
tensorflow: bytecode
	$(UV) pip install --quiet --python .venv --target build/tensorflow tensorflow==2.22.1
	$(BIN)/pytest tests/frameworks/tensorflow_in_a_pod.py

# The long fault test.
faults: bytecode
	PYTHONPATH=tests $(BIN)/python -m faults $(FAULTS)

# With jobs running. It builds a second image, so CI leaves it out.
upgrade: bytecode
	FROM=$(FROM) $(BIN)/pytest tests/upgrade/from_release.py

check: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed
	$(BIN)/python bench/links.py
	$(BIN)/gpuallot demo --node bench/node.yaml -- $(BIN)/python bench/node.py
	$(BIN)/gpuallot demo --node bench/node.yaml -- $(BIN)/python bench/metrics.py
	$(BIN)/gpuallot demo -- $(BIN)/python bench/claims.py
	$(BIN)/gpuallot demo -- $(BIN)/python bench/commands.py
	$(BIN)/gpuallot demo -- $(BIN)/python bench/usage.py
	PYTHONPATH=tests $(BIN)/gpuallot demo -- $(BIN)/python bench/ui.py
	$(BIN)/gpuallot demo --node bench/node.yaml -- $(BIN)/python bench/replacement.py
	$(BIN)/python bench/limiter.py
	$(BIN)/python bench/background.py
	$(BIN)/python bench/consolidation.py $(TRACES)
	$(BIN)/python bench/packing.py $(TRACES)
	$(BIN)/gpuallot demo -- $(BIN)/python bench/scale.py
	$(BIN)/gpuallot demo --tickets plugin -- $(BIN)/python bench/binding.py
	$(BIN)/gpuallot demo --tickets plugin -- $(BIN)/python bench/gangs.py
	$(BIN)/gpuallot demo --tickets plugin -- $(BIN)/python bench/queues.py
	$(BIN)/python bench/jobs.py $(JOBS) --holds 7200 28800

pin:
	$(UV) pip compile --quiet --universal --generate-hashes --no-header --no-annotate \
		--python-version 3.11 --group dev pyproject.toml -o requirements.txt

generate: .venv/installed
	PATH=$(BIN):$$PATH $(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src \
		--mypy_out=quiet:src $(wildcard src/gpuallot/*/wire.proto)
	$(BIN)/python scripts/reference.py > docs/reference/configuration.md
	$(BIN)/python scripts/flags.py > docs/reference/flags.md
	$(BIN)/python scripts/compatibility.py > docs/reference/compatibility.md
	$(BIN)/python scripts/dashboard.py > src/gpuallot/install/monitoring/dashboard.json
	$(BIN)/python scripts/chart.py

.venv/installed: pyproject.toml requirements.txt hatch_build.py \
		$(filter-out native/tests/%,$(wildcard native/*/*))
	@python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpuallot needs Python 3.11+")'
	$(UV) venv --quiet --allow-existing --python python3 .venv
	$(UV) pip install --python .venv --compile-bytecode --require-hashes -r requirements.txt --quiet
	$(UV) pip install --python .venv --no-deps --reinstall --editable .
	touch $@
