"""Numba programs written with no thought for differentiation: never edit one to make it pass."""

from . import acceptance, own, published

PROGRAMS = acceptance.PROGRAMS + own.PROGRAMS + published.PROGRAMS
