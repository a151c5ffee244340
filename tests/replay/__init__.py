"""Tests of `jit`: its guards, its passes, and its plans on the CPU and the GPU."""
