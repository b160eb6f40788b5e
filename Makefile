PYTHON ?= python3
# Tests mostly wait, so two at a time suit even two cores.
WORKERS ?= 2
VENV := .venv
SUITES := build/django-suites
export PATH := $(CURDIR)/$(VENV)/bin:$(CURDIR)/node_modules/.bin:$(CURDIR)/build/tools/bin:$(PATH)
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint generate bench chaos matrix django-suites test-versions image-test clean

demo: $(VENV)/.run
	$(VENV)/bin/pannier demo

test: lint
	scripts/install_programs.sh test
	$(VENV)/bin/pytest --numprocesses $(WORKERS) --dist loadgroup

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
	scripts/install_programs.sh java
	mvn --batch-mode --no-transfer-progress --file client/java -Plint spotless:check test-compile

generate: $(VENV)/.dev
	for script in scripts/generate_*.py; do $(VENV)/bin/python $$script || exit; done

# Takes options, as in: make bench ARGS="--only zipf l2 --baseline HEAD~1"
bench: $(VENV)/.bench
	scripts/install_programs.sh bench
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)

chaos: $(VENV)/.dev
	scripts/install_programs.sh test
	$(VENV)/bin/python -m tests.chaos

# Takes options, as in: make matrix ARGS="--sites sentinel --faults deliver_late --verbose"
matrix: $(VENV)/.dev
	scripts/install_programs.sh test
	$(VENV)/bin/python -m tests.chaos.matrix $(ARGS)

# Takes options, as in: make django-suites ARGS="--only cachalot waffle"
django-suites: $(SUITES)/.installed
	scripts/install_programs.sh test
	$(SUITES)/venv/bin/python -m tests.long.django_suites $(SUITES) $(ARGS)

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

node_modules/.installed: package.json
	scripts/install_programs.sh node
	npm install --no-audit --no-fund
	touch $@
