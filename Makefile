# Each target sets up what it needs: a virtual environment here, and a server through tests/testbed/.
#
#   make quick [ARGS=...]    make test [ARGS=...]    make test-slow [ARGS=...]    make lint    make docs
#   make demo [URL=postgresql://...]    make bench [ARGS=...]    make drills [ARGS=...]    make soak [ARGS=...]
#   make django-suite [ARGS=5.2]    make test-windows [ARGS=...]    make test-c [ARGS=...]    make evidence
#   make sqlalchemy-suite [ARGS=2.1]
#
#   PYTHON    the interpreter that a new virtual environment is made from
#   VENV      where that environment goes
#   PSYCOPG   an exact psycopg version, such as 3.2.4; by default the newest that setup.cfg allows
#   ARGS      more arguments for the target's program
#   JOBS      how many tests run side by side; 0 runs them one by one, in pytest's own process
#   URL       a server of your own for the demo, which then only reads

PYTHON ?= python3
VENV ?= .venv

# The URL travels unexpanded, in the demo's environment alone, so no shell parses it and make never shows it.
ifeq ($(origin URL),command line)
demo: export SYNCPOOL_DEMO_URL := $(value URL)
endif
unexport URL ARGS
MAKEOVERRIDES =
# Hundreds of tests start a Python, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

python := $(VENV)/bin/python
installed := $(VENV)/installed-$(or $(PSYCOPG),newest)
stamps := $(addprefix $(installed).,demo docs quick c-build dev stacks)
# psycopg has no binary wheel for free-threaded Python, and there uses the system's libpq.
binary = $(if $(findstring free-threading,$(shell $(python) -VV)),,[binary])
# Tests mostly wait, so more of them run at once than a small machine has cores.
pytest = $(python) -m pytest -n $(or $(JOBS),$(1)) --dist worksteal

.PHONY: demo quick test test-slow test-windows test-c bench drills soak evidence django-suite sqlalchemy-suite lint docs
.NOTPARALLEL:

demo: $(installed).demo
	@$(python) -m examples.demo

quick: $(installed).quick
	$(call pytest,4) --quick $(ARGS)

test: $(installed).dev
	$(call pytest,6) -m 'not (slow or long)' $(ARGS)

test-slow: $(installed).stacks
	$(call pytest,3) -m 'slow or long' $(ARGS)

test-windows: $(installed).quick
	$(python) -m tests.testbed.wine $(VENV)/windows -m pytest -n $(or $(JOBS),3) --dist worksteal --windows $(ARGS)

test-c: binary = [c]
test-c: $(installed).c-build
	PSYCOPG_IMPL=c $(call pytest,4) -m 'not slow' $(wildcard tests/*/test_*cancel*.py tests/*/test_statement_deadline.py)
	PSYCOPG_IMPL=c $(call pytest,4) --quick $(ARGS)

bench: $(installed).dev
	$(python) -m benchmarks $(ARGS)

drills: $(installed).dev
	$(python) -m benchmarks.drills $(ARGS)

soak: $(installed).dev
	$(python) -m benchmarks.soak $(ARGS)

evidence: $(installed).dev
	$(python) -m benchmarks.evidence

django-suite: $(installed).dev
	$(python) -m tests.testbed.django_suite $(ARGS)

sqlalchemy-suite: $(installed).dev
	$(python) -m tests.testbed.sqlalchemy_suite $(ARGS)

lint: $(installed).dev
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy --strict

# From nothing each time, since Sphinx doesn't repeat a warning about a page that it has read before.
docs: $(installed).docs
	@rm -rf build/docs
	$(python) -m sphinx --quiet --fail-on-warning docs build/docs $(ARGS)
	@echo "The manual is at build/docs/index.html"

# One stamp for each extra of setup.cfg. Those left by another choice of psycopg no longer hold.
$(stamps): $(installed).%: setup.cfg | $(VENV)/bin/pip
	@echo "Installing the $* dependencies in $(VENV)"
	@rm -f $(filter-out $(stamps),$(wildcard $(VENV)/installed-*))
	@$(python) -m pip install --quiet --disable-pip-version-check --use-pep517 --upgrade \
		--editable '.[$*]' 'psycopg$(binary)$(if $(PSYCOPG),==$(PSYCOPG))'
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || \
		{ echo "$(PYTHON) is not Python 3.10 or later: install one, and name it with PYTHON=..." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || \
		{ echo "$(PYTHON) can't make a virtual environment. On Debian or Ubuntu, run: sudo apt-get install python3-venv" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV)
