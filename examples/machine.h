/* Where the example's CPU and GPU builds differ: memory, and how the ranks connect. */
#ifndef EXAMPLE_MACHINE_H
#define EXAMPLE_MACHINE_H

#include "ranks/tilemlp_ranks.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Noreturn void die(const char *what, const char *why) {
  (void)fprintf(stderr, "trainer: %s: %s\n", what, why);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  abort();
}

static void check(tilemlp_status status) {
  if (status.code != TILEMLP_OK) die("tilemlp", status.message);
}

static void *host_zeros(int64_t bytes) {
  void *memory = calloc((size_t)bytes + 1, 1);
  if (!memory) die("calloc", "out of memory");
  return memory;
}

static int world_rank(void) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

#ifdef USE_CUDA
#include "ranks/tilemlp_nccl.h"

static void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) die("CUDA", cudaGetErrorString(error));
}

static void *device_memory(int64_t bytes) {
  void *memory = NULL;
  check_cuda(cudaMalloc(&memory, (size_t)bytes + 1));
  check_cuda(cudaMemset(memory, 0, (size_t)bytes));
  return memory;
}

/* On the default stream, like the rest of the model, so it is ordered with the MLPs. */
static void copy(void *to, const void *from, int64_t floats) {
  if (floats) check_cuda(cudaMemcpy(to, from, (size_t)floats * sizeof(float), cudaMemcpyDefault));
}

/* A launcher may show each rank only its own card, so cards are told apart by their UUIDs. */
static bool any_share_a_card(int device, int ranks) {
  struct cudaDeviceProp card;
  check_cuda(cudaGetDeviceProperties(&card, device));
  cudaUUID_t *cards = host_zeros(ranks * (int64_t)sizeof *cards);
  MPI_Allgather(&card.uuid, sizeof *cards, MPI_BYTE, cards, sizeof *cards, MPI_BYTE,
                MPI_COMM_WORLD);
  bool shared = false;
  for (int i = 0; i < ranks; i++) {
    for (int j = 0; j < i; j++) shared |= memcmp(&cards[i], &cards[j], sizeof *cards) == 0;
  }
  free(cards);
  return shared;
}

/* One GPU a rank, on one host. */
static tilemlp_communicator connect_ranks(void) {
  tilemlp_communicator communicator = {.ranks = 1};
  const int rank = world_rank();
  int ranks = 0, devices = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks == 1) return communicator;
  check_cuda(cudaGetDeviceCount(&devices));
  check_cuda(cudaSetDevice(rank % devices));

  /* NCCL lets ranks share a GPU only if it takes them for different hosts. */
  if (any_share_a_card(rank % devices, ranks)) {
    char host[32];
    (void)snprintf(host, sizeof host, "rank-%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
  }
  ncclUniqueId id;
  ncclComm_t comm = NULL;
  ncclResult_t result = rank == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  if (result == ncclSuccess) result = ncclCommInitRank(&comm, ranks, id, rank);
  if (result != ncclSuccess) die("NCCL", ncclGetErrorString(result));
  check(tilemlp_nccl_communicator(comm, &communicator));
  return communicator;
}

static void disconnect_ranks(tilemlp_communicator communicator) {
  if (communicator.state) ncclCommDestroy(communicator.state);
}
#else
#include "ranks/tilemlp_mpi.h"

static void *device_memory(int64_t bytes) { return host_zeros(bytes); }

static void copy(void *to, const void *from, int64_t floats) {
  if (floats) memcpy(to, from, (size_t)floats * sizeof(float));
}

static tilemlp_communicator connect_ranks(void) {
  tilemlp_communicator communicator;
  check(tilemlp_mpi_communicator(MPI_COMM_WORLD, &communicator));
  return communicator;
}

static void disconnect_ranks(tilemlp_communicator communicator) { (void)communicator; }
#endif

#endif
