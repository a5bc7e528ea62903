# Several ranks: their tests, the example trainer and a benchmark. docs/sharding.md has more.

.PHONY: test-ranks test-gpu-ranks ranks-gpu-sources ranks-gpu-build bench-ranks bench-ranks-host \
  lint-ranks-sources

ranks_programs = $(MAKE) -f tests/ranks/programs.mk -j$(JOBS)
ranks_bench = $(MAKE) -s -C bench/ranks -j$(JOBS)
needs_mpi = builds:open-mpi=libopenmpi-dev

NEEDS_test += $(needs_mpi)
NEEDS_test-gen += $(needs_mpi) command:git=git
NEEDS_test-gpu += $(needs_mpi)
NEEDS_lint += $(needs_mpi)
NEEDS_test-ranks = $(NEEDS_test-sanitize) $(needs_mpi)
NEEDS_test-gpu-ranks = $(NEEDS_test-gpu-layer) $(needs_mpi)
NEEDS_ranks-gpu-build = $(NEEDS_test-gpu-ranks)
NEEDS_bench-ranks-host = $(needs_mpi)
NEEDS_bench-ranks = builds:c++=g++ $(needs_mpi)

test: test-ranks
test-gpu: test-gpu-ranks
test-gpu-sources: ranks-gpu-sources
lint: lint-ranks-sources

test-ranks:
	@$(ranks_programs) FLAVOR=cpu build example
	@$(ranks_programs) FLAVOR=cpu -j1 --keep-going RANKS="2 3 4 8" \
	  run run-large run-late run-death run-example run-checks
	@$(ranks_programs) FLAVOR=sanitize RANKS=2 run

# RANKS may be a list, as in RANKS="2 4 8".
test-gpu-ranks:
	@$(need_gpu)
	@$(ranks_programs) FLAVOR=gpu build example
	@$(ranks_programs) FLAVOR=gpu -j1 --keep-going RANKS="$(RANKS)" run run-large run-example

bench-ranks:
	@$(need_gpu)
	@$(ranks_bench) run

bench-ranks-host:
	@$(ranks_bench) host

# All that the GPU's side needs Lua for, and all that it can build before it has a GPU.
ranks-gpu-sources:
	@$(ranks_programs) FLAVOR=gpu generate
	@$(ranks_bench) generate >/dev/null

ranks-gpu-build:
	@$(ranks_bench) build & $(ranks_programs) FLAVOR=gpu build example; built=$$?; wait $$! && exit $$built

# clang-tidy reads the tests, the example and the benchmarks against their bundles.
TIDY_FLAGS += -Itemplates $(patsubst %,-isystemout/test-ranks-cpu/%, \
  plain stacked paired alternate_rows tied narrow wide thin oblong llama coded routed adapted example)

lint-ranks-sources:
	@$(ranks_programs) FLAVOR=cpu generate
	@$(ranks_bench) generate generate-host >/dev/null
