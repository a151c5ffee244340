"""Tests of unchanged Python, libraries and pandas data under the bytecode rewrite."""
