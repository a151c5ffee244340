"""Defines the traced values, `Var` and `Array`, and opens them as operands.

Start with `var` and `array`, then `dispatch`, which holds the table of rules, and `operands`, which
has the steps that all rules share. `stand_in` has `Real` and the other types that rules work with.
"""
