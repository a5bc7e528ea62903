# make census             what `patch` does with every causal language model in transformers
# make bench-patch-time   how long `patch` takes on 2 layers and on 80
# make bench-feedforward  on a GPU: diffusers' FeedForward, patched and unpatched

NEEDS_test-python += python:diffusers=diffusers python:trl=trl \
  python:liger_kernel=liger-kernel==0.8.7
NEEDS_census = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers
NEEDS_bench-patch-time = $(NEEDS_census)
NEEDS_bench-feedforward = $(NEEDS_census) builds:c++=g++ python:diffusers=diffusers

.PHONY: census bench-patch-time bench-feedforward

census:
	@$(PYTHON) -m bench.census $(BENCH_FLAGS)

bench-patch-time:
	@$(PYTHON) -m bench.patch_time

bench-feedforward:
	@$(PYTHON) -m bench.feedforward $(BENCH_FLAGS)
