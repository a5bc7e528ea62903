# Builds the layer and golden tests once, links them with each spec's bundle, and runs them.
# mk/layer.mk calls it from the repository's root, with one of these as FLAVOR:
#
#   cpu        the cpu target
#   sanitize   the same under ASan and UBSan
#   gpu        the cuda target, for the card in this machine
#   nvcc       the cuda target as a bundle builds by default, with warnings as errors; not run
#   trainer    likewise, under a trainer's flags and for every other card

FLAVOR ?= cpu
SPECS ?= $(basename $(notdir $(wildcard tests/specs/*.lua)))
SUITES ?=
LABEL ?= $(FLAVOR)
CMOCKA_CFLAGS ?=
CMOCKA_LIBS ?= -lcmocka
ifndef BLAS_LIBS
BLAS_CFLAGS := $(patsubst -I%,-isystem %,$(shell pkg-config --cflags openblas 2>/dev/null))
BLAS_LIBS := $(shell pkg-config --libs openblas 2>/dev/null || echo -lopenblas)
endif

# These specs are large for the sake of a GPU's kernels. On the CPU, smaller ones run the rest.
suites_cpu_lora_bf16 := golden adapters
suites_cpu_lora_wide_bf16 := golden
suites_cpu_qlora_bf16 := golden adapters keep
suites_cpu_lora_stacked_fp16 := golden adapters keep gradients calls refusals
suites_cpu_lora_fp8 := golden adapters keep gradients fp8 casts

target := $(if $(filter cpu sanitize,$(FLAVOR)),cpu,cuda)
bundles := out/test-$(if $(filter cpu,$(target)),cpu,gpu)
build := build/test/$(FLAVOR)

# A warning fails `make test`, and should not cost a run on a GPU as well.
flags := -Wall -Wextra $(if $(filter gpu,$(FLAVOR)),,-Werror)
ifeq ($(FLAVOR),sanitize)
flags += -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
export TEST_SANITIZED = 1
else
flags += -O3
endif

# Huge pages, where glibc can have them: the tests of 2^31 elements touch gigabytes.
export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

libraries := $(CMOCKA_LIBS) $(BLAS_LIBS) -pthread -lm
ifeq ($(target),cuda)
strict := -O3 -Xcompiler=-Wall,-Wextra,-Werror -Werror=all-warnings -Xptxas=-v
nvcc_flags_gpu := -O3 -lineinfo
nvcc_flags_nvcc := $(strict) --threads 2
other_cards = $(filter sm_86 sm_89 sm_100 sm_120,$(shell $(CUDA_HOME)/bin/nvcc --list-gpu-code))
nvcc_flags_trainer = $(strict) --use_fast_math \
  $(foreach n,80 90 $(other_cards:sm_%=%),-gencode=arch=compute_$(n),code=sm_$(n))
ifeq ($(FLAVOR)$(CUDA_ARCH),gpu)
CUDA_ARCH := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
  | sed -n '1{s/\.//; s/^90$$/90a/; /^[0-9]/p}')
endif
bundle_options := NVCCFLAGS="$(nvcc_flags_$(FLAVOR))" CUDA_ARCH="$(CUDA_ARCH)" NVCC_THREADS=1
includes := -DTILEMLP_CUDA -isystem $(CUDA_HOME)/include
watched := cudaFuncGetAttributes cudaLaunchKernelExC cublasSetWorkspace_v2 cublasGemmEx_64
libraries += $(watched:%=-Wl,--wrap=%)
libraries += -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 -lcublas -lcudart -lstdc++
endif

sources := $(wildcard tests/layer/*.c tests/golden/*.c) tests/support/device_$(target).c \
  $(filter-out %/bundle.c tests/support/device_%,$(wildcard tests/support/*.c))
objects := $(sources:%.c=$(build)/%.o)
headers := $(wildcard tests/support/*.h) $(wildcard runtime/include/*.h)
compile = $(CC) -std=c11 $(flags) -Itests -Itemplates/adapters $(includes) $(CMOCKA_CFLAGS) $(BLAS_CFLAGS)

# Every bundle is linked with one runtime, as in a program that vendors several.
runtime := $(build)/libtilemlp.a
runtime_bundle := $(bundles)/$(firstword $(SPECS))

.PHONY: run compile generate always
.SECONDARY:
.DELETE_ON_ERROR:
MAKEFLAGS += --silent --no-print-directory --no-builtin-rules

run: $(SPECS:%=run-%)
	cat $(SPECS:%=$(build)/%/$(LABEL).log) | sed -n 's/^skipped: //p' | sort | uniq -c \
	  | sed 's/^ *\([0-9]*\) /     skipped \1 times: /'

compile: $(SPECS:%=compile-%)

generate: $(SPECS:%=$(bundles)/%/Makefile)

run-%: $(build)/%/tests
	scripts/run-cmocka "$(LABEL) $*" $(<D)/$(LABEL).log $(RUNNER) $< \
	  $(or $(SUITES),$(suites_$(FLAVOR)_$*))

compile-%: $(build)/%/tests
	tests/layer/check-ptxas "$(LABEL) $*" $(<D)/compiler.log

# The generator rewrites only what has changed, so it can run every time.
ifndef GENERATED
$(bundles)/%/Makefile: always
	bin/tilemlp generate $(firstword $(wildcard tests/specs/$*.lua) specs/$*.lua) \
	  --target $(target) -o $(@D) >/dev/null
endif

# $(call build_in,BUNDLE,FILE,LOG) keeps the log of the last build that had anything to say.
build_in = mkdir -p $(dir $(3)) && \
  { $(MAKE) -C $(1) BUILD=$(abspath $(dir $(2))) CFLAGS="$(flags)" $(bundle_options) \
      $(abspath $(2)) >$(3).new 2>&1 || { head -n 40 $(3).new; false; }; } && \
  if [ -s $(3).new ]; then mv $(3).new $(3); fi

$(runtime): $(runtime_bundle)/Makefile always
	+$(call build_in,$(runtime_bundle),$@,$(@D)/compiler.log)

$(build)/%/layer.a: $(bundles)/%/Makefile always
	+$(call build_in,$(<D),$(@D)/lib$*.a,$(@D)/compiler.log)
	cp -u $(@D)/lib$*.a $@

$(build)/%/tests: $(build)/%/layer.a $(runtime) $(objects) tests/support/bundle.c
	$(compile) -DBUNDLE=$* -I$(bundles)/$* -I$(bundles)/$*/runtime -o $@ tests/support/bundle.c \
	  -Wl,--wrap=$*_kernels $(objects) $< $(runtime) $(libraries)

$(build)/%.o: %.c $(headers) tests/programs.mk
	mkdir -p $(@D)
	$(compile) -Iruntime/include -c -o $@ $<
