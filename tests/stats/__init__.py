"""Tests of the fused log-densities, in Python and in compiled code."""
