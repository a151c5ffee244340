"""The op table: every scalar derivative rule, declared once.

Scalar Python, NumPy, LLVM and CUDA code are all printed from these rows. Partials call only other
rows, so every order of derivative exists. Each is written in the form that stays accurate in the
tails. A row that a partial calls needs `llvm` or `formula`. Start with `op.Op`, then `elementary`.
"""

from flattape.ops import bessel, elementary, exponential, gamma, incomplete, losses, normal

OPS = [
    op
    for family in (elementary, exponential, losses, normal, gamma, incomplete, bessel)
    for op in family.ROWS
]
BY_NAME = {op.name: op for op in OPS}
BY_FUNCTION = {function: op for op in OPS for function in op.functions}
BY_LLVM = {symbol: op for op in OPS for symbol in op.llvm}
