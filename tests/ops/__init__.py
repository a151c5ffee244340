"""Tests of the op table: every row on every path, and the conventions at kinks."""
