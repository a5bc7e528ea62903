# make setup run     install what is missing, then generate, check and time a layer
# make setup test    likewise, the tests that need no GPU (docs/testing.md has the others)
# make setup lint    likewise, the linters; `make format` rewrites what they would reformat
# make install       into PREFIX

PREFIX ?= /usr/local
SPEC ?= specs/smollm2_135m.lua
RANKS ?= 2
ifndef JOBS
JOBS := $(shell nproc)
endif
PYTHON ?= $(CURDIR)/.tools/venv/bin/python
CUDA_HOME ?= $(or $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc))),/usr/local/cuda)
CUDA_HOME := $(CUDA_HOME)
export JOBS PYTHON CUDA_HOME TIDY_FLAGS

# What `setup` installs for each goal beside it, in the notation of scripts/setup. Fragments in
# mk/ append to these, and add their own prerequisites to test, test-gpu and lint.
NEEDS = command:cc=gcc builds:c=libc6-dev builds:blas=libopenblas-dev \
  command:luajit=luajit lua:argparse=lua-argparse lua:dkjson=lua-dkjson
needs_busted = command:busted=lua-busted lua:busted=lua-busted
NEEDS_test-gen = $(needs_busted) command:lua5.4=lua5.4 builds:c++=g++ command:cmake=cmake \
  command:luarocks=luarocks file:/usr/share/i18n/locales/tr_TR=locales
NEEDS_test-cpu = builds:cmocka=libcmocka-dev
NEEDS_test-sanitize = $(NEEDS_test-cpu) builds:sanitizers=gcc
NEEDS_test-nvcc = $(NEEDS_test-cpu) builds:c++=g++
NEEDS_test = $(NEEDS_test-gen) $(NEEDS_test-sanitize) $(NEEDS_test-nvcc)
NEEDS_test-gpu-layer = $(NEEDS_test-nvcc)
NEEDS_test-gpu = $(NEEDS_test-gpu-layer)
NEEDS_test-memcheck = $(NEEDS_test-gpu-layer)
NEEDS_fixtures = python:torch=torch python:numpy=numpy python:lupa=lupa python:bitsandbytes=bitsandbytes
NEEDS_model-fixture = $(NEEDS_fixtures) python:transformers=transformers
NEEDS_test-model = $(NEEDS_test-gpu-layer) $(NEEDS_model-fixture)
# Debian 12 has clang 22 only in its security archive. Where apt lacks that, PyPI has the same tools.
NEEDS_format = command:git=git command:clang-format-22=clang-format-22 \
  wheel:clang-format-22=clang-format==22.1.8 \
  conda:stylua=stylua=2.5.2 python:ruff=ruff==0.17.8
NEEDS_lint = $(NEEDS_format) $(NEEDS_test-nvcc) $(needs_busted) command:luacheck=lua-check \
  command:clang-tidy-22=clang-tidy-22 wheel:clang-tidy-22=clang-tidy==22.1.8 \
  command:shellcheck=shellcheck \
  conda:lua-language-server=lua-language-server=3.17.1 python:mypy=mypy==2.5.0

# Goals run in the order given, so that `setup` comes first; each is parallel within.
.NOTPARALLEL:
.PHONY: help setup run test test-gpu lint format install clean
MAKEFLAGS += --no-print-directory

help:
	@sed -n '/^$$/q; s/^# //p' Makefile

setup:
	@scripts/setup $(foreach need,$(NEEDS) \
	  $(foreach goal,$(or $(filter-out setup,$(MAKECMDGOALS)),test),$(NEEDS_$(goal))),'$(need)')

run:
	@bin/tilemlp run "$(SPEC)"

lint:
	@scripts/lint

format:
	@scripts/lint format

install:
	scripts/install "$(DESTDIR)$(PREFIX)"

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache $(filter-out out/README.md,$(wildcard out/*))

include $(sort $(wildcard mk/*.mk))
