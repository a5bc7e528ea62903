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
NEEDS = command:cc=gcc header:stdio.h=libc6-dev header:cblas.h=libopenblas-dev \
  command:luajit=luajit lua:argparse=lua-argparse lua:dkjson=lua-dkjson
NEEDS_test = header:cmocka.h=libcmocka-dev command:busted=lua-busted command:lua5.4=lua5.4 \
  command:c++=g++ command:cmake=cmake command:luarocks=luarocks
NEEDS_test-gpu = header:cmocka.h=libcmocka-dev command:c++=g++
NEEDS_test-memcheck = $(NEEDS_test-gpu)
NEEDS_fixtures = python:torch=torch python:numpy=numpy python:lupa=lupa
NEEDS_test-model = $(NEEDS_test-gpu) $(NEEDS_fixtures) python:transformers=transformers
NEEDS_format = command:git=git command:clang-format-22=clang-format-22 \
  conda:stylua=stylua=2.5.2 python:ruff=ruff==0.17.8
NEEDS_lint = $(NEEDS_format) header:cmocka.h=libcmocka-dev command:luacheck=lua-check \
  command:busted=lua-busted command:clang-tidy-22=clang-tidy-22 command:shellcheck=shellcheck command:mpicc=libopenmpi-dev \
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
