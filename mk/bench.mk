# make bench           ours beside its peers and the bare products; without a GPU, the cpu suite
# make bench-generate  only write the bundles, to out/bench; this is the half that needs Lua
# make bench-run       only build and measure them; BENCH takes the flags of `python -m bench run`
# make bench-binding   on a GPU: the binding beside the C API
# make bench-lora      on a GPU: adapters beside PEFT, axolotl and Liger, in a layer and in a model
# make bench-model     on a GPU: a whole model's time, memory and longest sequence
# make bench-finetune TEXT=FILE  FP8 beside bf16 in a pretrained model, which it downloads

BENCH ?= --chart docs/time-against-scratch.svg

# The peers are at their newest releases.
bench_needs = builds:c++=g++ python:torch=torch python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:liger_kernel=liger-kernel==0.8.7
NEEDS_bench-run = $(bench_needs) python:matplotlib=matplotlib python:deepspeed=deepspeed==0.20.3 \
  python:quack=quack-kernels[cu13]==0.6.5
NEEDS_bench-binding = $(bench_needs)
NEEDS_bench-lora = $(bench_needs) python:peft=peft python:bitsandbytes=bitsandbytes python:pip=pip
NEEDS_bench-model = $(bench_needs)
NEEDS_bench = $(NEEDS_bench-run)
NEEDS_bench-finetune = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:scipy_openblas32=scipy-openblas32

.PHONY: bench bench-generate bench-run bench-binding bench-lora bench-model bench-finetune
bench: bench-generate bench-run

bench-generate:
	@$(PYTHON) -m bench generate

bench-run:
	@$(PYTHON) -m bench run $(BENCH)

bench-binding: bench-generate
	@$(PYTHON) -m bench run --suites binding --rounds 15 $(BENCH_FLAGS)

# axolotl's kernels run without its other dependencies, which would replace PyTorch.
out/bench/peers/axolotl:
	$(PYTHON) -m pip install --quiet --no-deps --ignore-requires-python --target $(@D) axolotl==0.21.0

bench-lora: out/bench/peers/axolotl
	@PYTHONPATH=$(<D) $(PYTHON) -m bench run --suites lora lora_ranks lora_sizes $(BENCH_FLAGS)
	@$(PYTHON) -m bench.lora_model --tiled

bench-model:
	@$(PYTHON) -m bench.model $(BENCH_FLAGS)

bench-finetune:
	$(if $(TEXT),,$(error bench-finetune needs TEXT=FILE, with 200 KB of prose or more))
	@$(PYTHON) -m bench.layer_errors "$(TEXT)"
	@$(PYTHON) -m bench.finetune "$(TEXT)" $(BENCH_FLAGS)
