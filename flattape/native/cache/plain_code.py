"""Takes the fingerprint of Numba's own optimised code, which holds every value that it has frozen.

Names, and all else that differs between two compilations of the same thing, are left out.
"""

import hashlib
import re
from typing import NamedTuple

from numba.core.codegen import CodeLibrary

from flattape.native.llvm import ir

_NAME = r'@("[^"]*"|[-\w.$]+)'
_GLOBAL = re.compile(rf'c"[^"]*"|{_NAME}')  # the first choice skips an array's bytes
_VARIABLE = re.compile(rf"^{_NAME} = (?:\w+ )*?(?:constant|global) (.*)$", re.M)
_WRAPPERS = ("_ZN7cpython", "cfunc.")
_NUMBERED = re.compile(r" #\d+|, !\w+ !\d+")
# The order of counts depends on the hashes of strings, and a pickle's length on names.
_LEFT_OUT = ("NRT_incref", "NRT_decref", "numba_unpickle")


class Fingerprint(NamedTuple):
    """Stands for a library's code. The addresses that it holds are apart, in their order of use."""

    digest: str
    addresses: list[str]


def fingerprint(library: CodeLibrary) -> Fingerprint:
    """Return the fingerprint of a library's functions, and of the constants that they refer to."""
    module = ir.parse(str(library._get_module_for_linking()))  # Numba's disk cache keeps that too
    variables = {name.strip('"'): value for name, value in _VARIABLE.findall(module.preamble)}
    names = [name for name in module.functions if not name.startswith(_WRAPPERS)]
    addresses: list[str] = []
    contents: dict[str, str] = {}

    def meaning(match: re.Match[str]) -> str:
        name = (match[1] or "").strip('"')
        if name in names:
            return f"@{names.index(name)}"
        if name not in variables:
            return "@" if "_ZN" in name else match[0]
        if name not in contents:
            contents[name] = "@"
            if name.startswith("numba.dynamic.globals"):
                addresses.append(variables[name])
            elif not (name.startswith(".const.pickle") or "_ZN" in name):  # those are for errors
                contents[name] = _digest(_GLOBAL.sub(meaning, variables[name]))
        return contents[name]

    lines = []
    for name in names:
        instructions = [
            i for i in module.functions[name].instructions() if i.callee not in _LEFT_OUT
        ]
        lines += [_GLOBAL.sub(meaning, _NUMBERED.sub("", i.text)) for i in instructions]
    return Fingerprint(_digest("\n".join(lines)), addresses)


def is_mutual(library: CodeLibrary) -> bool:
    """Say whether a library holds a call in a mutual recursion, which is linked at run time."""
    variables = library._get_module_for_linking().global_variables
    return any(variable.name.startswith(".numba.unresolved") for variable in variables)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
