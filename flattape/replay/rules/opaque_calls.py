"""Traces the calls that have no rule, by making each once with plain values to see its results.

A call on constants alone gives constants. Any other becomes an opaque step.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import optree

from flattape.eager.values.array import Array
from flattape.eager.values.operands import holds_traced, words_of
from flattape.errors import name_of
from flattape.introspect.changes import ArraySnapshot, Snapshot
from flattape.introspect.objects import ObjectGraph
from flattape.lifting.bytecode.tables import live_tracer, with_tracer
from flattape.lifting.hooks.calls import call_lifted
from flattape.lifting.hooks.views import traced_views
from flattape.native.calls.typed_trees import rebuilt
from flattape.replay.graph.graph import PlainValue
from flattape.replay.outside.templates import Builder, Template
from flattape.replay.refusal import Unreplayable
from flattape.replay.rules.opaque import Flat, Opaque, pack
from flattape.replay.rules.ufuncs import stopped
from flattape.replay.symbols.classify import is_from_numpy_or_scipy, is_python_object
from flattape.replay.symbols.deferred import Deferred
from flattape.replay.symbols.forms import FLOAT64, form_of, forms_of, is_exact
from flattape.replay.symbols.operands import Operand, run_of, symbol_at
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Args, Function, Kwargs, Symbol
from flattape.replay.symbols.tensor import Tensor, from_values, laid_out_like
from flattape.replay.symbols.trace import Trace
from flattape.tape.interrupts import raise_interrupt_behind
from flattape_kernels.cpu.replay import graph as g

if TYPE_CHECKING:
    from flattape.replay.capture.tracing import Tracing

_Value = TypeVar("_Value")
_SEEDS = frozenset({"rng", "seed", "random_state"})


def unknown(function: _Value) -> _Value:
    """Refuse a callable that may be impure. Return anything else, whose call is about to fail."""
    if callable(function):
        raise Unreplayable(f"It calls {name_of(function)}, which is not known to be pure.")
    return function


def as_constants(trace: Trace, result: object) -> Any:
    """Turn the numeric arrays in a result into constant tensors."""
    if type(result) is np.ndarray and result.dtype.hasobject:
        raise Unreplayable("It makes an array of objects.")
    if type(result) is np.ndarray:
        return from_values(trace, result) if form_of(result) else result
    if isinstance(result, tuple | list):
        return rebuilt(result, [as_constants(trace, part) for part in result])
    return result


def call_opaque(
    function: Function, args: Args, kwargs: Kwargs, runs_user_code: bool = False
) -> Any:
    """Trace a call as an opaque step, or as constants if nothing in it varies.

    Code that is not the user's must be pure. The user's may write to its arguments.
    """
    tracing, call = live_tracer.get(), (function, args, kwargs)
    template = Template(call, tracing.outside, runs_user_code, is_call=True)
    if template.has_code and not runs_user_code:
        return call_opaque(function, args, kwargs, True)
    trace, name = tracing.trace, name_of(function)
    symbols: list[Any] = template.symbols  # those at the positions `arrays` are tensors
    is_constant = not (runs_user_code or template.pinned) and all(x.is_constant() for x in symbols)
    values = [symbol.peek() for symbol in symbols]
    arrays = [i for i, symbol in enumerate(symbols) if type(symbol) is Tensor]
    before = ArraySnapshot({i: values[i] for i in arrays})
    result = with_tracer(None, _rehearsed, tracing, template, values, name, runs_user_code)
    leaves, structure = optree.tree_flatten(result)
    if holds_traced([leaves, values]):
        raise Unreplayable(f"It calls {name}, which uses a value of a tape.", may_pass=True)
    changed = set(before.changed())
    aliased = _aliases(values, leaves)
    is_returned = any(leaf is values[i] for leaf in leaves for i in arrays)
    is_mutation = changed or not leaves or is_returned or kwargs.get("overwrite_input")
    if is_mutation and not runs_user_code:
        raise Unreplayable(f"It calls {name}, which changes its arguments or other state.")

    if is_constant:
        results = [as_constants(trace, leaf) for leaf in leaves]
    elif structure.is_leaf() and not runs_user_code and _is_library_object(result):
        results = [Deferred(template, result)]
    elif not all(form_of(leaf) and is_exact(leaf) for leaf in leaves):
        raise Unreplayable(f"It calls {name}, which returns what a plan cannot hold.")
    else:
        written = _written(symbols, changed, aliased, leaves) if runs_user_code else []
        kept = [i for i in arrays if i not in written] if runs_user_code else []
        flat = _flat_function(template.build, structure, written, kept, aliased)
        outputs = [*leaves, *(values[i] for i in written)]
        step = Opaque(name, flat, forms_of(values), forms_of(outputs), is_pure=not runs_user_code)
        results = _add_step(trace, step, symbols, outputs)
        for i, new in zip(written, results[len(leaves) :], strict=True):
            _check_apart(symbols[i], [symbols[j] for j in arrays if j != i], name)
            symbols[i][...] = new
    for i in arrays if any(map(_is_library_object, leaves)) else ():
        symbols[i].memory.is_frozen = True  # the object may hold on to it
    for i in aliased:
        [*symbols, *results][i].memory.is_frozen = True
    return structure.unflatten(results[: len(leaves)])


def _written(
    symbols: Sequence[Symbol], changed: set[int], aliased: set[int], results: list[object]
) -> list[int]:
    """Return the positions of the symbols that the user's code may write to.

    A write of equal values cannot be seen, so whatever looks like a work array counts.
    """
    is_silent = not changed and not any(np.asarray(leaf).dtype == FLOAT64 for leaf in results)
    return [
        i
        for i, symbol in enumerate(symbols)
        if type(symbol) is Tensor
        and (i in changed or _may_be_work_array(symbol, is_silent or i in aliased))
    ]


def _aliases(operands: Sequence[object], results: Sequence[object]) -> set[int]:
    """Return the positions, in the two lists joined, of arrays that share a result's memory."""
    memory = {
        i: words_of(x)
        for i, x in enumerate([*operands, *results])
        if type(x) is np.ndarray or (type(x) is Array and not x.start)
    }
    pairs = [(i, j) for j in memory if j >= len(operands) for i in memory if i < j]
    return {k for i, j in pairs if np.may_share_memory(memory[i], memory[j]) for k in (i, j)}


