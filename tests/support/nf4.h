/* Random NF4 weights in bitsandbytes' layout, and their values. */
#ifndef TESTS_NF4_H
#define TESTS_NF4_H

#include "support/buffer.h"
#include "tilemlp_adapters.h"

enum { ABSMAX, NESTED_ABSMAX, NESTED_CODE, OFFSET, NF4_PARTS };

typedef struct nf4_weight {
  uint8_t *codes; /* NULL for a weight that is not NF4 */
  void *parts[NF4_PARTS];
  int64_t bytes[NF4_PARTS]; /* without double quantisation, only ABSMAX has any */
} nf4_weight;

/* Its values have about this deviation. tests/golden/adapters.py draws the same. */
nf4_weight nf4_draw(int64_t count, double deviation, bool nested, uint64_t stream);
void nf4_free(nf4_weight *weight);

/* Before it is rounded to the layer's type. */
float nf4_value(const nf4_weight *weight, int64_t index);

/* Puts the scales in `parts`, on the device. */
tilemlp_nf4_scales nf4_upload(const nf4_weight *weight, buffer *parts);

#endif
