#include "support/variant.h"

#include "support/numbers.h"

#include <math.h>
#include <string.h>

static const double pi = 3.14159265358979323846;
static const double clamp_limit = 3;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static activation_result times_up(double value, double slope, double up) {
  return (activation_result){value * up, slope * up, value};
}

static activation_result swish(double beta, double gate, double up) {
  const double s = sigmoid(beta * gate);
  return times_up(gate * s, s + beta * gate * s * (1 - s), up);
}

static activation_result silu(double gate, double up) { return swish(1, gate, up); }

static activation_result quick_gelu(double gate, double up) { return swish(1.702, gate, up); }

static activation_result gelu(double gate, double up) {
  const double below = erfc(-gate / sqrt(2)) / 2;
  return times_up(gate * below, below + gate * exp(-gate * gate / 2) / sqrt(2 * pi), up);
}

static activation_result gelu_tanh(double gate, double up) {
  const double k = sqrt(2 / pi), c = 0.044715;
  const double t = tanh(k * (gate + c * gate * gate * gate));
  const double inner_slope = k * (1 + 3 * c * gate * gate);
  return times_up(gate * (1 + t) / 2, (1 + t + gate * (1 - t * t) * inner_slope) / 2, up);
}

static activation_result relu(double gate, double up) {
  return gate > 0 ? times_up(gate, 1, up) : times_up(0, 0, up);
}

static activation_result relu2(double gate, double up) {
  return gate > 0 ? times_up(gate * gate, 2 * gate, up) : times_up(0, 0, up);
}

static activation_result clamped(double gate, double up) {
  activation_result result =
      quick_gelu(fmin(gate, clamp_limit), fmax(-clamp_limit, fmin(up, clamp_limit)) + 1);
  if (gate > clamp_limit) result.by_gate = 0;
  if (fabs(up) > clamp_limit) result.by_up = 0;
  return result;
}

static activation_result smooth(double gate, double up) {
  const double t = tanh(gate), s = sigmoid(gate), e = erf(up / 2), d = 2 + up * up;
  const double bell = exp(-gate * gate), bump = log1p(bell);
  return (activation_result){
      t * up + e * bump + s / d,
      (1 - t * t) * up - e * 2 * gate * bell / (1 + bell) + s * (1 - s) / d,
      t + exp(-up * up / 4) / sqrt(pi) * bump - s * 2 * up / (d * d),
  };
}

bool is_clamped(const variant *layer) { return layer->activation == clamped; }

bool near_kink(const variant *layer, double gate, double up) {
  /* Rounding keeps a sign, so at zero only the error of the fp32 sum matters. */
  if (layer->activation == relu) return fabs(gate) < 1e-5;
  const double margin = clamp_limit * unit_roundoff(layer->dtype);
  return is_clamped(layer) &&
         (fabs(gate - clamp_limit) < margin || fabs(fabs(up) - clamp_limit) < margin);
}

