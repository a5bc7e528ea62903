/* What the cuda target asks of CUDA and cuBLAS. The linker routes four of their calls through the
 * functions here (--wrap in programs.mk), which take notes and pass them on. */
#define _POSIX_C_SOURCE 200809L

#include "support/report.h"
#include "support/suites.h"

#ifdef TILEMLP_CUDA
#include "support/bundle.h"
#include "support/trial.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_KERNELS = 64 };

static struct notes {
  const void *loaded[MAX_KERNELS];
  int loads, launches, launches_not_loaded, ragged_sums, sums_of_64;
  int64_t most_blocks, last_blocks, most_workspace;
  cudaError_t error_to_give;
} seen;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,misc-use-internal-linkage,*-parentheses) */
__typeof__(cudaFuncGetAttributes) __real_cudaFuncGetAttributes;
__typeof__(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;
__typeof__(cublasSetWorkspace_v2) __real_cublasSetWorkspace_v2;
__typeof__(cublasGemmEx_64) __real_cublasGemmEx_64;

cudaError_t __wrap_cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *kernel) {
  if (seen.error_to_give) return seen.error_to_give;
  if (seen.loads < MAX_KERNELS) seen.loaded[seen.loads++] = kernel;
  return __real_cudaFuncGetAttributes(out, kernel);
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                       void **args) {
  int i = 0;
  while (i < seen.loads && seen.loaded[i] != kernel) ++i;
  seen.launches_not_loaded += i == seen.loads;
  seen.launches++;
  const int64_t blocks = (int64_t)config->gridDim.x * config->gridDim.y * config->gridDim.z;
  seen.last_blocks = blocks;
  if (blocks > seen.most_blocks) seen.most_blocks = blocks;
  return __real_cudaLaunchKernelExC(config, kernel, args);
}

cublasStatus_t __wrap_cublasSetWorkspace_v2(cublasHandle_t handle, void *data, size_t bytes) {
  if ((int64_t)bytes > seen.most_workspace) seen.most_workspace = (int64_t)bytes;
  return __real_cublasSetWorkspace_v2(handle, data, bytes);
}

cublasStatus_t __wrap_cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a,
                                      cublasOperation_t op_b, int64_t m, int64_t n, int64_t k,
                                      const void *alpha, const void *a, cudaDataType a_type,
                                      int64_t lda, const void *b, cudaDataType b_type, int64_t ldb,
                                      const void *beta, void *c, cudaDataType c_type, int64_t ldc,
                                      cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  seen.ragged_sums += k > 64 && k % 64 != 0;
  seen.sums_of_64 += k == 64;
  return __real_cublasGemmEx_64(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb,
                                beta, c, c_type, ldc, compute, algorithm);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,misc-use-internal-linkage,*-parentheses) */

static int forget(void **state) {
  (void)state;
  seen = (struct notes){0};
  return 0;
}

static atomic_bool released, gave_up;

/* Stands in for a collective whose peer has gone. It holds its stream for two seconds at most. */
static void hold_stream(void *unused) {
  (void)unused;
  for (int i = 0; i < 2000 && !released; ++i) nanosleep(&(struct timespec){0, 1000000}, NULL);
  gave_up = !released;
}

/* This means the most as a process's first test, before anything has run. */
static void first_fused_calls_pass_a_stuck_stream(void **state) {
  (void)state;
  if (why_not_fused()) skip_because("the fused path: %s", why_not_fused());
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_COUNT, 2);
  s.options.path = TILEMLP_PATH_FUSED;
  s.fresh_context = true;
  trial t = trial_open(usual_problem(), s);
  cudaStream_t other = NULL;
  assert_int_equal(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking), cudaSuccess);
  released = false;
  assert_int_equal(cudaLaunchHostFunc(other, hold_stream, NULL), cudaSuccess);
  require_ok(tilemlp_forward(t.plan, &t.args));
  require_ok(tilemlp_backward(t.plan, &t.args));
  released = true;
  assert_int_equal(cudaStreamSynchronize(other), cudaSuccess);
  cudaStreamDestroy(other);
  trial_check(&t);
  trial_close(&t);
  assert_false(gave_up);
}

static void step_on_each_path(scenario s) {
  s.fresh_context = true;
  FOR_EACH_PATH(path) {
    s.options.path = path;
    for (int keep = 0; keep < 2; ++keep) {
      s.options.keep = keep ? TILEMLP_KEEP_ALL : TILEMLP_KEEP_NONE;
      seen.loads = 0;
      run_trial(usual_problem(), s);
    }
  }
  assert_true(seen.launches > 0);
}

static void launches_only_kernels_that_its_context_loaded(void **state) {
  (void)state;
  step_on_each_path(usual_scenario(usual_problem(), TILEMLP_TILE_COUNT, 2));
  assert_int_equal(seen.launches_not_loaded, 0);
}

static void no_grid_has_more_blocks_than_the_multiprocessors_allowed(void **state) {
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_COUNT, 2);
  for (s.multiprocessors = 3; s.multiprocessors <= 17; s.multiprocessors += 14) {
    forget(state);
    step_on_each_path(s);
    assert_in_range(seen.most_blocks, 1, s.multiprocessors);
    assert_int_equal(seen.launches_not_loaded, 0);
  }
}

