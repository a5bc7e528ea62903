/* The activation and its derivative on a warp's 16 tokens by 16 units: from sums of codes to codes.
 * fp8/recipe.h says what the scales are. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/sm90/fp8/pieces.cuh"

namespace {

/* The 16 entries of each vector of scales that a slice needs, and its biases, in shared memory. */
struct SliceScales {
  enum : uint8_t {
    kProject = 0, /* these two have a vector for each fragment of G and U */
    kPreGradCast = 2,
    kValueCast = 4,
    kTokenProject,
    kTokenValueCast,
    kTokenPreGradCast,
    kVectors
  };
  static constexpr int kVectorBytes = kAlignment * sizeof(float),
                       kBiasOffset = kVectors * kVectorBytes;
  static constexpr int kBytes = 2 * kBiasOffset;

  /* Where they come from; null where they are not needed. */
  struct Sources {
    const float *vectors[kVectors];
    const Element *biases[kSides];

    static Sources of(const tilemlp_pointwise &out, bool backward) {
      const tilemlp_scales &tokens = out.token_scales;
      const tilemlp_scales &units = out.unit_scales;
      Sources from{};
      for (int side = 0; side < kSides; side++) {
        const int projection = LAYER_PAIRED ? 0 : side;
        const int first = LAYER_PAIRED ? side * kAlignment : 0;
        from.vectors[kProject + side] = units.project[projection] + first;
        if (backward) from.vectors[kPreGradCast + side] = units.pre_grad_cast[projection] + first;
        if (LAYER_BIAS)
          from.biases[side] = static_cast<const Element *>(units.biases[projection]) + first;
      }
      from.vectors[kValueCast] = units.value_cast;
      from.vectors[kTokenProject] = tokens.project[0];
      from.vectors[kTokenValueCast] = tokens.value_cast;
      if (backward) from.vectors[kTokenPreGradCast] = tokens.pre_grad_cast[0];
      return from;
    }
  };

  uint32_t address;

  /* Four lanes fetch each vector. */
  DEVICE void fetch(bool exists, const Sources &from, int token, int unit) const {
    const int lane = ptx::lane();
    const int vector = lane / 4;
    const int col = LAYER_PAIRED ? 2 * unit : unit;
    const int along_units = vector == kValueCast ? unit : col;
    const int first = vector > kValueCast ? token : along_units;
    const float *entries = from.vectors[vector];
    ptx::copy_16_bytes_async_if(exists && entries, address + (16 * lane),
                                entries + first + (lane % 4 * 4));
    if (LAYER_BIAS) {
      ptx::copy_16_bytes_async_if(exists && lane < 2 * kSides, address + kBiasOffset + (16 * lane),
                                  from.biases[lane / 2 % kSides] + col + (lane % 2 * kChunk));
    }
  }

  DEVICE float2 two_apart(int vector, int first, int distance) const {
    const uint32_t from = address + (vector * kVectorBytes) + (4 * first);
    return {__uint_as_float(ptx::load_shared_word(from)),
            __uint_as_float(ptx::load_shared_word(from + (4 * distance)))};
  }

  DEVICE float2 of_tokens(int vector) const { return two_apart(vector, ptx::lane() / 4, kSlab); }

  DEVICE float2 of_columns(int vector, int group) const {
    return ptx::load_shared_floats(address + (vector * kVectorBytes) + (32 * group) +
                                   (ptx::lane() % 4 * 8));
  }

  DEVICE float2 biases(int side, int group) const {
    const uint32_t pair = ptx::load_shared_word(address + kBiasOffset + (32 * side) + (16 * group) +
                                                (ptx::lane() % 4 * 4));
    return {unpack_pair(pair, 0), unpack_pair(pair, 1)};
  }
};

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
    const float2 tokens = scales.of_tokens(SliceScales::kTokenProject);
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
          sums.times_tokens(tokens).times_columns(scales.of_columns(SliceScales::kProject + s, g));
#endif
      if (LAYER_BIAS) result.quads[n] = result.quads[n].plus_columns(scales.biases(s, g));
    }
    return result;
  }
};

DEVICE uint32_t encode_value(const Quad &value, int half, const SliceScales &scales) {
  const float2 units =
      LAYER_PAIRED ? scales.two_apart(SliceScales::kValueCast, (8 * half) + (ptx::lane() % 4), 4)
                   : scales.of_columns(SliceScales::kValueCast, half);
  const float2 tokens = scales.of_tokens(SliceScales::kTokenValueCast);
  return from_paired_units(value.times_tokens(tokens).times_columns(units).encode());
}

/* A slice's results, as encoded quads. */
struct Codes {
  uint32_t value[2], pre_grad[kSides][2];

  static DEVICE Codes activate(const uint4 (&pre)[kSides], const SliceScales &scales) {
    Codes codes{};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      PreQuads in = PreQuads::scaled(pre, half, scales);
      Quad value;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        value.values[i / 2][i % 2] = activation(in.of(0, i / 2, i % 2), in.of(1, i / 2, i % 2));
      }
      codes.value[half] = encode_value(value, half, scales);
    }
    return codes;
  }

  static DEVICE Codes activate_grad(const uint4 (&pre)[kSides], uint4 value_grad,
                                    const SliceScales &scales) {
    Codes codes{};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      PreQuads in = PreQuads::scaled(pre, half, scales);
      const Quad grad = Quad::of(to_paired_units(half ? value_grad.z : value_grad.x),
                                 to_paired_units(half ? value_grad.w : value_grad.y))
                            .times_tokens(scales.of_tokens(SliceScales::kTokenPreGradCast));
      Quad value;
      PreQuads out;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int token = i / 2;
        const int unit = i % 2;
        float gate_grad;
        activation_grad(in.of(0, token, unit), in.of(1, token, unit), grad.values[token][unit],
                        &value.values[token][unit], &gate_grad, &out.of(1, token, unit));
        if (kSides == 2) out.of(0, token, unit) = gate_grad;
      }
      codes.value[half] = encode_value(value, half, scales);
#pragma unroll
      for (int n = 0; n < kSides; n++) {
        const int s = PreQuads::side(half, n);
        const int g = PreQuads::group(half, n);
        const float2 units = scales.of_columns(SliceScales::kPreGradCast + s, g);
        codes.pre_grad[s][g] = out.quads[n].times_columns(units).encode();
      }
    }
    return codes;
  }

  /* Tokens in the padding are summed over too, so they must be zero whatever the activation. */
  DEVICE void store(const tilemlp_pointwise &out, int token, int unit, bool backward) const {
    const int left = static_cast<int>(out.rows) - token - (ptx::lane() / 4);
    const uint32_t real = (left > 0 ? 0x00ff00ffU : 0) | (left > kSlab ? 0xff00ff00U : 0);
    store_pieces(out.value, out.transposed_value, token, unit, value[0] & real, value[1] & real);
#pragma unroll
    for (int side = 0; side < (backward ? kSides : 0); side++) {
      const int projection = LAYER_PAIRED ? 0 : side;
      store_pieces(out.pre_grad[projection], out.transposed_pre_grad[projection], token,
                   first_column(unit, side), pre_grad[side][0] & real, pre_grad[side][1] & real);
    }
  }

  static DEVICE int first_column(int unit, int side) {
    return LAYER_PAIRED ? (2 * unit) + (side * kAlignment) : unit;
  }
};

} // namespace
