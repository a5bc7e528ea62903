-- The block of model.h. Any other sharding works too: make SET=sharding=tensor
return {
  name = "byte_mlp",
  hidden = 128,
  intermediate = 384,
  dtype = "fp32",
  activation = "silu",
  sharding = "fsdp",
}
