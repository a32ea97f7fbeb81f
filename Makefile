PYTHON ?= python3
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint install

demo: $(INSTALLED)
	.venv/bin/msdf tune
	@echo "To have the msdf command at hand: source .venv/bin/activate"

test: $(INSTALLED)
	.venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: $(INSTALLED)
	.venv/bin/pytest -m slow

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
