"""Lists CPython's instructions that need no hook, and spells those that differ by version."""

import sys
from collections.abc import Callable
from typing import Any

from bytecode import BinaryOp, Instr, Label, SetLineno, TryBegin, TryEnd

Item = Instr | Label | TryBegin | TryEnd | SetLineno  # an entry of a `Bytecode`
# What a rule emits: an instruction's name and argument, or a place to jump to.
Step = tuple[str] | tuple[str, Any] | Label

_VERSION = sys.version_info[:2]
IS_KNOWN_VERSION = _VERSION <= (3, 15)
NULL_COMES_FIRST = _VERSION < (3, 13)  # beneath the callable, and not on top of it
KEYWORDS_ALWAYS_PUSHED = _VERSION >= (3, 14)  # in f(*args), as NULL if there are none
TESTS_CONVERT = _VERSION < (3, 13)  # later, TO_BOOL comes before a conditional jump
CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_JUMP_IF = "POP_JUMP_FORWARD_IF" if _VERSION == (3, 11) else "POP_JUMP_IF"
LOAD_CHECKED = "LOAD_FAST" if _VERSION == (3, 11) else "LOAD_FAST_CHECK"

# These instructions never look inside a value. One that is neither here nor has a hook stops the
# rewrite: skipping it could be silently wrong.
_INERT = """
    BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING
    BUILD_TEMPLATE BUILD_TUPLE CALL_INTRINSIC_2 CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COPY
    COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_NAME END_FOR END_SEND
    FOR_ITER GET_LEN IMPORT_FROM IMPORT_NAME IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
    JUMP_FORWARD LIST_APPEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLASSDEREF
    LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR
    LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST
    LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS LOAD_NAME
    LOAD_SMALL_INT MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE NOP
    NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_TOP PREP_RERAISE_STAR PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST
    RETURN_GENERATOR RETURN_VALUE SEND SETUP_ANNOTATIONS SET_ADD SET_FUNCTION_ATTRIBUTE STORE_DEREF
    STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_GLOBAL STORE_NAME SWAP
    WITH_EXCEPT_START YIELD_VALUE
"""
INERT = set(_INERT.split())

_SYMBOLS = (
    "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor"  # in CPython's order
)
BINARY_NAMES = [*_SYMBOLS.split(), *(f"i{name}" for name in _SYMBOLS.split())]
SUBSCRIPT = getattr(BinaryOp, "SUBSCR", None)
COMPARISON_NAMES = ["lt", "le", "eq", "ne", "gt", "ge"]
COMPARISON_TO_BOOL = 16


def jump_if(outcome: bool, target: Label) -> Step:
    """Pop a value and jump if its truth is `outcome`. The target must lie ahead."""
    return f"{_JUMP_IF}_{str(outcome).upper()}", target


def jump_unless_none(target: Label) -> Step:
    return f"{_JUMP_IF}_NOT_NONE", target


def load_attribute(name: str) -> Step:
    return "LOAD_ATTR", name if _VERSION == (3, 11) else (False, name)


def load_callable(function: Callable[..., object]) -> list[Step]:
    """Push `function` and a NULL, the two stack entries with which a call begins."""
    steps: list[Step] = [("LOAD_CONST", function), ("PUSH_NULL",)]
    return steps[::-1] if NULL_COMES_FIRST else steps


def make_callable() -> list[Step]:
    """Put a NULL beside the callable on top of the stack, so that a call can begin with it."""
    return [("PUSH_NULL",), ("SWAP", 2)] if NULL_COMES_FIRST else [("PUSH_NULL",)]


def call(count: int) -> list[Step]:
    """Call the callable that lies beneath the top `count` values, with them as its arguments."""
    return [("PRECALL", count), ("CALL", count)] if _VERSION == (3, 11) else [("CALL", count)]


def apply(function: Callable[..., object], count: int) -> list[Step]:
    """Replace the top `count` values with `function` of them. The first is passed as `self`."""
    sink: list[Step] = [("SWAP", depth) for depth in range(count + 1, 1, -1)]
    return [("LOAD_CONST", function), *sink, *call(count - 1)]
