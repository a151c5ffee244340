"""Why a twin gave up. Compiled code leaves numbers in the header; their meanings are here.

A number is a hash of its meaning, so it is the same in the process that loads a cached twin.
"""

import hashlib
import re
from typing import Any, NamedTuple

from flattape.errors import ON_PURPOSE, FlattapeError, LostDerivativeError, NoRuleError, describe

FAILED = -1  # a request to Python ended in an exception


class Reason(NamedTuple):
    kind: type[FlattapeError]
    cause: str
    fix: str


meanings: dict[int, Any] = {}  # reasons, pairs of a file and a line, and names of functions


def code(meaning: Reason | tuple[str, int] | str) -> int:
    number = int.from_bytes(hashlib.sha256(repr(meaning).encode()).digest()[:7]) | 1 << 60
    meanings[number] = meaning
    return number


def used_in(text: str) -> dict[int, Any]:
    numbers = set(map(int, re.findall(r"\b\d{19}\b", text)))
    return {number: meanings[number] for number in numbers & meanings.keys()}


def lost(cause: str, fix: str) -> int:
    return code(Reason(LostDerivativeError, cause, f"{fix}\n{ON_PURPOSE}"))


def no_rule(operation: str, subject: str = "A traced value", fix: str = "") -> int:
    cause = f"{subject} reached {operation}, which has no derivative rule in compiled code."
    fix = fix or "Write this step with operations that have one (see docs/numba.md)."
    return code(Reason(NoRuleError, cause, f"{fix}\n{ON_PURPOSE}"))


def error(fault: int, line: int, function_name: str) -> FlattapeError:
    kind, cause, fix = meanings[fault]
    return kind(describe(f"In {function_name}: {cause}", fix, meanings.get(line)))
