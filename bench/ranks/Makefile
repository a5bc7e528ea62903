# Builds bench.c against Llama-3-8B's bundle. With GENERATED=1 it takes the bundle as it is.

BUNDLE ?= ../../out/bench-ranks
CUDA_HOME ?= /usr/local/cuda
CUDA_ARCH ?= 90a
archives := build/libllama3_8b.a build/libtilemlp_ranks.a build/libtilemlp.a

.PHONY: run build generate

run: build
	$(BUNDLE)/build/bench

build: $(if $(GENERATED),,generate)
	$(MAKE) -C $(BUNDLE) BUILD=build COMMUNICATOR= CUDA_ARCH=$(CUDA_ARCH) $(archives)
	$(CUDA_HOME)/bin/nvcc -O3 -arch=sm_$(CUDA_ARCH) -c -o $(BUNDLE)/build/delay.o delay.cu
	$(CC) -std=c11 -O3 -Wall -Wextra -DTILEMLP_CUDA -isystem $(CUDA_HOME)/include -I$(BUNDLE) \
	  -I$(BUNDLE)/runtime -o $(BUNDLE)/build/bench bench.c $(BUNDLE)/build/delay.o \
	  $(addprefix $(BUNDLE)/,$(archives)) -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 \
	  -lcublas -lcudart -lstdc++ -pthread -lm

generate:
	../../bin/tilemlp generate ../../specs/llama3_8b.lua --set sharding=fsdp --target cuda -o $(BUNDLE)
