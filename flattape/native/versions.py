"""Checks that Numba is a release whose internals this package has been tested with."""

import re

import numba

from flattape.errors import VersionError, describe

OLDEST, NEWEST = (0, 66), (0, 68)  # as in pyproject.toml


def check_numba() -> None:
    """Raise `VersionError` if the installed Numba is not among the tested releases."""
    release = tuple(map(int, re.findall(r"\d+", numba.__version__)[:2]))
    if not OLDEST <= release <= NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        cause = (
            f"Flattape differentiates @njit code with Numba {oldest} to {newest}, "
            f"but this is Numba {numba.__version__}."
        )
        fix = f'Run: pip install "numba>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}"'
        raise VersionError(describe(cause, fix))
