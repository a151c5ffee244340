"""The public transforms. Each records its function once (`core`), and sweeps the tape (`sweep`).

Start with `derivatives`. Stored pickles name the modules that define public functions, and
`transformed`, so those keep their paths. `custom`, `solvers`, `checkpoints` and `parallel` record
blocks that call the user's code, `batches` serves `vmap`, and `symbolic` has the transforms as
`jit` traces them.
"""
