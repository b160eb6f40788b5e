PYTHON ?= python3
# Tests wait for much of their time, so three at a time suit even two cores.
WORKERS ?= 3
VENV := .venv
SUITES := build/django-suites
REDIS_SUITES := build/redis-suites
COMPILED := build/compiled
COMPILED_WHEEL := build/compiled-wheel
# Before a command, this has it run the compiled daemon in place of the source.
WITH_COMPILED := PYTHONPATH=$(CURDIR)/$(COMPILED)
PYTEST := $(VENV)/bin/pytest --numprocesses $(WORKERS) --dist loadgroup
export PATH := $(CURDIR)/$(VENV)/bin:$(CURDIR)/node_modules/.bin:$(CURDIR)/build/tools/bin:$(PATH)
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint generate compile dist bench chaos matrix stress django-suites redis-suites test-versions image-test clean

demo: $(VENV)/.run
	$(VENV)/bin/pannier demo

test: lint compile
	scripts/install_programs.sh test
	$(WITH_COMPILED) $(PYTEST) -m "not uncompiled"
	$(PYTEST) -m "uncompiled or both_builds"

lint: $(VENV)/.dev node_modules/.installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo
	node_modules/.bin/buf lint
	scripts/build_node_client.sh
	npm run --silent --prefix client/node/test lint
	scripts/install_programs.sh go
	scripts/lint_go.sh
	go tool -C scripts/go actionlint $(CURDIR)/.github/workflows/*.yml
	scripts/install_programs.sh java
	mvn --batch-mode --no-transfer-progress --file client/java -Plint spotless:check test-compile

generate: $(VENV)/.dev
	for script in scripts/generate_*.py; do $(VENV)/bin/python $$script || exit; done

compile: $(COMPILED)/.built

# Takes parts and settings, as in: make dist ARGS="go image" GO_MODULE=example.com/pannier BASE_IMAGE=python:3.13-slim
dist: | $(VENV)/bin/python
	$(VENV)/bin/python scripts/build_dist.py --go-module='$(GO_MODULE)' --base-image='$(BASE_IMAGE)' $(ARGS)

# Takes options, as in: make bench ARGS="--only zipf l2 --baseline HEAD~1"
bench: $(VENV)/.bench compile
	scripts/install_programs.sh bench
	$(WITH_COMPILED) $(VENV)/bin/python -m benchmarks.speed $(ARGS)

chaos: compile
	scripts/install_programs.sh test
	$(WITH_COMPILED) $(VENV)/bin/python -m tests.chaos

# Takes options, as in: make matrix ARGS="--sites sentinel --faults deliver_late --verbose"
matrix: compile
	scripts/install_programs.sh test
	$(WITH_COMPILED) $(VENV)/bin/python -m tests.chaos.matrix $(ARGS)

# Takes options, as in: make stress ARGS="--profile small large_sets"
stress: compile
	scripts/install_programs.sh test
	$(WITH_COMPILED) $(VENV)/bin/python -m tests.long.stress $(ARGS)

# Takes options, as in: make django-suites ARGS="--only cachalot waffle"
django-suites: $(SUITES)/.installed
	scripts/install_programs.sh test
	$(SUITES)/venv/bin/python -m tests.long.django_suites $(SUITES) $(ARGS)

# Takes options, as in: make redis-suites ARGS="--only unit/type redis-py/resp3"
redis-suites: $(REDIS_SUITES)/.downloaded
	scripts/install_programs.sh redis-suites
	unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' - \
		$(VENV)/bin/python -m tests.long.redis_suites $(REDIS_SUITES) $(ARGS)

# Takes one part, as in: make test-versions ARGS=valkey
test-versions: $(VENV)/.dev node_modules/.installed
	scripts/install_programs.sh test
	scripts/test_versions.sh $(ARGS)

image-test: $(VENV)/.dev
	scripts/install_programs.sh image
	scripts/image_test.sh

clean:
	rm -rf $(VENV) build dist node_modules client/node/dist client/node/node_modules client/node/test/node_modules
	rm -rf client/node/test/keyv6/node_modules client/java/target

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Pannier needs Python 3.11 or later: try make PYTHON=python3.12")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install_programs.sh venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(PIP_INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/python
	scripts/install_programs.sh dev $(VENV)/bin/python
	$(PIP_INSTALL) '.[dev]'
	touch $@

# It is a release's wheel, which tests/packaging installs too. The client is left out, so that edits to it need no build.
$(COMPILED)/.built: $(VENV)/.dev scripts/compile_daemon.py $(shell find sidecar -name '*.py' -o -name '*.lua')
	$(VENV)/bin/python scripts/build_dist.py --uncommitted --out $(COMPILED_WHEEL) compiled-wheel
	rm -rf $(COMPILED)
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $(COMPILED) $(COMPILED_WHEEL)/*.whl
	rm -r $(COMPILED)/pannier
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(PIP_INSTALL) '.[bench]'
	touch $@

# The pins of OpenTelemetry are left out, since its instrumentation brings its own.
$(SUITES)/.installed: pyproject.toml constraints.txt $(wildcard tests/long/django_suites/*.txt) | $(VENV)/bin/python
	rm -rf $(SUITES)
	$(VENV)/bin/python -m venv $(SUITES)/venv
	grep -v ^opentelemetry constraints.txt > $(SUITES)/constraints.txt
	$(SUITES)/venv/bin/pip install --quiet --constraint $(SUITES)/constraints.txt --editable . \
		--requirement tests/long/django_suites/requirements.txt
	$(SUITES)/venv/bin/pip download --quiet --no-deps --dest $(SUITES)/sources \
		--requirement tests/long/django_suites/sources.txt
	touch $@

$(REDIS_SUITES)/.downloaded: $(VENV)/.dev tests/long/redis_suites/download.sh
	rm -rf $(REDIS_SUITES)
	tests/long/redis_suites/download.sh $(VENV)/bin/python $(REDIS_SUITES)/sources
	touch $@

node_modules/.installed: package.json
	scripts/install_programs.sh node
	npm install --no-audit --no-fund
	touch $@
