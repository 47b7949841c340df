BIN := .venv/bin
UV := scripts/uv
# A folder with Alibaba's trace, which is not in the repository.
TRACES ?= ../shared/openb

.PHONY: demo test check bench pin generate

demo: .venv/installed
	$(BIN)/gpuallot demo

# Everything that CI runs. Without root, the tests that need a cluster skip. Those mostly wait, so
# the unit tests run beside them, and report last.
test: check
ifdef TESTS
	$(BIN)/pytest $(TESTS)
else
	@mkdir -p build
	$(BIN)/pytest tests/unit >build/unit.log 2>&1 & unit=$$!; trap 'kill $$unit' INT TERM; \
	$(BIN)/pytest --ignore tests/unit; others=$$?; \
	wait $$unit; unit=$$?; cat build/unit.log; exit $$((unit ? unit : others))
endif

check: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed
	$(BIN)/python bench/links.py
	$(BIN)/gpuallot demo --node bench/node.yaml -- $(BIN)/python bench/node.py
	$(BIN)/gpuallot demo --node bench/node.yaml -- $(BIN)/python bench/metrics.py
	$(BIN)/gpuallot demo -- $(BIN)/python bench/commands.py
	$(BIN)/python bench/limiter.py
	$(BIN)/python bench/packing.py $(TRACES)
	$(BIN)/gpuallot demo -- $(BIN)/python bench/scale.py
	$(BIN)/gpuallot demo -- $(BIN)/python bench/binding.py

pin:
	$(UV) pip compile --quiet --universal --generate-hashes --no-header --no-annotate \
		--python-version 3.11 --group dev pyproject.toml -o requirements.txt

generate: .venv/installed
	PATH=$(BIN):$$PATH $(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src \
		--mypy_out=quiet:src $(wildcard src/gpuallot/*/wire.proto)
	$(BIN)/python scripts/reference.py > docs/configuration.md
	$(BIN)/python scripts/compatibility.py > docs/compatibility.md
	$(BIN)/python scripts/dashboard.py > src/gpuallot/install/monitoring/dashboard.json

.venv/installed: pyproject.toml requirements.txt hatch_build.py \
		$(wildcard native/limiter/* native/simulated/*)
	@python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpuallot needs Python 3.11+")'
	$(UV) venv --quiet --allow-existing --python python3 .venv
	$(UV) pip install --python .venv --compile-bytecode --require-hashes -r requirements.txt --quiet
	$(UV) pip install --python .venv --no-deps --reinstall --editable .
	touch $@
