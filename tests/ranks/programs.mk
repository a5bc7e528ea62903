# Builds and runs the tests of several ranks. mk/ranks.mk calls it from the repository's root, with
# FLAVOR as cpu, sanitize or gpu. With GENERATED=1 it takes the bundles under out/ as they are.

FLAVOR ?= cpu
RANKS ?= 2
SUITES ?=
CMOCKA_CFLAGS ?=
CMOCKA_LIBS ?= -lcmocka
NCCL_LIBS ?= -lnccl
MPIRUN ?= mpirun --oversubscribe --allow-run-as-root --bind-to none
export OPENBLAS_NUM_THREADS = 1

# Changes to spec.lua, in the order of layers.h.
layers := plain stacked paired alternate_rows tied narrow wide thin coded routed adapted oblong llama
set_stacked := layout=stacked weight_order=in_out bias=true output_scale=0.7 sharding=tensor
set_paired := layout=interleaved bias=true activation=gelu sharding=ddp
set_alternate_rows := layout=interleaved intermediate=77
set_tied := ties.gate=up ties.down=up bias=true
set_narrow := dtype=bf16 hidden=64 intermediate=200 bias=true
set_wide := hidden=512
set_thin := dtype=fp16 hidden=75 intermediate=2 keep=all
set_coded := dtype=bf16 compute=fp8 hidden=80 intermediate=272 bias=true
set_routed := layout=stacked bias=true experts.count=5 experts.top_k=2
set_adapted := dtype=bf16 hidden=64 intermediate=200 weights=nf4 adapter.rank=4 adapter.dtype=fp32
set_oblong := dtype=bf16 hidden=4096 intermediate=1024
set_llama := dtype=bf16 hidden=4096 intermediate=14336

target := $(if $(filter gpu,$(FLAVOR)),cuda,cpu)
bundles := out/test-ranks-$(if $(filter gpu,$(FLAVOR)),gpu,cpu)
build := build/test-ranks/$(FLAVOR)
first := $(bundles)/plain

flags := -Wall -Wextra $(if $(filter gpu,$(FLAVOR)),,-Werror) -O2
ifeq ($(FLAVOR),sanitize)
flags += -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
export ASAN_OPTIONS = detect_leaks=0
endif

includes := -Itests -Itemplates/adapters -I$(first)/runtime -Iruntime $(layers:%=-I$(bundles)/%) $(CMOCKA_CFLAGS)
ifeq ($(target),cuda)
CUDA_ARCH ?= $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
  | sed -n '1{s/\.//; s/^90$$/90a/; /^[0-9]/p}')
export CUDA_ARCH
export NVCC_THREADS = 1
export NCCL_DEBUG ?= WARN
includes += -DTILEMLP_CUDA -isystem $(CUDA_HOME)/include $(NCCL_CFLAGS)
libraries := -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 $(NCCL_LIBS) -lcublas -lcudart -lstdc++
else
libraries := $(shell pkg-config --libs openblas 2>/dev/null || echo -lopenblas)
endif

