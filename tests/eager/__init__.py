"""Tests of the eager rules for NumPy's and SciPy's functions."""
