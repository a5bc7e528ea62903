/* The activation and its derivative on a warp's 16 tokens by 16 units: from sums of codes to codes.
 * fp8/recipe.h says what the scales are. */
#pragma once

#include "cuda/sm90/fp8/table.cuh"

namespace {

/* Among a token's four threads: one half of the word of each of two others. */
DEVICE uint32_t regroup(uint32_t word, int low_from, int high_from, bool high_halves) {
  return __byte_perm(__shfl_sync(~0U, word, low_from, 4), __shfl_sync(~0U, word, high_from, 4),
                     high_halves ? 0x7632 : 0x5410);
}

/* Of 8 units, thread c has 2c and 2c + 1. But where G and U come in pairs it has c and c + 4, so dA
 * moves there and A moves back. */
DEVICE uint32_t to_paired_units(uint32_t word) {
  const int c = ptx::lane() % 4;
  return LAYER_PAIRED ? regroup(word, c / 2, 2 + (c / 2), c % 2) : word;
}

DEVICE uint32_t from_paired_units(uint32_t word) {
  const int c = ptx::lane() % 4;
  return LAYER_PAIRED ? regroup(word, c % 2 * 2, (c % 2 * 2) + 1, c / 2) : word;
}

/* The two quads that hold G and U, or dG and dU, for 8 units. */
struct PreQuads {
  Quad quads[kSides];

  /* Which fragment quad `n` of the slice's units 8 * `half` on is in, and which group of it. */
  static DEVICE int side(int half, int n) { return LAYER_PAIRED ? half : n; }
  static DEVICE int group(int half, int n) { return LAYER_PAIRED ? n : half; }

  DEVICE float &of(int which, int token, int unit) {
    return LAYER_PAIRED ? quads[unit % kSides].values[token][which]
                        : quads[which % kSides].values[token][unit];
  }

  static DEVICE PreQuads scaled(const uint4 (&pre)[kSides], int half, const SliceScales &scales) {
#if !LAYER_ADAPTER
    const float2 tokens = scales.of_tokens(Table::kTokenProject);
#endif
    PreQuads result;
#pragma unroll
    for (int n = 0; n < kSides; n++) {
      const int s = side(half, n);
      const int g = group(half, n);
      const Quad sums = g ? Quad::of(pre[s].z, pre[s].w) : Quad::of(pre[s].x, pre[s].y);
#if LAYER_ADAPTER
      result.quads[n] = sums; /* which were scaled before the adapters' terms were added */
#else
      result.quads[n] =
          sums.times_tokens(tokens).times_columns(scales.of_columns(Table::kProject, s, g));
#endif
      if (LAYER_BIAS) result.quads[n] = result.quads[n].plus_columns(scales.biases(s, g));
    }
    return result;
  }
};

/* A slice's results, as encoded quads. Each half is 8 of its units. */
struct Codes {
  uint32_t value[2], pre_grad[kSides][2];

  DEVICE void set_value(int half, const Quad &quad, const SliceScales &scales) {
    const Quad scaled = quad.times_tokens(scales.of_tokens(Table::kTokenValueCast));
    value[half] = from_paired_units(scaled.times_columns(scales.of_values(half)).encode());
  }

  DEVICE void activate(int half, const uint4 (&pre)[kSides], const SliceScales &scales) {
    PreQuads in = PreQuads::scaled(pre, half, scales);
    Quad quad;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      quad.values[i / 2][i % 2] = activation(in.of(0, i / 2, i % 2), in.of(1, i / 2, i % 2));
    }
    set_value(half, quad, scales);
  }

  DEVICE void activate_grad(int half, const uint4 (&pre)[kSides], uint4 value_grad,
                            const SliceScales &scales) {
    PreQuads in = PreQuads::scaled(pre, half, scales);
    const Quad grad = Quad::of(to_paired_units(half ? value_grad.z : value_grad.x),
                               to_paired_units(half ? value_grad.w : value_grad.y))
                          .times_tokens(scales.of_tokens(Table::kTokenPreGradCast));
    Quad quad;
    PreQuads out;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = i / 2;
      const int unit = i % 2;
      float gate_grad;
      activation_grad(in.of(0, token, unit), in.of(1, token, unit), grad.values[token][unit],
                      &quad.values[token][unit], &gate_grad, &out.of(1, token, unit));
      if (kSides == 2) out.of(0, token, unit) = gate_grad;
    }
    set_value(half, quad, scales);
#pragma unroll
    for (int n = 0; n < kSides; n++) {
      const int s = PreQuads::side(half, n);
      const int g = PreQuads::group(half, n);
      pre_grad[s][g] =
          out.quads[n].times_columns(scales.of_columns(Table::kPreGradCast, s, g)).encode();
    }
  }
};

} // namespace