def _is_library_object(value: object) -> bool:
    return is_from_numpy_or_scipy(type(value)) and is_python_object(type(value))


def _rehearsed(
    tracing: "Tracing", template: Template, values: Sequence[PlainValue], name: str, is_users: bool
) -> Any:
    """Make the call with plain values, and refuse it if it raises or changes an object."""
    with np.errstate(all="ignore"):
        function, args, kwargs = call = template.build(values)
        given = ObjectGraph(call) if is_users else None
        library = Snapshot(call) if template.has_objects and not is_users else None
        if is_users or template.pinned or _may_draw(function, args, kwargs, name):
            tracing.before_live_step(call, template.pinned, is_users)
        failure = None
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            raise_interrupt_behind(error)
            failure = f"Its call of {name} raised {type(error).__name__}."
    # What a library's object keeps under a private name is taken to be a cache.
    if library and any({str(x)[0] for x in names} != {"_"} for _, names in library.changed()):
        library.undo()
        raise Unreplayable(f"It calls {name}, which changes an object.")
    if given and not given.changed() <= ObjectGraph(template.pinned).objects.keys():
        raise Unreplayable(f"It calls {name}, which changes an object that it was given.")
    if failure:
        raise Unreplayable(failure, may_pass=True)
    return result


def _may_draw(function: Function, args: Args, kwargs: Kwargs, name: str) -> bool:
    """Say whether a function of SciPy's may draw numbers. Refuse one that lacks its seed."""
    module = str(getattr(function, "__module__", ""))
    if not module.startswith("scipy") or module.startswith("scipy.special"):
        return False
    with suppress(TypeError, ValueError):  # it has no signature, or the call is about to fail
        signature = inspect.signature(function)
        seeds = _SEEDS.intersection(signature.parameters)
        given = {**signature.bind(*args, **kwargs).arguments, **kwargs}
        if seeds and not any(type(given.get(seed)) is int for seed in _SEEDS):
            raise Unreplayable(f"It draws random numbers, in {name}.")
    return not module.startswith("scipy.linalg")


def _may_be_work_array(tensor: Tensor, is_likely: bool) -> bool:
    """Say whether a writable float64 tensor was made by the traced code, or `is_likely` one."""
    memory = tensor.memory
    is_own = memory.on_write is None and (memory.start is None or tensor.is_constant())
    is_writable = not memory.is_frozen and tensor.size and tensor.words().flags.writeable
    return bool(tensor.dtype == FLOAT64 and is_writable and (is_own or is_likely))


def _check_apart(written: Tensor, others: list[Tensor], name: str) -> None:
    if any(
        x.memory is written.memory and np.shares_memory(x.words(), written.words()) for x in others
    ):
        raise Unreplayable(f"It passes {name} arrays that overlap.")


def _flat_function(
    build: Builder,
    structure: optree.PyTreeSpec,
    written: list[int],
    kept: list[int],
    aliased: set[int],
) -> Flat:
    """Return the call as a function of its operands, which raises if it acts unlike the trace's.

    Its results are the leaves of the call's, and then the `written` operands.
    """

    def flat(values: Sequence[object]) -> list[object]:
        before = ArraySnapshot({i: words_of(values[i]) for i in kept})
        function, args, kwargs = build(values)
        leaves, found = optree.tree_flatten(call_lifted(function, *args, **kwargs))
        if found != structure or before.changed() or not _aliases(values, leaves) <= aliased:
            raise ValueError("The call has not done what it did when it was traced.")
        return leaves + [traced_views(values[i]) for i in written]

    return flat


def _add_step(
    trace: Trace, step: Opaque, symbols: Sequence[Scalar | Tensor], outputs: Sequence[Any]
) -> list[Operand]:
    """Add an opaque step whose `outputs` in this call are known, and return their symbols."""
    # The user's code must not run for a call whose guards have failed: it might never return.
    edges = [0 if step.is_pure else trace.guard_sum, 1]
    for i, symbol in enumerate(symbols):
        edges += run_of(trace, symbol)
        if type(symbol) is Tensor and not symbol.is_in_c_order():
            step.layouts[i] = symbol.words()
    floats = np.empty(1 + sum(form.size for form in step.results))
    pack(outputs, floats)
    word = trace.add(g.CALL, len(floats), edges, (trace.store.number_of(step), 0, 0, 0))
    trace.give_values(word, floats)
    trace.require_zero(word)
    results, word = [], word + 1
    for form, output in zip(step.results, outputs, strict=True):
        result: Any = symbol_at(trace, word, form)
        if form.dtype.kind != "f" and form.size:
            result = stopped(result)
        results.append(laid_out_like(output, result) if form.cls is np.ndarray else result)
        word += form.size
    return results
