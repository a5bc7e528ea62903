# make bench           ours beside its peers and the bare products; without a GPU, the cpu suite
# make bench-generate  only write the bundles, to out/bench; this is the half that needs Lua
# make bench-run       only build and measure them; BENCH takes the flags of `python -m bench run`
# make bench-finetune TEXT=FILE  FP8 beside bf16 in a pretrained model, which it downloads

BENCH ?= --chart docs/time-against-scratch.svg

NEEDS_bench-run = python:torch=torch python:numpy=numpy python:matplotlib=matplotlib \
  python:lupa=lupa python:transformers=transformers python:liger_kernel=liger-kernel==0.8.2 \
  python:deepspeed=deepspeed==0.19.6
NEEDS_bench = $(NEEDS_bench-run)
NEEDS_bench-finetune = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:scipy_openblas32=scipy-openblas32

.PHONY: bench bench-generate bench-run bench-finetune
bench: bench-generate bench-run

bench-generate:
	@$(PYTHON) -m bench generate

bench-run:
	@$(PYTHON) -m bench run $(BENCH)

bench-finetune:
	$(if $(TEXT),,$(error bench-finetune needs TEXT=FILE, with 200 KB of prose or more))
	@$(PYTHON) -m bench.layer_errors "$(TEXT)"
	@$(PYTHON) -m bench.finetune "$(TEXT)" $(BENCH_FLAGS)
