"""Tests of native recording: `@njit` code, its loops, its refusals and its cache."""
