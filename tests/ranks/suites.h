/* Every rank runs every test, in this order. */
#ifndef TESTS_RANKS_SUITES_H
#define TESTS_RANKS_SUITES_H

#include "ranks/model.h"

#define RANKS_TESTS(TEST)                                                                          \
  TEST(golden, backends_match_one_process)                                                         \
  TEST(golden, micro_batches_and_optimizer_steps)                                                  \
  TEST(options, narrow_types)                                                                      \
  TEST(options, budgets_and_keep)                                                                  \
  TEST(options, frozen_weights_and_two_specs)                                                      \
  TEST(cases, tile_counts_agree)                                                                   \
  TEST(cases, tiles_mismatch_without_agreement)                                                    \
  TEST(cases, one_budget_over_uneven_slices)                                                       \
  TEST(cases, exact_collectives_for_any_tiles)                                                     \
  TEST(cases, weights_outlive_their_backward)                                                      \
  TEST(cases, reused_module_in_a_group)                                                            \
  TEST(cases, a_tie_is_one_parameter)                                                              \
  TEST(borrow, nothing_is_allocated_for_parameters)                                                \
  TEST(borrow, emit_follows_the_last_use)                                                          \
  TEST(borrow, emit_on_one_rank_without_borrowing)                                                 \
  TEST(carry, errors_do_not_grow_with_micro_batches)                                               \
  TEST(carry, a_carry_beside_the_trainers_own_terms)                                               \
  TEST(refusals, impossible_configs)                                                               \
  TEST(refusals, bad_borrowed_buffers)                                                             \
  TEST(refusals, an_emit_that_fails)                                                               \
  TEST(identity, a_reused_address_is_no_tie)                                                       \
  TEST(identity, a_doubtful_tie_is_refused)                                                        \
  TEST(identity, copies_that_differ)                                                               \
  TEST(identity, shards_need_not_come_from_equal_tensors)                                          \
  TEST(options, structs_of_the_first_release)                                                      \
  TEST(gather, bytes_match_one_process)                                                            \
  TEST(gather, zeros_outliers_and_non_finite_weights)                                              \
  TEST(gather, a_tie_between_layers_has_one_orientation)                                           \
  TEST(gather, codes_are_prefetched)                                                               \
  TEST(gather, copies_are_released)                                                                \
  TEST(gather, beside_a_tensor_axis)                                                               \
  TEST(fp8, kept_sums_meet_the_weights_of_forward)                                                 \
  TEST(fp8, exchange_tiles_share_the_casts_of_weights)                                             \
  TEST(experts, experts_match_one_process)                                                         \
  TEST(experts, a_tensor_axis_refuses_experts)                                                     \
  TEST(adapters, adapters_match_one_process)                                                       \
  TEST(adapters, what_adapters_cannot_do_is_refused)                                               \
  TEST(large, bytes_of_4096_by_1024)                                                               \
  TEST(large, half_the_bytes_of_llama)                                                             \
  TEST(property, random_models_gathered_as_fp8)                                                    \
  TEST(property, random_models)                                                                    \
  TEST(property, random_models_on_borrowed_buffers)                                                \
  TEST(failures, ranks_that_differ)                                                                \
  TEST(failures, gathers_that_differ)                                                              \
  TEST(failures, one_bad_rank)                                                                     \
  TEST(failures, one_bad_rank_without_agreement)                                                   \
  TEST(failures, calls_out_of_order)                                                               \
  TEST(failures, overlaps_are_refused)                                                             \
  TEST(failures, a_first_call_behind_a_stuck_collective)                                           \
  TEST(failures, a_rank_never_arrives) /* last: it ends the communicators */

#define DECLARE(suite, name) void name(void);
RANKS_TESTS(DECLARE)
#undef DECLARE

/* Ends the last rank in mid-step, and never returns. */
void a_rank_dies(void);

/* Token counts for forward(). */
typedef enum spread { EVEN, UNEVEN, SOME_EMPTY, ALL_EMPTY, SPREADS } spread;
const int64_t *tokens_for(spread how);

#endif
