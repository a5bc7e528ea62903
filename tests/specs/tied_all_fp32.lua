-- One weight under three names.
return {
  name = "tied_all_fp32",
  hidden = 33,
  intermediate = 65,
  dtype = "fp32",
  activation = "relu2",
  bias = true,
  ties = { gate = "up", down = "up" },
}
