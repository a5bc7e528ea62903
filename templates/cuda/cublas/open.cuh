/* Opens the library path, and loads its kernels. */
#pragma once

#include "cuda/cublas/activate.cuh"
#include "cuda/cublas/products.cuh"
#if LAYER_ADAPTER
#include "cuda/cublas/thin_products.cuh"
#endif

namespace {

/* Calls cuBLAS for the layer's products at a range of token counts. It is never run: see below. */
inline void rehearse_products(const State &state, int64_t units, void *anywhere) {
  const auto matrix = [&](int64_t rows, int64_t cols, bool transposed) {
    tilemlp_matrix m{};
    m.data = anywhere;
    m.stride = transposed ? rows : cols;
    m.transposed = transposed;
    return part_of(m, 0, rows, 0, cols);
  };
  const auto product = [&](int64_t rows, int64_t depth, int64_t cols, bool left, bool right) {
    for (const bool fp32 : {false, true}) {
      gemm(state, matrix(rows, depth, left), matrix(depth, cols, right), matrix(rows, cols, false),
           fp32, false);
    }
  };
  for (int64_t tokens = 16; tokens <= 16384; tokens *= 4) {
    for (const bool transposed : {false, true}) {
      product(tokens, LAYER_HIDDEN, units, false, transposed);
      product(tokens, units, LAYER_HIDDEN, false, transposed);
    }
    product(units, tokens, LAYER_HIDDEN, true, false);
    product(LAYER_HIDDEN, tokens, units, true, false);
  }
}

/* cuBLAS picks a kernel by a product's sizes, and cannot be told to load them all. Capturing likely
 * products in a graph loads theirs, with no work or memory, since the graph is never launched. If
 * this fails, they load at their first use. */
inline void load_cublas_kernels(const State &state, int64_t units) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  void *workspace = nullptr;
  bool worked = !cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (worked && !cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed)) {
    worked = !cudaMallocAsync(&workspace, state.advised_workspace, stream);
    if (worked && !cublasSetStream(state.cublas, stream) &&
        !cublasSetWorkspace(state.cublas, workspace, state.advised_workspace)) {
      rehearse_products(state, units, workspace);
    }
    worked = worked && !cudaFreeAsync(workspace, stream);
    cudaStreamEndCapture(stream, &graph);
    cublasSetStream(state.cublas, nullptr);
  }
  if (graph) cudaGraphDestroy(graph);
  if (stream) cudaStreamDestroy(stream);
  if (!worked || !graph) cudaGetLastError(); /* or the caller would take the error for its own */
}

inline const char *open_library(State &state, int64_t units, int major) {
  TRY(load(activate_kernel<false>));
#if !LAYER_EXPERTS
  TRY(load(activate_kernel<true>));
#endif
#if LAYER_ADAPTER
  TRY(load(thin_term_kernel));
  TRY(load(dropout_kernel));
#endif
  TRY(cublasCreate(&state.cublas));
  TRY(cublasSetMathMode(state.cublas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  if (state.shares_card) TRY(cublasSetSmCountTarget(state.cublas, state.multiprocessors));
  state.advised_workspace = (major >= 9 ? 32 : 4) << 20;
#if LAYER_BIAS
  TRY(open_bias_epilogue(state));
#endif
  load_cublas_kernels(state, units);
  return nullptr;
}

} // namespace
