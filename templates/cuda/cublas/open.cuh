/* Opens the library path, and loads its kernels. */
#pragma once

#include "cuda/cublas/activate.cuh"
#include "cuda/cublas/products.cuh"
#if LAYER_ADAPTER
#include "cuda/cublas/thin_products.cuh"
#endif

namespace {

inline const char *open_library(State &state, int major) {
  TRY(load(activate_kernel<false>));
#if !LAYER_EXPERTS
  TRY(load(activate_kernel<true>));
#endif
#if LAYER_ADAPTER
  TRY(load(thin_term_kernel));
  TRY(load(dropout_kernel));
#endif
  TRY(cudaStreamCreateWithFlags(&state.second_stream, cudaStreamNonBlocking));
  TRY(cudaEventCreateWithFlags(&state.lane_event, cudaEventDisableTiming));
  TRY(cublasCreate(&state.cublas));
  TRY(cublasSetMathMode(state.cublas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  if (state.shares_card) TRY(cublasSetSmCountTarget(state.cublas, state.multiprocessors));
  state.advised_workspace = (major >= 9 ? 32 : 4) << 20;
#if LAYER_BIAS
  TRY(open_bias_epilogue(state));
#endif
  return nullptr;
}

} // namespace
