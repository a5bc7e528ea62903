# make bench           ours beside its peers and the bare products; without a GPU, the cpu suite
# make bench-generate  only write the bundles, to out/bench; this is the half that needs Lua
# make bench-run       only build and measure them; BENCH takes the flags of `python -m bench run`
# make bench-binding   on a GPU: the binding beside the C API
# make bench-lora      on a GPU: adapters beside PEFT, axolotl and Liger, in a layer and in a model
# make bench-experts   on a GPU: routed experts beside SonicMoE and transformers, alone and in a model
# make bench-model     on a GPU: a whole model's time, memory and longest sequence
# make bench-finetune TEXT=FILE  FP8 beside bf16 in a pretrained model, which it downloads
# make bench-finetune-lora TEXT=FILE  LoRA in that model, patched and unpatched

BENCH ?= --chart docs/time-against-scratch.svg

# The peers are at their newest releases.
bench_needs = builds:c++=g++ python:torch=torch python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:liger_kernel=liger-kernel==0.8.7
NEEDS_bench-run = $(bench_needs) python:matplotlib=matplotlib python:deepspeed=deepspeed==0.20.3 \
  python:quack=quack-kernels[cu13]==0.6.5
NEEDS_bench-binding = $(bench_needs)
NEEDS_bench-lora = $(bench_needs) python:peft=peft python:bitsandbytes=bitsandbytes python:pip=pip
NEEDS_bench-experts = $(bench_needs) python:pip=pip
NEEDS_bench-model = $(bench_needs)
NEEDS_bench = $(NEEDS_bench-run)
NEEDS_bench-finetune = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:scipy_openblas32=scipy-openblas32
NEEDS_bench-finetune-lora = $(NEEDS_bench-finetune) python:peft=peft

.PHONY: bench bench-generate bench-run bench-binding bench-lora bench-experts bench-model bench-finetune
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

# SonicMoE asks for an older PyTorch, and needs an older quack than the other benchmarks.
out/bench/sonic/sonicmoe:
	$(PYTHON) -m pip install --quiet --no-deps --ignore-requires-python --target $(@D) \
	  sonic-moe==0.1.2.post1 quack-kernels==0.3.11 apache-tvm-ffi==0.1.16 torch-c-dlpack-ext \
	  nvidia-cutlass-dsl==4.4.2 nvidia-cutlass-dsl-libs-base==4.4.2

bench-experts: out/bench/sonic/sonicmoe
	@PYTHONPATH=$(<D):$(<D)/nvidia_cutlass_dsl/python_packages $(PYTHON) -m bench run \
	  --suites experts experts_cliffs experts_tenfold $(BENCH_FLAGS)
	@$(PYTHON) -m bench.experts_model

bench-model:
	@$(PYTHON) -m bench.model $(BENCH_FLAGS)

bench-finetune:
	$(if $(TEXT),,$(error bench-finetune needs TEXT=FILE, with 200 KB of prose or more))
	@$(PYTHON) -m bench.layer_errors "$(TEXT)"
	@$(PYTHON) -m bench.finetune "$(TEXT)" $(BENCH_FLAGS)

.PHONY: bench-finetune-lora
bench-finetune-lora:
	$(if $(TEXT),,$(error bench-finetune-lora needs TEXT=FILE, with 200 KB of prose or more))
	@$(PYTHON) -m bench.finetune "$(TEXT)" --lora 16 --learning-rate 5e-4 $(BENCH_FLAGS)
