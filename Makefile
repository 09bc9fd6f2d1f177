# Each target installs what it needs first. ARGS goes to the program behind the target.

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# A file's tests share their builds and boots, so they stay on one worker.
PYTEST := $(BIN)/pytest --numprocesses auto --dist loadfile
APART := not kernels and not pacpl
QUICK := not full and $(APART)

.PHONY: help setup kernel lint check test test-full test-wide test-kernels test-pacpl pacpl demo bench fuzz
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

setup: ## Install Debian packages and .venv
	@scripts/setup

kernel: setup ## Build the guest's kernel, unless it is cached
	@[ -n "$$KPAC_KERNEL" ] || $(BIN)/kpac-rewrite kernel build

lint: setup ## Run ruff, mypy and import-linter
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

check: lint ## Lint, and run the tests that boot no guest
	$(PYTEST) -m "not guest and $(QUICK)" $(ARGS)

ifeq ($(ARGS),)
test: check kernel ## The same, then the tests that boot one
	$(PYTEST) -m "guest and $(QUICK)"
else
test: lint kernel
	$(PYTEST) $(ARGS)
endif

test-full: lint kernel ## All of that, and the long whole-system tests
	$(PYTEST) -m "$(APART)" $(ARGS)

test-wide: kernel ## Compare hundreds of Debian's packages before and after hardening
	$(BIN)/python -m tests.wide $(ARGS)

test-kernels: setup ## Build and test every kernel configuration
	$(BIN)/pytest -m kernels $(ARGS)

test-pacpl: ## Build QEMU with the simulated accelerator, and test hardened programs on it
	@scripts/setup pacpl
	$(BIN)/pytest -m pacpl $(ARGS)

pacpl: ## Give the accelerator's timing bound and size; ARGS names a board's file
	@scripts/setup pacpl
	$(BIN)/python -m pacpl $(ARGS)

demo: ## Stop attacks, then run Debian's bash hardened
	@scripts/setup demo
	@examples/demo/run

bench: kernel ## Measure hardened programs and the rewriter
	$(BIN)/python -m bench $(ARGS)
ifeq ($(ARGS),)
	$(BIN)/python -m bench.rewriter
	$(BIN)/python -m bench.batch
	$(BIN)/python -m bench.page
	$(BIN)/python -m bench.images
endif

fuzz: setup ## Fuzz the ELF readers, or with ARGS=--containers the container formats
	$(BIN)/python -m tests.fuzz $(ARGS)
