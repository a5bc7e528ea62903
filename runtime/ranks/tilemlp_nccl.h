/* NCCL as a communicator, for the cuda target. */
#ifndef TILEMLP_NCCL_H
#define TILEMLP_NCCL_H

#include "tilemlp_ranks.h"

#include <nccl.h>

#ifdef __cplusplus
extern "C" {
#endif

/* `comm` stays the caller's, and has finished starting. Make it non-blocking: only then is the
 * first collective bound by the timeout, and ncclCommAbort safe after one. */
tilemlp_status tilemlp_nccl_communicator(ncclComm_t comm, tilemlp_communicator *communicator);

#ifdef __cplusplus
}
#endif
#endif
