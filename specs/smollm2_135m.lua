-- SmolLM2, 135M.
return {
  name = "smollm2_135m",
  hidden = 576,
  intermediate = 1536,
  activation = "silu",
}
