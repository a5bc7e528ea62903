/* Ranks that mpirun has started: a device for each, and communicators between them.
 * Define _POSIX_C_SOURCE before the first include. */
#ifndef TILEMLP_CHECK_LAUNCH_H
#define TILEMLP_CHECK_LAUNCH_H

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static inline int rank_in(MPI_Comm comm) {
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  return rank;
}

static inline int ranks_in(MPI_Comm comm) {
  int ranks = 0;
  MPI_Comm_size(comm, &ranks);
  return ranks;
}

static inline _Noreturn void abort_ranks(const char *what, const char *why) {
  (void)fflush(stdout);
  (void)fprintf(stderr, "rank %d: %s: %s\n", rank_in(MPI_COMM_WORLD), what, why);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  abort();
}

#ifdef TILEMLP_CUDA
#include "ranks/tilemlp_nccl.h"

#include <sched.h>
#include <string.h>

/* A launcher may show each rank only its own card, so cards are told apart by their UUIDs. */
static inline bool any_share_a_card(MPI_Comm host, int device) {
  struct cudaDeviceProp card;
  const cudaError_t error = cudaGetDeviceProperties(&card, device);
  if (error != cudaSuccess) abort_ranks("CUDA", cudaGetErrorString(error));
  cudaUUID_t *cards = calloc((size_t)ranks_in(host), sizeof *cards);
  if (!cards) abort_ranks("calloc", "out of memory");
  MPI_Allgather(&card.uuid, sizeof *cards, MPI_BYTE, cards, sizeof *cards, MPI_BYTE, host);
  bool shared = false;
  for (int i = 0; i < ranks_in(host); i++) {
    for (int j = 0; j < i; j++) shared |= memcmp(&cards[i], &cards[j], sizeof *cards) == 0;
  }
  free(cards);
  return shared;
}

/* Returns whether ranks have to share a GPU. NCCL allows that only if it takes them for different
 * hosts, and then it talks over sockets: right, but slow. */
static inline bool start_ranks(void) {
  MPI_Init(NULL, NULL);
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  int devices = 0;
  cudaError_t error = cudaGetDeviceCount(&devices);
  if (error == cudaSuccess) error = cudaSetDevice(rank_in(host) % devices);
  if (error != cudaSuccess) abort_ranks("CUDA", cudaGetErrorString(error));

  const bool shared = any_share_a_card(host, rank_in(host) % devices);
  const bool one_host = ranks_in(host) == ranks_in(MPI_COMM_WORLD);
  MPI_Comm_free(&host);
  if (!shared) return false;
  char name[32];
  (void)snprintf(name, sizeof name, "tilemlp-rank-%d", rank_in(MPI_COMM_WORLD));
  setenv("NCCL_HOSTID", name, 1);
  if (one_host) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (one_host) setenv("NCCL_IB_DISABLE", "1", 0);
  return true;
}

static inline tilemlp_communicator connect_ranks(MPI_Comm members) {
  ncclUniqueId id = {{0}};
  ncclResult_t result = rank_in(members) == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
  if (result != ncclSuccess) abort_ranks("NCCL", ncclGetErrorString(result));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, members);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = NULL;
  result = ncclCommInitRankConfig(&comm, ranks_in(members), id, rank_in(members), &config);
  if (result == ncclSuccess) result = ncclInProgress; /* only polling tells when it is ready */
  while (result == ncclInProgress && ncclCommGetAsyncError(comm, &result) == ncclSuccess) {
    sched_yield();
  }
  if (result != ncclSuccess) abort_ranks(ncclGetErrorString(result), ncclGetLastError(comm));

  tilemlp_communicator communicator;
  const tilemlp_status status = tilemlp_nccl_communicator(comm, &communicator);
  if (status.code != TILEMLP_OK) abort_ranks("NCCL", status.message);
  return communicator;
}

/* Waits for no other rank, so it also serves after a timeout. */
static inline void disconnect_ranks(tilemlp_communicator communicator) {
  ncclCommAbort(communicator.state);
}
#else
#include "ranks/tilemlp_mpi.h"

static inline bool start_ranks(void) {
  MPI_Init(NULL, NULL);
  return false;
}

static inline tilemlp_communicator connect_ranks(MPI_Comm members) {
  tilemlp_communicator communicator;
  const tilemlp_status status = tilemlp_mpi_communicator(members, &communicator);
  if (status.code != TILEMLP_OK) abort_ranks("MPI", status.message);
  return communicator;
}

static inline void disconnect_ranks(tilemlp_communicator communicator) { (void)communicator; }
#endif

#endif
