# Each target sets up what it needs, in .venv and a cache folder. None needs root.
SLURM = 26.05
# The cluster tests that depend most on Slurm's release. Those of mixed nodes always use 24.11.
TESTED_TWICE = accounting endings large_training multi_gpu promise restore sharing site_rules \
	slurm_contract submit topology twins twins_of_two_nodes workflows
QUICK = admin/setup cli client guard history placement scheduler serve slo slurm

demo: .venv/installed
	@.venv/bin/colo demo

test: lint gpu-bundle
	scripts/pytest
	COLO_TEST_SLURM=24.11 scripts/pytest $(TESTED_TWICE:%=tests/cluster/test_%.py)

test-quick: .venv/installed-dev
	.venv/bin/pytest -q --numprocesses auto $(QUICK:%=tests/%)

test-slurm: .venv/installed-dev
	COLO_TEST_SLURM=$(SLURM) scripts/pytest tests/cluster

test-swap: .venv/installed-dev
	COLO_SWAPS=10000 .venv/bin/pytest -q tests/preload/test_swap.py -k interleave

test-site: .venv/installed-dev
	scripts/test-site

test-real: .venv/installed-dev
	scripts/test-real

gpu-bundle: .venv/installed
	scripts/gpu-bundle

deb rpm: .venv/installed
	scripts/package $@

bench: .venv/installed-dev
	@.venv/bin/colo bench --help

lint: .venv/installed-dev
	scripts/lint

.venv/installed: pyproject.toml
	@scripts/venv .
	@touch $@

.venv/installed-dev: pyproject.toml bench/pyproject.toml
	@scripts/venv '.[dev]' ./bench
	@touch .venv/installed $@

.PHONY: demo test test-quick test-slurm test-swap test-site test-real gpu-bundle deb rpm bench lint
