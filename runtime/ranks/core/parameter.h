/* One physical tensor, whatever names and MLPs it is added under. */
#ifndef TILEMLP_RANKS_PARAMETER_H
#define TILEMLP_RANKS_PARAMETER_H

#include "ranks/core/splitter.h"
#include "ranks/fsdp/fsdp.h"
#include "ranks/transport/digest.h"

typedef struct tilemlp_parameter {
  /* As it was added. */
  char name[TILEMLP_NAME_BYTES];
  const void *values;
  tilemlp_shape shape;
  tilemlp_dtype dtype, grad_dtype; /* the second is TILEMLP_NONE if it is frozen */
  bool distinct;                   /* it is no tie, whatever its address */
  bool of_mlp;                     /* otherwise the trainer has added it as its own */
  tilemlp_slice slice;
  tilemlp_gather_format format;
  const tilemlp_codec *codec;
  tilemlp_contents contents; /* of `values`, unless they are borrowed */

  /* This rank's part. Under `borrow` the three buffers are the trainer's. */
  int32_t group;
  int64_t count, shard_count; /* elements of the slice, and of a padded shard of it */
  void *weights, *grad;
  int8_t *carry;   /* NULL, or what rounding has lost of `grad` */
  bool mlp_carry;  /* an MLP adds to its gradient with a carry */
  uint64_t digest; /* of `weights`, to compare with the copies on other ranks */

  /* This step. */
  int32_t uses[TILEMLP_BACKWARD + 1]; /* running, by pass */
  void *sum;                          /* where its gradient's terms add up, until they leave */
  bool summing;                       /* there are such terms */
  bool delivered;                     /* `grad` holds a reduction */
} tilemlp_parameter;

static inline int64_t tilemlp_whole_count(const tilemlp_parameter *one) {
  return one->shape.rows * one->shape.cols;
}

#endif
