"""Kernels that rewrite and run graphs. Start with `graph`."""
