"""Turns expressions in the language of the op table into functions for compiled code."""

import ast
import hashlib
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.extending import _Intrinsic
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from flattape.native.llvm import emitting, markers, special
from flattape.native.llvm.emitting import DOUBLE
from flattape.native.llvm.writer import Writer
from flattape.ops.op import parse
from flattape.ops.table import BY_NAME


def formula(expression: str, names: Sequence[str]) -> _Intrinsic:
    """Return an intrinsic that evaluates `expression` on one tuple, the values of `names`."""
    tree = parse(expression)
    is_test = isinstance(tree, ast.Compare | ast.BoolOp)
    symbol = "ft.formula." + hashlib.sha256(repr((expression, names)).encode()).hexdigest()[:16]

    def emit(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]
    ) -> Value:
        if symbol not in builder.module.globals:
            text = _definition(symbol, tree, names, "i1" if is_test else "double")
            text = (markers.declared if context.target_name == emitting.TARGET else markers.reveal)(
                text
            )
            context.active_code_library.add_llvm_module(llvm.parse_assembly(text))
        numbers = [
            context.cast(builder, builder.extract_value(args[0], i), numba_type, types.float64)
            for i, numba_type in enumerate(signature.args[0])
        ]
        return emitting.call(builder, symbol, ir.IntType(1) if is_test else DOUBLE, *numbers)

    @intrinsic
    def evaluate(
        typing_context: Context, numbers: types.BaseTuple
    ) -> tuple[Signature, Callable[..., Value]]:
        return (types.boolean if is_test else types.float64)(numbers), emit

    return evaluate


def provide_symbols(expression: str) -> None:
    """Define the symbols of the special functions that an expression calls.

    Do this on import: a function that Numba loads from its own cache may need them.
    """
    for part in ast.walk(parse(expression)):
        if isinstance(part, ast.Call) and isinstance(part.func, ast.Name):
            op = BY_NAME[part.func.id]
            provide_symbols(op.formula) if op.formula else special.provide(op.llvm[0])


def _definition(symbol: str, tree: ast.expr, names: Sequence[str], result: str) -> str:
    """Return the IR of a function that computes `tree`, with the LLVM type `result`."""
    out = Writer(0)
    value = out.printer.expression(tree, {name: f"%{name}" for name in names})
    parameters = ", ".join(f"double %{name}" for name in names)
    header = f"define weak_odr {result} @{symbol}({parameters}) alwaysinline {{"
    return "\n".join([header, *out.lines, f"ret {result} {value}", "}"])
