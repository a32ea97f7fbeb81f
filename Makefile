PYTHON ?= python3
INSTALLED := .venv/.installed
PYTEST := .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow lint install

demo: $(INSTALLED)
	.venv/bin/msdf tune
	@echo "To have the msdf command at hand: source .venv/bin/activate"

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

install: $(INSTALLED)

# The pip that comes with Python 3.11 takes twice as long.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv --upgrade-deps .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
