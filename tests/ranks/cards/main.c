/* Starts the ranks as the self-check does, or with USE_CUDA as the example does, and prints whether
 * NCCL was told that they share a card. */
#define _POSIX_C_SOURCE 200809L

#ifdef USE_CUDA
#include "../../../examples/machine.h"

tilemlp_status tilemlp_nccl_communicator(ncclComm_t comm, tilemlp_communicator *communicator) {
  (void)comm, (void)communicator;
  return (tilemlp_status){.code = TILEMLP_OK};
}
#else
#include "check/launch.h"
#endif

int main(void) {
#ifdef USE_CUDA
  MPI_Init(NULL, NULL);
  connect_ranks();
#else
  start_ranks();
#endif
  puts(getenv("NCCL_HOSTID") || getenv("NCCL_IB_DISABLE") ? "shared" : "apart");
  return MPI_Finalize();
}
