"""Tests under strain: limits, leaks, interrupts, threads and processes."""