#define VARIANT(spec, h, i, type, ...)                                                             \
  {.name = #spec, .hidden = (h), .intermediate = (i), .dtype = TILEMLP_##type, __VA_ARGS__}

static const variant variants[] = {
    VARIANT(swiglu_bf16, 896, 1224, BF16, .activation = silu),
    VARIANT(clamped_bf16, 520, 776, BF16, .activation = clamped, .bias = true,
            .layout = INTERLEAVED, .in_out = true),
    VARIANT(ungated_fp16, 520, 776, FP16, .activation = gelu_tanh, .ungated = true, .bias = true,
            .in_out = true),
    VARIANT(interleaved_fp16, 520, 776, FP16, .activation = quick_gelu, .layout = INTERLEAVED),
    VARIANT(stacked_fp16, 264, 328, FP16, .activation = gelu, .bias = true, .layout = STACKED,
            .output_scale = 0.3),
    VARIANT(stacked_bf16, 72, 200, BF16, .activation = relu, .layout = STACKED, .in_out = true,
            .tile_rows = 64, .keeps_all = true),
    VARIANT(paired_bf16, 264, 328, BF16, .activation = gelu_tanh, .bias = true,
            .layout = INTERLEAVED, .output_scale = 1.5),
    VARIANT(tied_gate_bf16, 72, 200, BF16, .activation = silu, .bias = true, .tie_gate = true),
    VARIANT(tied_down_fp16, 264, 328, FP16, .activation = smooth, .in_out = true, .tie_down = true,
            .output_scale = 0.5),
    VARIANT(tied_all_fp32, 33, 65, FP32, .activation = relu2, .bias = true, .tie_gate = true,
            .tie_down = true),
    VARIANT(swiglu_fp32, 72, 200, FP32, .activation = silu),
    VARIANT(odd_fp32, 33, 65, FP32, .activation = smooth, .bias = true, .layout = INTERLEAVED,
            .in_out = true, .output_scale = -0.7),
    VARIANT(odd_bf16, 33, 65, BF16, .activation = gelu, .bias = true, .layout = STACKED,
            .in_out = true),
    VARIANT(wide_hidden_bf16, 1024, 16, BF16, .activation = silu),
    VARIANT(wide_units_bf16, 16, 1024, BF16, .activation = relu2, .ungated = true),
    VARIANT(swiglu_fp8, 400, 592, BF16, .fp8 = true, .activation = silu),
    VARIANT(stacked_fp8, 272, 336, FP16, .fp8 = true, .activation = gelu, .bias = true,
            .layout = STACKED, .output_scale = 0.3),
    VARIANT(clamped_fp8, 272, 336, BF16, .fp8 = true, .activation = clamped, .bias = true,
            .layout = INTERLEAVED, .in_out = true),
    VARIANT(tied_down_fp8, 144, 208, FP16, .fp8 = true, .activation = quick_gelu, .tie_down = true,
            .output_scale = -0.5),
    VARIANT(tied_gate_fp8, 80, 208, BF16, .fp8 = true, .activation = silu, .bias = true,
            .tie_gate = true, .tile_rows = 64, .keeps_all = true),
    VARIANT(ungated_fp8, 144, 400, BF16, .fp8 = true, .activation = gelu_tanh, .ungated = true,
            .bias = true, .in_out = true),
    VARIANT(experts_bf16, 328, 136, BF16, .activation = silu, .layout = STACKED, .experts = 5,
            .top_k = 2),
    VARIANT(experts_clamped_bf16, 72, 264, BF16, .activation = clamped, .bias = true,
            .layout = INTERLEAVED, .in_out = true, .output_scale = 0.5, .experts = 4, .top_k = 3),
    VARIANT(experts_many_fp16, 16, 16, FP16, .activation = relu2, .ungated = true, .experts = 1024,
            .top_k = 32),
    VARIANT(experts_odd_fp32, 13, 19, FP32, .activation = gelu_tanh, .bias = true, .tie_gate = true,
            .experts = 7, .top_k = 1),
    VARIANT(experts_huge_bf16, 1024, 2056, BF16, .activation = silu, .ungated = true,
            .experts = 1024, .top_k = 32, .huge = true),
    VARIANT(lora_bf16, 264, 392, BF16, .activation = silu, .ranks = {16, 16, 0, 16},
            .fp32_factors = true),
    VARIANT(lora_stacked_fp16, 72, 200, FP16, .activation = gelu, .bias = true, .layout = STACKED,
            .in_out = true, .output_scale = 0.3, .ranks = {0, 0, 88, 24},
            .dropouts = {0, 0, 0.25F, 0.5F}),
    VARIANT(lora_tied_bf16, 40, 72, BF16, .activation = quick_gelu, .tie_gate = true,
            .tie_down = true, .ranks = {0, 32}),
    VARIANT(lora_wide_bf16, 24, 2184, BF16, .activation = silu, .ranks = {8, 8, 0, 8}),
    VARIANT(qlora_bf16, 264, 392, BF16, .activation = silu, .layout = INTERLEAVED, .nf4 = true,
            .ranks = {13, 256, 0, 40}, .dropouts = {0.125F, 0, 0, 0.25F}, .fp32_factors = true),
    VARIANT(qlora_odd_fp32, 33, 65, FP32, .activation = gelu_tanh, .bias = true,
            .layout = INTERLEAVED, .nf4 = true, .ranks = {0, 0, 1, 3},
            .dropouts = {0, 0, 0.5F, 0.25F}),
    VARIANT(lora_fp8, 144, 208, BF16, .fp8 = true, .activation = silu, .ranks = {16, 80, 0, 24},
            .dropouts = {0.125F, 0, 0, 0.25F}, .fp32_factors = true),
    VARIANT(nf4_fp8, 112, 176, BF16, .fp8 = true, .activation = silu, .layout = STACKED,
            .in_out = true, .nf4 = true),
    VARIANT(smollm2_135m, 576, 1536, BF16, .activation = silu),
};

const variant *find_variant(const char *name) {
  for (size_t i = 0; i < sizeof variants / sizeof *variants; ++i) {
    if (strcmp(variants[i].name, name) == 0) return &variants[i];
  }
  return NULL;
}
