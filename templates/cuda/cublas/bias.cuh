/* A product and its bias in one kernel of cuBLASLt's, which spares a pass over the result. */
#pragma once

#include "cuda/cublas/gemm.cuh"

#include <cublasLt.h>

/* Programs link with -lcublas alone. That loads cuBLASLt too, but a linker lets only weak
 * references reach it. A static link may leave them null, and then the bias takes its own pass. */
#pragma weak cublasLtCreate
#pragma weak cublasLtDestroy
#pragma weak cublasLtMatmul
#pragma weak cublasLtMatmulAlgoGetHeuristic
#pragma weak cublasLtMatmulDescInit_internal
#pragma weak cublasLtMatmulDescSetAttribute
#pragma weak cublasLtMatmulPreferenceInit_internal
#pragma weak cublasLtMatmulPreferenceSetAttribute
#pragma weak cublasLtMatrixLayoutInit_internal

namespace {

inline const char *open_bias_epilogue(State &state) {
  const auto all = [](auto *...functions) { return (... && functions); };
  const bool linked = all(cublasLtCreate, cublasLtDestroy, cublasLtMatmul,
                          cublasLtMatmulAlgoGetHeuristic, cublasLtMatmulDescInit_internal,
                          cublasLtMatmulDescSetAttribute, cublasLtMatmulPreferenceInit_internal,
                          cublasLtMatmulPreferenceSetAttribute, cublasLtMatrixLayoutInit_internal);
  return linked ? why_failed(cublasLtCreate(&state.cublas_lt)) : nullptr;
}

/* out = left * right + bias, as cuBLASLt sees it: column-major, and so transposed. */
class BiasedProduct {
public:
  /* Whether cuBLASLt has a kernel for a product that but for its bias would take one call. */
  bool choose(const tilemlp_queue *queue, const tilemlp_product &product) {
    const State &state = state_of(queue);
    const bool fits = state.cublas_lt && product.bias_scale == 1 &&
                      reinterpret_cast<uintptr_t>(product.bias) % 16 == 0;
    if (!fits) return false;
    workspace_bytes = std::min(queue->staging_bytes, state.advised_workspace);
    int found = 0;
    return !describe(state, product) &&
           !cublasLtMatmulAlgoGetHeuristic(state.cublas_lt, &operation, &a, &b, &out, &out,
                                           &preference, 1, &kernel, &found) &&
           found == 1;
  }

  const char *multiply(const tilemlp_queue *queue, const tilemlp_product &product) {
    const float one = 1;
    const float zero = 0;
    void *result = product.sum.out.data;
    return why_failed(cublasLtMatmul(state_of(queue).cublas_lt, &operation, &one,
                                     product.right[0].data, &a, product.left[0].data, &b, &zero,
                                     result, &out, result, &out, &kernel.algo, queue->staging,
                                     workspace_bytes, static_cast<cudaStream_t>(queue->stream)));
  }

private:
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatmulPreferenceOpaque_t preference{};
  cublasLtMatrixLayoutOpaque_t a{}, b{}, out{};
  cublasLtMatmulHeuristicResult_t kernel{};
  uint64_t workspace_bytes = 0;

  template <class T> cublasStatus_t set(cublasLtMatmulDescAttributes_t name, T value) {
    return cublasLtMatmulDescSetAttribute(&operation, name, static_cast<void *>(&value), sizeof(T));
  }

  template <class T> cublasStatus_t set(cublasLtMatmulPreferenceAttributes_t name, T value) {
    return cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value);
  }

  const char *lay_out(cublasLtMatrixLayoutOpaque_t &layout, const tilemlp_matrix &m,
                      cublasLtMatmulPreferenceAttributes_t alignment) {
    const auto bits = reinterpret_cast<uintptr_t>(m.data) | (m.stride * sizeof(Element)) | 256U;
    TRY(set(alignment, static_cast<uint32_t>(bits & -bits)));
    return why_failed(cublasLtMatrixLayoutInit(&layout, kCublasElement,
                                               m.transposed ? m.rows : m.cols,
                                               m.transposed ? m.cols : m.rows, m.stride));
  }

  const char *describe(const State &state, const tilemlp_product &product) {
    TRY(cublasLtMatmulDescInit(&operation, state.compute_type, CUDA_R_32F));
    TRY(set(CUBLASLT_MATMUL_DESC_TRANSA, product.right[0].transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    TRY(set(CUBLASLT_MATMUL_DESC_TRANSB, product.left[0].transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    TRY(set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias));
    TRY(set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, state.shares_card ? state.multiprocessors : 0));
    TRY(cublasLtMatmulPreferenceInit(&preference));
    TRY(set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
    TRY(set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    TRY(lay_out(a, product.right[0], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES));
    TRY(lay_out(b, product.left[0], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES));
    TRY(lay_out(out, product.sum.out, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES));
    return lay_out(out, product.sum.out, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
  }
};

} // namespace
