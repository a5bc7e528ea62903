/* Stands in for the time that a collective takes. */
#ifndef BENCH_RANKS_DELAY_H
#define BENCH_RANKS_DELAY_H

#ifdef __cplusplus
extern "C" {
#endif

/* Holds `stream` for `seconds` with a kernel that, like NCCL's, needs `multiprocessors` of its own.
 * Returns NULL, or why it failed. */
const char *delay_stream(void *stream, double seconds, int multiprocessors);

#ifdef __cplusplus
}
#endif
#endif
