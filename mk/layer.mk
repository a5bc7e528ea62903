# The generator's tests, and the layer and golden tests on each target. docs/testing.md has more.

.PHONY: test-gen test-cpu test-sanitize test-nvcc test-gpu-sources test-gpu-layer test-memcheck \
  test-model model-fixture fixtures

# Programs run side by side, so each gets few threads.
programs = $(MAKE) -f tests/programs.mk -j$(JOBS) --keep-going
on_gpu = OPENBLAS_NUM_THREADS=2 $(programs) FLAVOR=gpu
sanitized = OPENBLAS_NUM_THREADS=2 $(programs) FLAVOR=sanitize run
has_gpu = nvidia-smi -L 2>/dev/null | grep -q '^GPU'
need_gpu = $(has_gpu) || { echo "$@ needs an NVIDIA GPU, and nvidia-smi finds none" >&2; exit 1; }

# The tests that reach each kind of memory access, for where a sanitizer makes the rest too slow.
memory_suites = tiles/one_two tiles/more tiles/no_tokens gradients/adds gradients/fp32 \
  keep/keeps_none keep/keeps_in_blocks calls/unaligned calls/partial \
  fp8/keeping extremes/nan experts/empty experts/experts experts/a_nan \
  adapters/frozen adapters/dropout adapters/each_weight

test: test-gen test-cpu test-sanitize test-nvcc
test-gpu: test-gpu-layer

test-gen:
	@busted tests/gen

test-cpu:
	@OPENBLAS_NUM_THREADS=1 $(programs) FLAVOR=cpu run

test-sanitize:
	@$(sanitized) SPECS="$(or $(SPECS),odd_fp32 odd_bf16 experts_odd_fp32 tied_all_fp32 tied_gate_bf16 stacked_bf16)"
ifndef SPECS
	@$(sanitized) SPECS="interleaved_fp16 paired_bf16 tied_down_fp16 ungated_fp16 clamped_fp8 qlora_odd_fp32" \
	  SUITES="$(or $(SUITES),$(memory_suites))"
endif

test-nvcc:
ifeq ($(wildcard $(CUDA_HOME)/bin/nvcc),)
	@echo "     skipped: compiling CUDA bundles needs nvcc, which is not in $(CUDA_HOME)/bin"
else
	@$(programs) FLAVOR=nvcc compile SPECS="$(or $(SPECS),swiglu_bf16 clamped_bf16 tied_down_fp16 odd_fp32 clamped_fp8 experts_clamped_bf16 qlora_bf16)"
	@$(programs) FLAVOR=trainer compile SPECS="$(or $(SPECS),ungated_fp16)"
endif

# All that the GPU's tests need Lua for. With GENERATED=1 they take out/test-gpu as it is.
test-gpu-sources:
	@$(programs) FLAVOR=gpu generate
	@$(programs) FLAVOR=gpu generate SPECS=smollm2_135m

test-gpu-layer:
	@$(need_gpu)
	@$(on_gpu) run

test-memcheck:
	@$(need_gpu)
	@TEST_SANITIZED=1 $(on_gpu) run LABEL=memcheck \
	  RUNNER="compute-sanitizer --tool memcheck --error-exitcode 1 --print-limit 3" \
	  SPECS="$(or $(SPECS),experts_bf16 experts_clamped_bf16 experts_many_fp16 \
	    lora_stacked_fp16 qlora_bf16 qlora_odd_fp32 lora_fp8 \
	    clamped_bf16 stacked_fp16 tied_down_fp16 tied_gate_bf16 odd_bf16 clamped_fp8 tied_down_fp8)" \
	  SUITES="$(or $(SUITES),$(memory_suites))"

fixtures:
	$(PYTHON) tests/golden/make_fixtures.py

model_fixtures = out/test-gpu/fixtures
on_model = TEST_FIXTURES=$(model_fixtures) TEST_VERBOSE=1 $(programs) run SPECS=smollm2_135m SUITES=golden

model-fixture: $(model_fixtures)/smollm2_135m.bin
$(model_fixtures)/smollm2_135m.bin:
	$(PYTHON) tests/golden/make_model_fixture.py $(@D)

test-model: model-fixture
	@$(if $(GENERATED),,$(on_model) FLAVOR=cpu)
	@if $(has_gpu); then $(on_model) FLAVOR=gpu; else echo "     skipped on the GPU: there is none"; fi
