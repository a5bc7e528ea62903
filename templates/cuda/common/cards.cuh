/* Which toolkits and cards this file can be built for. */
#pragma once

#include <cuda_runtime.h>

#if CUDART_VERSION < 12050
#error "tilemlp needs CUDA 12.5 or later"
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "tilemlp needs sm_80 or later: pass -gencode=arch=compute_90a,code=sm_90a, or -arch=sm_80"
#endif

/* The parts below are general, and one spec need not use every member of them. */
#ifdef __NVCC__
#pragma nv_diag_suppress declared_but_not_referenced
#endif

#if !LAYER_FP32 && LAYER_HIDDEN % 8 == 0
#define LAYER_CAN_FUSE 1
#else
#define LAYER_CAN_FUSE 0
#endif
#if !LAYER_GATED && !LAYER_ADAPTER && !LAYER_EXPERTS
#define LAYER_DENSE_UNGATED 1
#else
#define LAYER_DENSE_UNGATED 0
#endif
#if LAYER_CAN_FUSE && LAYER_BIAS && !LAYER_FP8 && !LAYER_ADAPTER && !LAYER_EXPERTS
#define LAYER_SUMS_BESIDE 1
#else
#define LAYER_SUMS_BESIDE 0
#endif
#if LAYER_CAN_FUSE
#if LAYER_KERNEL_WIDTH < 256 || LAYER_HIDDEN > 2048 || LAYER_ADAPTER || LAYER_EXPERTS || LAYER_FP8
#define LAYER_ADDS_WIDTH 0
#else
/* A second width of items takes a while to compile, and pays only where items are few. */
#define LAYER_ADDS_WIDTH 1
#endif

/* A message rather than a #warning, which would stop a build with -Werror. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#pragma message("tilemlp: code for plain sm_90 loses the fused kernels; they are built only by "   \
                "-gencode=arch=compute_90a,code=sm_90a")
#endif
#endif
