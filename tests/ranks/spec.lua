-- The layer that programs.mk varies. Neither size divides by 3 or 8 ranks into aligned parts.
return {
  name = "plain",
  hidden = 20,
  intermediate = 53,
  dtype = "fp32",
  activation = "silu",
  sharding = "fsdp",
}
