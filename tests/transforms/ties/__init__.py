"""Tests of the public transforms, solvers, checkpoints and parallel sums."""
