/* As much of CUDA and NCCL as connecting the ranks needs, for a machine without them. Each rank
 * sees one card, whose UUID is the text of $CARD. */
#ifndef TESTS_RANKS_CARDS_NCCL_H
#define TESTS_RANKS_CARDS_NCCL_H

#include <stdio.h>
#include <stdlib.h>

typedef int cudaError_t, ncclResult_t, *ncclComm_t;
typedef struct {
  char bytes[16];
} cudaUUID_t, ncclUniqueId;
typedef struct {
  int blocking;
} ncclConfig_t;
struct cudaDeviceProp {
  cudaUUID_t uuid;
};
enum { cudaSuccess = 0, ncclSuccess = 0, ncclInProgress };

static inline cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){0};
  (void)snprintf(card->uuid.bytes, sizeof card->uuid.bytes, "%s", getenv("CARD"));
  return device;
}

#define NCCL_CONFIG_INITIALIZER {1}
#define cudaGetDeviceCount(count) (*(count) = 1, cudaSuccess)
#define cudaSetDevice(device) (device)
#define cudaGetErrorString(...) ""
#define cudaMalloc(...) 1
#define cudaMemset(...) 1
#define cudaMemcpy(...) 1
#define ncclGetUniqueId(...) ncclSuccess
#define ncclCommInitRank(...) ncclSuccess
#define ncclCommInitRankConfig(...) ncclSuccess
#define ncclCommGetAsyncError(...) 1
#define ncclCommAbort(...)
#define ncclCommDestroy(...) (void)0
#define ncclGetErrorString(...) ""
#define ncclGetLastError(...) ""

#endif
