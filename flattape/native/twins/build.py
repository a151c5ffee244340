"""From an `@njit` function and argument types to the IR of its recording twin."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core import registry, types
from numba.core.runtime import rtsys

from flattape.native.cache.sources import Sources
from flattape.native.frontend import (
    copies,
    hazards,
    target,
)
from flattape.native.frontend.substitutes import (  # noqa: F401 (they register their overloads)
    decompositions,
    factorisations,
    interpolation,
    products,
)
from flattape.native.llvm import (
    ir,
    machine,
    markers,
)
from flattape.native.llvm.convention import forwarder
from flattape.native.llvm.notes import RANDOM, Notes
from flattape.native.rewrite import (
    rewrite,
    tangents,
)
from flattape.native.runtime.inputs import leaves_of
from flattape.native.runtime.word_locations import holds_doubles

_ROOT = "ft.root"


class Taped(NamedTuple):
    text: str  # with the opaque calls still in it
    entry: str
    return_type: Any
    written: frozenset[int]  # the arguments in which handles may be left
    notes: Notes
    nestable: Callable[[], tuple[str, str]]  # a text and an entry that can be rewritten again
    with_tangents: Callable[[], tuple[str, str] | None]  # the same, for the inner level of `hvp`


def taped(function: Any, kinds: Any, index_bytes: tuple[int, ...], sources: Sources) -> Taped:
    """`index_bytes` has each level's index width, innermost first, and may end in `CHECKS_NANS`."""
    checks_nans = index_bytes[-1] == markers.CHECKS_NANS
    widths = index_bytes[:-1] if checks_nans else index_bytes
    with copies.compiling(sources):
        # Calling it from compiled code has Numba fill in defaults and apply explicit signatures.
        root = target.private_jit()(forwarder(target.private_copy(function), len(kinds)))
        root.compile(tuple(map(copies.private_type, kinds)))
    (compiled,) = root.overloads.values()
    notes, entry, written = compiled.library.notes, _ROOT, frozenset[int]()
    text = _linked(compiled.library, compiled.fndesc.mangled_name, checks_nans)
    if "random_state()" in text:
        notes.effects.add(RANDOM)
    for level, width in enumerate(widths):
        module = _parsed(text, entry, notes.inner_twins)
        markers.run_passes(module, machine.neutral_machine(), unroll=level == 0)
        markers.close_loops(module, machine.neutral_machine())
        functions = ir.parse(str(module))
        if level == 0:
            written = _written_arguments(functions.functions[entry], kinds)
        rewritten = partial(rewrite.rewrite, functions, entry, width)
        forwards = cache(partial(tangents.with_tangents, functions, entry, width))
        text, entry = rewritten(level == len(widths) - 1)
        notes.inner_twins.clear()
    return_type = copies.with_functions(target.original_of, compiled.signature.return_type)
    return Taped(
        text, entry, return_type, written, notes, cache(partial(rewritten, False)), forwards
    )


def _linked(library: Any, root: str, checks_nans: bool) -> str:
    module = llvm.parse_assembly(library.get_llvm_str())
    module.get_function(root).name = _ROOT
    while missing := [f.name for f in module.functions if _is_unlinked(f)]:  # mutual recursion
        other = target.libraries[missing[0]]
        module.link_in(other._get_module_for_linking(), preserve=True)
        library.notes.update(other.notes)
    module.link_in(llvm.parse_assembly(_runtime_text()))
    text = machine.without_environments(markers.hide(str(module), checks_nans))
    return (
        import_module("flattape.native.rewrite.nan_checks").with_checks(text)
        if checks_nans
        else text
    )


def _parsed(text: str, entry: str, inner_twins: dict[str, str]) -> llvm.ModuleRef:
    module = llvm.parse_assembly(markers.declared(text))
    for name, inner in inner_twins.items():
        module.link_in(_parsed(inner, name, {}))
    machine.keep_only(module, entry)
    return module


def _is_unlinked(function: Any) -> bool:
    return function.is_declaration and function.name in hazards.compiled_names


@cache
def _runtime_text() -> str:
    """Numba's reference counting. It is weak, or linking would drop what is not yet used."""
    text = str(rtsys.library._get_module_for_linking())
    return text.replace("define linkonce_odr ", "define weak_odr ")


def _written_arguments(entry: ir.Function, kinds: Any) -> frozenset[int]:
    """LLVM has worked out which arrays are only read, which spares searching them for handles."""
    context, parameters, found = registry.cpu_target.target_context, entry.parameters[2:], set()
    for position, argument in enumerate(kinds):
        for kind in leaves_of(argument):
            count = len(context.get_arg_packer([kind]).argument_types)
            own, parameters = parameters[:count], parameters[count:]
            if isinstance(kind, types.Array):
                data = own[context.data_model_manager[kind].get_field_position("data")]
                is_safe = not kind.mutable or bool({"readonly", "readnone"} & set(data.attributes))
            else:
                is_safe = isinstance(kind, types.Number)
            if holds_doubles(kind) and not is_safe:
                found.add(position)
    return frozenset(found)
