"""Labels the comparisons and steps of unoptimised IR at which a tie is the user's concern.

A label is a suffix of a marker's name, so it survives inlining and unrolling, and reaches every
level of nesting. The markers in flattape's own partials, kernels and densities have none.
"""

import re
from itertools import count

from flattape.native.llvm.markers import LINE, POWER, STATEMENT
from flattape.ops.llvm_printer import COMPARE, RULE

_DEFINITION = re.compile(r'^define [^@\n]*@"?([^"(]+).*?^}$', re.M | re.S)
_EVENT = re.compile(
    rf"@(?:{re.escape(LINE)}|{re.escape(STATEMENT)})\(i64 (?P<line>\d+)\)"
    rf"|@(?P<marker>{re.escape(COMPARE)}\w+|{re.escape(RULE)}\w+|llvm\.pow\.f64)"
    r"(?=\((?P<is_check>.*\n  br i1 .*!prof)?)"  # Numba's checks for errors are unlikely branches
    r'|@"?(?P<callee>_Z[^"(]+)'
)
_NUMBAS, _GENERATED = "_ZN5numba", "_ZN13_3cdynamic_3e"
# Of the substitutes, only the length of a vector has a tie that its caller would have too.
_SILENT = re.compile(
    r"ft\.formula|_ZN16flattape_kernels"
    r"|_ZN8flattape(5stats|6native3api9densities|6native8frontend(?!11substitutes8products))"
)
_LOGGED_RULES = (RULE + "sign", RULE + "copysign", RULE + "heaviside")


def labelled(text: str) -> str:
    """Return IR, whose comparisons are markers already, with labels on the markers that count.

    A comparison's label has a number of its own, and that of the user's line or else 0. The lines
    of Numba's own functions stay 0, and an array expression has that of its caller.
    """
    sources = {match[1]: match[0] for match in _DEFINITION.finditer(text)}
    pending = [x for x in sources if not (x.startswith((_NUMBAS, _GENERATED)) or _SILENT.match(x))]
    lines, numbers, done = dict.fromkeys(pending, "0"), count(1), dict[str, str]()
    line = "0"  # the last that was marked in the function at hand

    def label(match: re.Match[str]) -> str:
        nonlocal line
        line, marker, callee = match["line"] or line, match["marker"], match["callee"]
        if callee in sources and callee not in lines and not _SILENT.match(callee):
            lines[callee] = line if callee.startswith(_GENERATED) else "0"
            pending.append(callee)
        if not marker or (match["is_check"] and marker.startswith(COMPARE)):
            return match[0]
        if marker.startswith(COMPARE) or marker in _LOGGED_RULES:
            return f"@{marker}-{next(numbers)}-{line}"
        return f"@{marker if marker.startswith(RULE) else POWER}-0-0"  # equal steps may still merge

    for name in pending:
        line = lines[name]
        done[name] = _EVENT.sub(label, sources[name])
    return _DEFINITION.sub(lambda match: done.get(match[1], match[0]), text)
