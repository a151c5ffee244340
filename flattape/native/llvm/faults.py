"""Says why a twin gave up. Compiled code leaves numbers in the header, which are explained here.

A number is a hash of its meaning, so it is the same in the process that loads a cached twin.
"""

import hashlib
import re
from typing import Any, NamedTuple

from flattape.errors import ON_PURPOSE, FlattapeError, LostDerivativeError, NoRuleError, describe

FAILED = -1  # a request to Python ended in an exception


class Reason(NamedTuple):
    """The error that a fault stands for: its class, and the two parts of its message."""

    cls: type[FlattapeError]
    cause: str
    fix: str


Meaning = Reason | tuple[str, int] | str  # a fault's reason, a file and a line, or a name
meanings: dict[int, Any] = {}  # each is a `Meaning`; whoever holds the number knows of which type


def code(meaning: Meaning) -> int:
    """Return the number by which compiled code refers to `meaning`, and remember the pair."""
    number = int.from_bytes(hashlib.sha256(repr(meaning).encode()).digest()[:7]) | 1 << 60
    meanings[number] = meaning
    return number


def used_in(text: str) -> dict[int, Meaning]:
    """Return the meanings of the numbers in this IR, which are cached with its machine code."""
    numbers = set(map(int, re.findall(r"\b\d{19}\b", text)))
    return {number: meanings[number] for number in numbers & meanings.keys()}


def lost(cause: str, fix: str) -> int:
    """Return the number of a fault that raises `LostDerivativeError`."""
    return code(Reason(LostDerivativeError, cause, f"{fix}\n{ON_PURPOSE}"))


def no_rule(operation: str, subject: str = "A traced value", fix: str = "") -> int:
    """Return the number of a fault that raises `NoRuleError` for `operation`."""
    cause = f"{subject} reached {operation}, which has no derivative rule in compiled code."
    fix = fix or "Write this step with operations that have one (see docs/numba.md)."
    return code(Reason(NoRuleError, cause, f"{fix}\n{ON_PURPOSE}"))


def error(fault: int, line: int, function_name: str) -> FlattapeError:
    """Build the exception for the numbers of a fault and a line that a twin left in its header."""
    cls, cause, fix = meanings[fault]
    return cls(describe(f"In {function_name}: {cause}", fix, meanings.get(line)))
