"""Tracing a function once, and replaying it. Start with `tracing`, then `compiler` and `plan`."""
