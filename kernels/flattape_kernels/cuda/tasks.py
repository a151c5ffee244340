"""Describes the tables from which `replay.cu` runs a plan. All their entries are int64.

There are two arenas of floats. The SHARED one has what no lane changes. The LANED one has each
float once for each lane, side by side, so that a warp's loads coalesce. A *place* is `offset <<
REGION_BITS | region`. The region is an arena; or CELL, for a cell of the thread's own; or VIEW, for
a record in `table` of some rows' width, their stride and their places.

    steps[s]   its first task and its extent; a last row closes the table
    tasks[t]   a code, the result's place, and x, y and z

For each entry of its extent, one thread does all the tasks of a step, and so computes that entry
of their results. An elementwise task has the code of its node, and the places of its operands.
The others are listed below. Their z points to parameters in `table`.
"""

SHARED, LANED, CELL, VIEW = range(4)
REGION_BITS = 2
N_CELLS = 32
UNUSED = CELL  # as an operand: it is never out of bounds, and costs no load

ADDING, ADDING_IN_ORDER, PEAKING = range(3)  # how terms are combined
(
    OVERLAY,  # how, n, and n times: the place of terms, their first entry, and their number
    TERM_LISTS,  # how, and for each entry where in `table` the places of its terms begin
    FOLD,  # how, width, m: each row of x is combined into m entries
    PRODUCT,  # rows, inner, columns, flags
    MEND,  # those of PRODUCT; it redoes the entries that BLAS has left NaN where zero should win
    GATHER,  # width, number of rows of x; y has the indices
    SCATTER,  # width, number of indices in y
    ADD_RUNS,  # width, number of indices in y, the place of their order, two strides
    HEADS,  # those of ADD_RUNS without the strides; it reads the totals left in x
) = range(-9, 0)
