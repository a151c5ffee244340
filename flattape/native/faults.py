"""Why a twin gave up. Compiled code leaves small numbers in the header; their meanings are here."""

from typing import NamedTuple

from flattape.errors import ON_PURPOSE, FlattapeError, LostDerivativeError, NoRuleError, describe

NO_ROOM = -1  # the tape could not grow


class Reason(NamedTuple):
    kind: type[FlattapeError]
    cause: str
    fix: str


# Both are numbered from 1, in the order of insertion.
_reasons: dict[Reason, int] = {}
_lines: dict[tuple[str, int], int] = {}


def lost(cause: str, fix: str) -> int:
    return _reasons.setdefault(Reason(LostDerivativeError, cause, fix), len(_reasons) + 1)


def no_rule(operation: str, subject: str = "A traced value", fix: str = "") -> int:
    cause = f"{subject} reached {operation}, which has no derivative rule in compiled code."
    fix = fix or "Write this step with loops and elementwise functions (see docs/operations.md)."
    return _reasons.setdefault(Reason(NoRuleError, cause, fix), len(_reasons) + 1)


def line(filename: str, number: int) -> int:
    return _lines.setdefault((filename, number), len(_lines) + 1)


def error(fault: int, line_code: int, function_name: str) -> FlattapeError:
    kind, cause, fix = list(_reasons)[fault - 1]
    place = list(_lines)[line_code - 1] if line_code else None
    return kind(describe(f"In {function_name}: {cause}", f"{fix}\n{ON_PURPOSE}", place))
