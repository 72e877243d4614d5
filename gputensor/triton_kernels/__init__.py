"""Every hand-written GPU kernel, one family to a file. Triton and nothing else."""
