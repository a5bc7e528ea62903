/* A file with whole tensors, so that it suits any number of ranks. The first rank reads and writes.
 */
#ifndef EXAMPLE_CHECKPOINT_H
#define EXAMPLE_CHECKPOINT_H

#include "model.h"

#include <errno.h>
#include <unistd.h>

static const char FORMAT[16] = "byte_mlp adam 1";

typedef struct progress {
  int64_t step;
  uint64_t random; /* the state that the next batch is drawn from */
} progress;

typedef struct checkpoint {
  char format[sizeof FORMAT];
  progress progress;
  float weights[WEIGHTS], means[WEIGHTS], squares[WEIGHTS];
} checkpoint;

/* Returns whether the file is there. */
static bool load_checkpoint(checkpoint *whole, const char *path) {
  FILE *file = world_rank() == 0 ? fopen(path, "rb") : NULL;
  if (world_rank() == 0 && !file && errno != ENOENT) die(path, strerror(errno));
  if (file) {
    if (fread(whole, sizeof *whole, 1, file) != 1 || fgetc(file) != EOF ||
        memcmp(whole->format, FORMAT, sizeof FORMAT) != 0) {
      die(path, "is not a whole checkpoint of this model");
    }
    (void)fclose(file);
  }
  MPI_Bcast(whole, sizeof *whole, MPI_BYTE, 0, MPI_COMM_WORLD);
  return whole->format[0] != '\0';
}

/* The new file takes the old one's name only once all of it is on the disk. */
static void replace_file(const char *path, const void *data, size_t bytes) {
  const size_t name_bytes = strlen(path) + sizeof ".new";
  char *aside = host_zeros((int64_t)name_bytes);
  (void)snprintf(aside, name_bytes, "%s.new", path);
  FILE *file = fopen(aside, "wb");
  if (!file || fwrite(data, bytes, 1, file) != 1 || fflush(file) != 0 || fsync(fileno(file)) != 0 ||
      fclose(file) != 0 || rename(aside, path) != 0) {
    const int cause = errno;
    (void)unlink(aside);
    die(aside, strerror(cause));
  }
  free(aside);
}

/* Each rank passes its own elements and zeros elsewhere, so their sum is the whole. */
static void save_checkpoint(checkpoint *own, const char *path) {
  float *arrays[] = {own->weights, own->means, own->squares};
  for (int i = 0; i < 3; i++) {
    MPI_Allreduce(MPI_IN_PLACE, arrays[i], WEIGHTS, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  memcpy(own->format, FORMAT, sizeof FORMAT);
  if (world_rank() == 0) replace_file(path, own, sizeof *own);
}

#endif
