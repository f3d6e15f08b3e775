# Each target sets up what it needs, in .venv and a cache folder. None needs root.
BIN = .venv/bin

demo: .venv/installed
	@$(BIN)/colo demo

# The tests mostly wait for Slurm, so two at a time fit on any machine.
test: lint
	$(BIN)/pytest -q -rs --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	scripts/lint

.venv/installed: pyproject.toml
	@scripts/venv .
	@touch $@

.venv/installed-dev: pyproject.toml
	@scripts/venv '.[dev]'
	@touch .venv/installed $@

.PHONY: demo test lint
