"""From a Triton kernel to a checked cubin. Nothing here needs a GPU."""
