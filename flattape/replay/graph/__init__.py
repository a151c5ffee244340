"""Holds a traced graph, and transforms it.

Start with `graph`, then `passes` and `batching`. The loops are in `flattape_kernels.cpu.replay`.
"""
