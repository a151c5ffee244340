"""Checks derivatives against differences, and explains how a call runs.

Start with `checking` for `check_grad`, and with `explaining` for `explain`.
"""
