"""Compiles an `@njit` function, for given argument types, into the IR of its recording twin."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import registry, types
from numba.core.registry import CPUDispatcher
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
    sites,
)
from flattape.native.llvm.convention import forwarder
from flattape.native.llvm.notes import RANDOM, Notes
from flattape.native.rewrite import (
    pieces,
    rewrite,
    tangents,
)
from flattape.native.runtime.inputs import leaves_of
from flattape.native.runtime.word_locations import holds_doubles

_ROOT = "ft.root"


class TwinIr(NamedTuple):
    """Holds a twin as LLVM IR, and what was learnt about the function while it was made."""

    text: str  # with the markers still in it
    entry: str
    return_type: types.Type
    written: frozenset[int]  # the arguments in which handles may be left
    notes: Notes
    nestable: Callable[[], tuple[str, str]]  # a text and an entry that can be rewritten again
    with_tangents: Callable[[], tuple[str, str] | None]  # the same, for the inner level of `hvp`


def build_ir(
    function: CPUDispatcher,
    numba_types: tuple[types.Type, ...],
    index_bytes: tuple[int, ...],
    sources: Sources,
) -> TwinIr:
    """Compile a function for the private target, and rewrite it once for each level.

    `index_bytes` has each level's index width, innermost first, and may end in `CHECKS_NANS`.
    """
    checks_nans = index_bytes[-1] == markers.CHECKS_NANS
    widths = index_bytes[:-1] if checks_nans else index_bytes
    with copies.compiling(sources):
        # Calling it from compiled code has Numba fill in defaults and apply explicit signatures.
        root = target.private_jit()(forwarder(target.private_copy(function), len(numba_types)))
        root.compile(tuple(map(copies.private_type, numba_types)))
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
            written = _written_arguments(functions.functions[entry], numba_types)
        functions = pieces.split(functions)
        rewritten = partial(rewrite.rewrite, functions, entry, width, sources.key(level))
        forwards = cache(partial(tangents.with_tangents, functions, entry, width))
        text, entry = rewritten(level == len(widths) - 1)
        notes.inner_twins.clear()
    return_type = copies.with_functions(target.original_of, compiled.signature.return_type)
    return TwinIr(
        text, entry, return_type, written, notes, cache(partial(rewritten, False)), forwards
    )


def _linked(library: target.Library, root: str, checks_nans: bool) -> str:
    """Return the unoptimised IR of `root` and all that it calls, made safe to optimise."""
    module = llvm.parse_assembly(library.get_llvm_str())
    module.get_function(root).name = _ROOT
    while missing := [f.name for f in module.functions if _is_unlinked(f)]:  # mutual recursion
        other = target.libraries[missing[0]]
        module.link_in(other._get_module_for_linking(), preserve=True)
        library.notes.update(other.notes)
    module.link_in(llvm.parse_assembly(_runtime_text()))
    text = machine.without_environments(markers.hide(str(module), checks_nans, sites.labelled))
    return (
        import_module("flattape.native.rewrite.nan_checks").with_checks(text)
        if checks_nans
        else text
    )


def _parsed(text: str, entry: str, inner_twins: dict[str, str]) -> llvm.ModuleRef:
    """Parse the IR, link in the twins of the gradients that it takes, and export only `entry`."""
    module = llvm.parse_assembly(markers.declared(text))
    for name, inner in inner_twins.items():
        module.link_in(_parsed(inner, name, {}))
    machine.keep_only(module, entry)
    return module


def _is_unlinked(function: llvm.ValueRef) -> bool:
    return bool(function.is_declaration) and function.name in hazards.compiled_names


@cache
def _runtime_text() -> str:
    """Return the IR of Numba's reference counting, made weak so that linking keeps all of it."""
    text = str(rtsys.library._get_module_for_linking())
    return text.replace("define linkonce_odr ", "define weak_odr ")


def _written_arguments(entry: ir.Function, numba_types: tuple[types.Type, ...]) -> frozenset[int]:
    """Return the positions of the arguments in which the twin may leave handles.

    LLVM has worked out which arrays are only read, which spares searching them.
    """
    context, parameters, found = registry.cpu_target.target_context, entry.parameters[2:], set()
    for position, argument in enumerate(numba_types):
        for leaf in leaves_of(argument):
            count = len(context.get_arg_packer([leaf]).argument_types)
            own, parameters = parameters[:count], parameters[count:]
            if isinstance(leaf, types.Array):
                data = own[context.data_model_manager[leaf].get_field_position("data")]
                is_safe = not leaf.mutable or bool({"readonly", "readnone"} & set(data.attributes))
            else:
                is_safe = isinstance(leaf, types.Number)
            if holds_doubles(leaf) and not is_safe:
                found.add(position)
    return frozenset(found)
