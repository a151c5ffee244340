"""Runs unchanged Python on traced values, by rewriting its bytecode.

`bytecode` makes each instruction that could meet a traced value call a hook. `hooks` does that
instruction's work, and for a call may choose one of the `substitutes`. Start with `hooks.calls`.
"""
