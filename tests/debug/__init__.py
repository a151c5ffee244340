"""Tests of `check_grad`, `debug_nans` and `explain`."""
