PYTHON ?= python3
# Without a uv on PATH, the first target that needs it installs one under build/.
UV := $(or $(shell command -v uv),build/uv/bin/uv)
BIN := .venv/bin
STUBS := proto/earmark/v1
LOCK := requirements.lock

.PHONY: demo test test-install lint links types stubs check-stubs lock check-lock
.PHONY: corpus bench bench-gpu model

demo: .venv/.runtime
	$(BIN)/python -m examples.demo $(if $(AUDIO),"$$AUDIO")

test: .venv/.dev
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# Installs the engine and the client on Python 3.15, each from its wheel, and runs them.
test-install: .venv/.dev | $(UV)
	UV="$(UV)" $(BIN)/python -m pytest -q -m install tests/test_package.py

lint: .venv/.dev links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=build/links $(BIN)/lint-imports --cache-dir build/import-linter

# The packages under their installed names.
links:
	mkdir -p build/links/earmark
	for directory in api clients index server shards $(STUBS); do \
	  ln -sfn ../../../$$directory build/links/earmark/$$(basename $$directory); done

types: .venv/.dev links
	$(BIN)/mypy -p earmark -p training -p benchmarks -p examples

stubs: .venv/.dev
	$(call generate,proto)

check-stubs: .venv/.dev
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate,build/stubs)
	for file in build/stubs/earmark/v1/*; do diff -u $(STUBS)/$$(basename $$file) $$file || exit 1; done

# Keeps the locked versions that pyproject.toml still allows. `make lock UPGRADE=1` takes the latest.
lock: | $(UV)
	$(call compile_lock,$(LOCK)) $(if $(UPGRADE),--upgrade)

check-lock: | $(UV)
	mkdir -p build && cp $(LOCK) build/$(LOCK)
	$(call compile_lock,build/$(LOCK))
	diff -u $(LOCK) build/$(LOCK)

corpus: build/corpus/queries.jsonl

build/corpus/queries.jsonl: | .venv/.dev
	$(BIN)/python -m benchmarks.make_corpus build/corpus

bench: corpus
	$(BIN)/python -m benchmarks build/corpus --docs docs

# It installs nothing. `python -m benchmarks.gpu --help` lists the flags for a smaller run.
GPU_FLAGS ?= --docs docs
bench-gpu: links
	PYTHONPATH=build/links $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(GPU_FLAGS)

model: .venv/.dev
	$(BIN)/python -m training build/training

# It runs outside the checkout, where pyenv would require the version in .python-version.
build/uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/build/uv"
	build/uv/bin/pip install -q uv

.venv/.created: .python-version | $(UV)
	"$(UV)" venv -q --clear .venv
	touch $@

.venv/.runtime: .venv/.created pyproject.toml $(LOCK) | $(UV)
	$(install_locked) -e .
	touch $@

.venv/.dev: .venv/.created pyproject.toml $(LOCK) | $(UV)
	$(install_locked) --exact -e ".[plot,ray]" --group dev
	touch $@ .venv/.runtime

install_locked = "$(UV)" pip install -q --compile-bytecode --python .venv --constraints $(LOCK)

# The output has names, versions and markers but no URLs, so it works with any package index.
compile_lock = "$(UV)" pip compile -q pyproject.toml --all-extras --group dev --universal \
	--python-version $(file < .python-version) --no-annotate --custom-compile-command "make lock" \
	--output-file $(1)

generate = export PATH="$(CURDIR)/$(BIN):$$PATH"; \
	python -m grpc_tools.protoc -Iproto --python_out=$(1) --mypy_out=quiet:$(1) $(STUBS)/*.proto && \
	python -m grpc_tools.protoc -Iproto --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) \
	  $(STUBS)/earmark.proto
