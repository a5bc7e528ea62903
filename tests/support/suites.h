/* Each file of tests is a suite, which returns how many of them failed. */
#ifndef TESTS_SUITES_H
#define TESTS_SUITES_H

int test_cuda(void);
int test_depths(void);
int test_tiles(void);
int test_gradients(void);
int test_calls(void);
int test_batches(void);
int test_keep(void);
int test_budgets(void);
int test_refusals(void);
int test_fp8(void);
int test_extremes(void);
int test_casts(void);
int test_huge(void);
int test_experts(void);
int test_huge_experts(void);
int test_adapters(void);
int test_golden(void);

#endif
