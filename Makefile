# Each target sets up what it needs, in .venv and a cache folder. None needs root.
SLURM = 26.05
TESTED_ONCE = fuzz history mixed node_faults preload sandbox services slo status trust

demo: .venv/installed
	@.venv/bin/colo demo

test: lint
	scripts/pytest
	@# The tests of mixed nodes have run on 24.11 already. The others left out hardly depend on
	@# Slurm's release; `make test-slurm SLURM=24.11` runs them all.
	COLO_TEST_SLURM=24.11 scripts/pytest tests/cluster \
		$(foreach name,$(TESTED_ONCE),--ignore-glob='*/test_$(name)*')

test-slurm: .venv/installed-dev
	COLO_TEST_SLURM=$(SLURM) scripts/pytest tests/cluster

test-site: .venv/installed-dev
	scripts/test-site

test-real: .venv/installed-dev
	scripts/test-real

gpu-bundle: .venv/installed
	scripts/gpu-bundle

deb rpm: .venv/installed
	scripts/package $@

lint: .venv/installed-dev
	scripts/lint

.venv/installed: pyproject.toml
	@scripts/venv .
	@touch $@

.venv/installed-dev: pyproject.toml
	@scripts/venv '.[dev]'
	@touch .venv/installed $@

.PHONY: demo test test-slurm test-site test-real gpu-bundle deb rpm lint
