# Builds trainer.c against a bundle, as a trainer with the bundle in its own tree would.
#
#   make [TARGET=cuda] [SET=sharding=tensor]
#   mpirun -n 3 ../out/example-cpu/build/trainer ../README.md

TARGET ?= cpu
BUNDLE ?= ../out/example-$(TARGET)
CUDA_HOME ?= /usr/local/cuda
CFLAGS ?= -O3 -Wall -Wextra

ifeq ($(TARGET),cuda)
flags := -DUSE_CUDA -isystem $(CUDA_HOME)/include $(NCCL_CFLAGS)
NCCL_LIBS ?= -lnccl
libraries := -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 $(NCCL_LIBS) -lcublas -lcudart -lstdc++
else
libraries := -lopenblas
endif
archives := build/libbyte_mlp.a build/libtilemlp_ranks.a build/libtilemlp.a

.PHONY: trainer bundle

trainer: $(if $(GENERATED),,bundle)
	$(MAKE) -C $(BUNDLE) BUILD=build $(archives)
	mpicc -std=c11 $(CFLAGS) $(flags) -I$(BUNDLE) -I$(BUNDLE)/runtime -o $(BUNDLE)/build/trainer \
	  trainer.c $(addprefix $(BUNDLE)/,$(archives)) $(libraries) -pthread -lm

# A vendored bundle is generated once and committed; GENERATED=1 treats this one so.
bundle:
	../bin/tilemlp generate byte_mlp.lua --target $(TARGET) $(addprefix --set ,$(SET)) -o $(BUNDLE)
