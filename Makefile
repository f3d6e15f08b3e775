# Each target sets up what it needs, in .venv and a cache folder. None needs root.
SLURM = 26.05
# What Slurm's releases could change. The other cluster tests choose their own release, or are
# about the node.
PER_RELEASE = sharing submit workflows multi_gpu restore

demo: .venv/installed
	@.venv/bin/colo demo

test: lint
	scripts/pytest
	COLO_TEST_SLURM=24.11 scripts/pytest $(PER_RELEASE:%=tests/cluster/test_%.py)

test-slurm: .venv/installed-dev
	COLO_TEST_SLURM=$(SLURM) scripts/pytest tests/cluster

lint: .venv/installed-dev
	scripts/lint

.venv/installed: pyproject.toml
	@scripts/venv .
	@touch $@

.venv/installed-dev: pyproject.toml
	@scripts/venv '.[dev]'
	@touch .venv/installed $@

.PHONY: demo test test-slurm lint
