"""Parses, writes, optimises and loads LLVM IR.

Start with `ir`, the parser, and `markers`, the calls that keep the optimiser from losing
derivatives. `writer` writes a twin as text, and `machine` turns text into running code.
"""
