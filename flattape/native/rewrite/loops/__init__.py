"""Records innermost loops with less tape than a node for each expression.

`Body._find_loops` in `flattape.native.rewrite.rewrite` offers each loop to these, and `explain`
shows the size of the tape that results. Start with `pure_loops`, which picks the loops that store
nothing; `register_slopes` writes their quick copy, which carries slopes in registers or keeps a
sum's node open. `repeats` takes the linear loops, such as stencils. `vector_body`, `wide_loads` and
`wide_sums` run four iterations at a time.
"""
