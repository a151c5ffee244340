"""Tests of the tape's memory, its segments and its plain sweep."""
