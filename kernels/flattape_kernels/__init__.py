"""Loops over plain arrays. Nothing here imports flattape."""
