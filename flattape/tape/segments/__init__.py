"""Segments: ranges of nodes that a sweep takes as a whole, and the table that lists them.

Start with `segment`, which says what a type of segment must do, then `table`. The types are in
`blocks`, `runs` and `repeats`. A new one needs a subclass of `Segment`, and a number in
`flattape_kernels.cpu.segments`.
"""