sources := $(wildcard tests/ranks/*.c) $(addprefix tests/support/,numbers.c report.c device_$(target).c)
objects := $(sources:%.c=$(build)/%.o)
runtime := $(build)/runtime/libtilemlp_ranks.a $(build)/runtime/libtilemlp.a
example := $(MAKE) -C examples TARGET=$(target) BUNDLE=../$(bundles)/example
trainer := $(bundles)/example/build/trainer

.PHONY: generate build run run-large run-late run-death example run-example run-checks always
.SECONDARY:
.DELETE_ON_ERROR:
MAKEFLAGS += --silent --no-print-directory --no-builtin-rules

generate: $(layers:%=$(bundles)/%/Makefile)
	+$(example) bundle >/dev/null

build: $(build)/program

# With 8 ranks taking turns on one GPU, only the golden tests finish in reasonable time.
crowded = $(and $(filter gpu,$(FLAVOR)),$(shell [ $(1) -gt $$((4 * $$(nvidia-smi -L | wc -l))) ] && echo yes))

run: $(build)/program
	status=0; $(foreach n,$(RANKS),scripts/run-cmocka "$(FLAVOR) $(n) ranks" $(build)/$(n).log \
	  $(MPIRUN) -n $(n) $< $(or $(SUITES),$(if $(call crowded,$(n)),golden)) || status=1;) exit $$status

# Real sizes take long, so they run only here. Three ranks divide none of them.
run-large: $(build)/program
	scripts/run-cmocka "$(FLAVOR) 3 ranks, real sizes" $(build)/large.log $(MPIRUN) -n 3 $< large

# A late call cannot return its refusal, so the tests of failures stay out.
run-late: $(build)/late
	$(foreach late,model collectives,TEST_LATE=$(late) scripts/run-cmocka "4 ranks, late $(late)" \
	  $(build)/late-$(late).log $(MPIRUN) -n 4 $< golden/micro options/narrow options/budgets \
	  options/frozen cases borrow carry/a_carry gather fp8 property &&) true

# The job has to end by itself, and as a failure.
run-death: $(build)/program
	timeout 60 $(MPIRUN) -n 3 $< --die >$(build)/death.log 2>&1; status=$$?; \
	if [ $$status != 0 ] && [ $$status != 124 ] && grep -q 'dies here' $(build)/death.log; \
	then echo "ok   a rank dies"; else echo "FAIL a rank dies: status $$status"; exit 1; fi

example:
	+$(example) CFLAGS="$(flags)"

run-example: example
	tests/ranks/check-example $(trainer) 30 $(MPIRUN)

run-checks:
	MPIRUN="$(MPIRUN)" tests/ranks/check-bundles $(target) $(bundles)/run
	tests/ranks/check-cards $(bundles)/cards $(MPIRUN)

ifndef GENERATED
$(bundles)/%/Makefile: always
	bin/tilemlp generate tests/ranks/spec.lua $(addprefix --set ,name=$* $(set_$*)) \
	  --target $(target) -o $(@D) >/dev/null
endif

build_in = $(MAKE) -C $(1) BUILD=$(abspath $(dir $(2))) CFLAGS="$(flags)" $(abspath $(2))

# A trainer may build the bundle with its own flags, so one flavour does.
ifeq ($(FLAVOR),sanitize)
$(build)/runtime/libtilemlp_ranks.a: flags += -ffast-math
endif

$(build)/runtime/%.a: $(first)/Makefile always
	+$(call build_in,$(first),$@)

$(build)/layers/lib%.a: $(bundles)/%/Makefile always
	+$(call build_in,$(<D),$@)

linked := $(objects) $(layers:%=$(build)/layers/lib%.a) $(runtime)
late_object := $(build)/tests/ranks/late/streams.o
late_functions := tilemlp_ranks_device tilemlp_mpi_communicator tilemlp_forward tilemlp_backward \
  tilemlp_layer_continue tilemlp_measure_shard tilemlp_quantize_shard tilemlp_widen_messages \
  device_fill device_download device_upload device_free

$(build)/program: $(linked)
$(build)/late: $(late_object) $(linked)
$(build)/late: wraps := $(late_functions:%=-Wl,--wrap=%)
$(build)/program $(build)/late:
	mpicc $(flags) $(wraps) -o $@ $^ $(CMOCKA_LIBS) $(libraries) -pthread -lm

headers := $(wildcard tests/ranks/*.h runtime/*/tilemlp*.h runtime/ranks/*/device.h \
  runtime/ranks/*/coders.h templates/ranks/*.h)

$(objects) $(late_object): $(build)/%.o: %.c $(headers) | $(layers:%=$(bundles)/%/Makefile)
	mkdir -p $(@D)
	mpicc -std=c11 $(flags) $(includes) -c -o $@ $<
