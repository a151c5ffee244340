"""Turns IR into a twin that writes the tape.

Start with `rewrite`. `nodes` records each expression tree as one node, which is all that an
ordinary loop needs. To change how a loop is recorded with less tape than that, go to `loops`.
`pieces` first cuts up the functions that are too long for LLVM.
"""
