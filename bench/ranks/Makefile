# Builds bench.c against Llama-3-8B's bundle. With GENERATED=1 it takes the bundle as it is.
# `make host` builds and runs host.c, which needs no GPU.

BUNDLE ?= ../../out/bench-ranks
CUDA_HOME ?= /usr/local/cuda
CUDA_ARCH ?= 90a
archives := build/libllama3_8b.a build/libtilemlp_ranks.a build/libtilemlp.a

.PHONY: run build generate host generate-host

run: build
	$(BUNDLE)/build/bench

build: $(if $(GENERATED),,generate)
	$(MAKE) -C $(BUNDLE) BUILD=build COMMUNICATOR= CUDA_ARCH=$(CUDA_ARCH) $(archives)
	$(CUDA_HOME)/bin/nvcc -O3 -arch=sm_$(CUDA_ARCH) -c -o $(BUNDLE)/build/delay.o delay.cu
	$(CC) -std=c11 -O3 -Wall -Wextra -DTILEMLP_CUDA -isystem $(CUDA_HOME)/include -I$(BUNDLE) \
	  -I$(BUNDLE)/runtime -o $(BUNDLE)/build/bench bench.c $(BUNDLE)/build/delay.o \
	  $(addprefix $(BUNDLE)/,$(archives)) -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 \
	  -lcublas -lcudart -lstdc++ -pthread -lm

host generate-host: bundle := ../../out/bench-ranks-host
host: generate-host
	$(MAKE) -C $(bundle) COMMUNICATOR= build/libtiny.a build/libtilemlp_ranks.a build/libtilemlp.a
	$(CC) -std=c11 -O2 -Wall -Wextra -I$(bundle) -I$(bundle)/runtime -o $(bundle)/build/host host.c \
	  -L$(bundle)/build -l:libtiny.a -ltilemlp_ranks -ltilemlp -lopenblas -pthread -lm
	$(bundle)/build/host

generate:
	../../bin/tilemlp generate ../../specs/llama3_8b.lua --set sharding=fsdp --target cuda -o $(BUNDLE)

generate-host:
	../../bin/tilemlp generate ../../tests/ranks/spec.lua --set name=tiny -o $(bundle) >/dev/null
