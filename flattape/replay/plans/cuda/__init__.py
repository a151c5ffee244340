"""Runs plans on a GPU. One kernel reads any plan from tables, so no function is compiled.

Start with `flattape_kernels.cuda.tasks`, then `lowering` and `plan`.
"""
