#include "support/device.h"

#include "support/report.h"

#include <cuda_runtime_api.h>

/* A kernel's fault ruins the process's CUDA context, so nothing after it would mean anything. */
static void require(cudaError_t error) {
  if (error != cudaSuccess) give_up("CUDA: %s", cudaGetErrorString(error));
}

bool device_is_gpu(void) { return true; }

bool device_is_hopper(void) {
  int major = 0;
  require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  return major == 9;
}

int64_t device_free_bytes(void) {
  size_t available = 0, total = 0;
  require(cudaMemGetInfo(&available, &total));
  return (int64_t)available;
}

/* Non-blocking, so that work which strays onto the default stream is not ordered by luck. */
void *device_stream(void) {
  static cudaStream_t stream;
  if (!stream) require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

/* Programs that share a card queue for the driver in cudaMalloc, so most buffers are cut from one
 * allocation, which starts afresh whenever the last of them is freed. */
enum { ARENA_BYTES = 256 << 20 };
static struct {
  void *start;
  int64_t used, buffers;
} arena;

static void *cut_from_arena(int64_t bytes) {
  if (!arena.start) require(cudaMalloc(&arena.start, ARENA_BYTES));
  void *data = (char *)arena.start + arena.used;
  arena.used += (bytes / 256 + 1) * 256;
  ++arena.buffers;
  return data;
}

void *device_allocate(int64_t bytes) {
  if (!under_sanitizer() && arena.used + bytes < ARENA_BYTES) return cut_from_arena(bytes);
  void *data = NULL;
  require(cudaMalloc(&data, bytes ? (size_t)bytes : 1));
  return data;
}

void *device_allocate_zeros(int64_t bytes) {
  void *data = device_allocate(bytes);
  device_fill(data, 0, bytes);
  return data;
}

void device_free(void *data) {
  if ((uintptr_t)data - (uintptr_t)arena.start >= ARENA_BYTES || !arena.start) {
    require(cudaFree(data));
  } else if (--arena.buffers == 0) {
    arena.used = 0;
  }
}

void device_fill(void *data, int byte, int64_t bytes) {
  require(cudaMemsetAsync(data, byte, (size_t)bytes, device_stream()));
}

/* Pageable memory has been staged by the time that the call returns. */
void device_upload(void *to, const void *from, int64_t bytes) {
  require(cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyHostToDevice, device_stream()));
}

void device_download(void *to, const void *from, int64_t bytes) {
  require(cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDeviceToHost, device_stream()));
  require(cudaStreamSynchronize(device_stream()));
}

void device_begin_capture(void) {
  require(cudaStreamBeginCapture(device_stream(), cudaStreamCaptureModeGlobal));
}

void *device_end_capture(void) {
  cudaGraph_t graph = NULL;
  cudaGraphExec_t executable = NULL;
  if (cudaStreamEndCapture(device_stream(), &graph) != cudaSuccess) {
    cudaGetLastError(); /* or the next launch would take the blame */
    return NULL;
  }
  require(cudaGraphInstantiate(&executable, graph, 0));
  require(cudaGraphDestroy(graph));
  return executable;
}

void device_replay(void *graph) { require(cudaGraphLaunch(graph, device_stream())); }

void device_free_graph(void *graph) { require(cudaGraphExecDestroy(graph)); }
