"""Has FSDP2 gather the weights of MLPs as FP8."""