/* 256 tokens of Y are four pairs of wide items, or six of narrow ones. Two clusters take the wide.
 */
static void few_items_are_narrow_and_give_the_same_bits(void **state) {
  const variant *layer = tested_layer();
  if (why_not_fused()) skip_because("the fused path: %s", why_not_fused());
  if (layer->hidden != 1024 || layer->experts) skip_because("items are counted for hidden = 1024");
  problem p = problem_draw(layer, 256, 0, 61);
  scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
  s.options.path = TILEMLP_PATH_FUSED;
  trial narrow = trial_open(&p, s);
  forget(state);
  trial_forward(&narrow);
  assert_int_equal(seen.last_blocks, 12);
  trial_backward(&narrow);
  s.multiprocessors = 4;
  trial wide = trial_step(&p, s);
  expect_same_results(&narrow, &wide);
  trial_close(&wide);
  trial_close(&narrow);
  problem_free(&p);
}

static void cublas_gets_whole_sums_and_a_proper_workspace(void **state) {
  if (tested_layer()->fp8) skip_because("an FP8 layer has no library path");
  if (!is_small_layer()) skip_because("a tile of 8,193 tokens is left to the small layers");
  problem p = problem_draw(tested_layer(), 8193, 0, 47);
  scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
  s.options.path = TILEMLP_PATH_LIBRARY;
  trial t = trial_open(&p, s);
  forget(state);
  trial_forward(&t);
  trial_backward(&t);
  assert_int_equal(seen.ragged_sums, 0);
  assert_in_range(seen.most_workspace, t.info.workspace_bytes / 64, 32 << 20);
  trial_close(&t);
  problem_free(&p);
}

/* Depths that are multiples of 64 take one call each, and so many rows make several bands. */
static void a_tall_tile_of_whole_depths_is_right(void **state) {
  (void)state;
  if (tested_layer()->experts) skip_because("each expert's products are the dense layer's");
  const int64_t units = tested_layer()->intermediate;
  problem p = problem_draw(tested_layer(), 33 * INT64_C(64), units < 64 ? units : 64, 53);
  problem_solve(&p);
  scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
  run_on_each_path(&p, s);
  add_all(&s);
  s.multiprocessors = 3;
  run_on_each_path(&p, s);
  problem_free(&p);
}

/* These programs link with -lcublas alone, as a user's may. */
static void a_bias_goes_to_cublas_lt(void **state) {
  const variant *layer = tested_layer();
  if (!layer->bias || layer->fp8 || layer->output_scale || has_adapters(layer) || layer->experts ||
      layer->hidden % 8) {
    skip_because("cuBLASLt is for a dense layer's unscaled biases, on aligned rows");
  }
  if (layer->hidden > 64 && layer->hidden < 128) skip_because("a projection has a sum of 64 too");
  problem p = problem_draw(layer, 128, 64, 59);
  scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
  s.options.path = TILEMLP_PATH_LIBRARY;
  trial t = trial_open(&p, s);
  forget(state);
  trial_forward(&t);
  assert_int_equal(seen.sums_of_64, 0);
  trial_close(&t);
  problem_free(&p);
}

static void names_why_a_kernel_does_not_load(void **state) {
  (void)state;
  const cudaError_t errors[] = {cudaErrorMemoryAllocation, cudaErrorUnsupportedPtxVersion,
                                cudaErrorNoKernelImageForDevice};
  const tilemlp_config config = bundle_config(0);
  for (int i = 0; i < 3; ++i) {
    tilemlp_context *context = NULL;
    seen.error_to_give = errors[i];
    const tilemlp_status status = bundle_create(&config, &context);
    seen.error_to_give = cudaSuccess;
    expect_refusal(status, TILEMLP_DEVICE_ERROR,
                   i < 2 ? cudaGetErrorString(errors[i]) : "no code for this card");
  }
}

#define NOTED_TEST(function) cmocka_unit_test_setup_teardown(function, forget, fail_on_complaints)

int test_cuda(void) {
  const struct CMUnitTest tests[] = {
      NOTED_TEST(first_fused_calls_pass_a_stuck_stream),
      NOTED_TEST(launches_only_kernels_that_its_context_loaded),
      NOTED_TEST(no_grid_has_more_blocks_than_the_multiprocessors_allowed),
      NOTED_TEST(few_items_are_narrow_and_give_the_same_bits),
      NOTED_TEST(cublas_gets_whole_sums_and_a_proper_workspace),
      NOTED_TEST(a_tall_tile_of_whole_depths_is_right),
      NOTED_TEST(a_bias_goes_to_cublas_lt),
      NOTED_TEST(names_why_a_kernel_does_not_load),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
static void needs_the_cuda_target(void **state) {
  (void)state;
  skip_because("the calls to CUDA and cuBLAS need a GPU");
}

int test_cuda(void) {
  const struct CMUnitTest tests[] = {TEST(needs_the_cuda_target)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
#endif
