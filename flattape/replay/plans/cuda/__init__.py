"""Plans on a GPU. One kernel reads any plan from tables, so nothing is compiled for a function.

Start with `flattape_kernels.cuda.tasks`, then `lowering` and `plan`.
"""
