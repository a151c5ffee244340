"""Takes derivatives within a trace. Bad input raises anything, and the plain call explains it."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import optree

from flattape.eager.values.stand_in import Real
from flattape.lifting.bytecode.tables import live_tracer
from flattape.lifting.hooks.calls import call
from flattape.replay.capture.callees import as_user_code
from flattape.replay.plans.compiler import SEEDED_WITH_ONE, UNSEEDED
from flattape.replay.program import Program
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.forms import FLOAT64, Form, form_of
from flattape.replay.symbols.operands import Operand, as_operand, run_of, symbol_at
from flattape.replay.symbols.scalar import Scalar
from flattape.replay.symbols.symbol import Symbol
from flattape.replay.symbols.tensor import Tensor, from_words
from flattape.transforms.core.argnums import FIRST, Argnums, all_of
from flattape.transforms.core.user_code import Function
from flattape.transforms.custom.decorator import custom_vjp
from flattape.transforms.derivatives import jvp as eager_jvp
from flattape.transforms.jitted import is_compiled_within
from flattape.transforms.symbolic.section import Section


def _real_form(leaf: object, keeps_numpy: bool = False) -> Form:
    """Return the form of `leaf` as float64. A NumPy scalar becomes a float unless `keeps_numpy`."""
    form = form_of(leaf)
    if form is None:
        raise TypeError(f"a {type(leaf).__name__} is not real")
    is_numpy = keeps_numpy and issubclass(form.cls, np.generic)
    cls = form.cls if form.cls is np.ndarray else np.float64 if is_numpy else float
    return Form(cls, FLOAT64, form.shape)


class _Call:
    """A call of `f` within a trace, cut out as a program.

    The program's outputs are the leaves of the result, the symbols in `aux`, and any tie sums.
    """

    def __init__(
        self,
        f: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        argnums: Argnums,
        has_aux: bool,
        order: int = 1,
    ) -> None:
        positions = argnums.positions(len(args))
        given: Any = [args[i] for i in positions]
        given = given[0] if argnums.is_single else tuple(given)
        self._originals, self.inputs = optree.tree_flatten(given)
        self.section = section = Section(
            self._originals, [_real_form(x, True) for x in self._originals]
        )
        tree = self.inputs.unflatten(section.arguments)
        moving = dict(zip(positions, [tree] if argnums.is_single else tree, strict=True))
        self.trace = trace = section.trace
        trace.n_open, trace.n_derivatives = trace.n_open + 1, trace.n_derivatives + 1
        number = trace.n_derivatives
        aux: Any
        result, aux = call(f, *[moving.get(i, x) for i, x in enumerate(args)], **kwargs), None
        trace.n_open -= 1
        if has_aux:
            if not isinstance(result, tuple | list):
                raise TypeError("has_aux needs a pair")
            result, aux = result
        results, self.outputs = optree.tree_flatten(result)
        self.forms = [_real_form(leaf) for leaf in results]
        self._aux, self._aux_structure = optree.tree_flatten(aux)
        if any(form_of(x) is None and not isinstance(x, str) for x in self._aux):
            raise TypeError("aux holds an object")
        symbols = [leaf for leaf in self._aux if isinstance(leaf, Tensor | Scalar)]
        program = section.end([*map(as_operand, results), *symbols])
        is_lone_slope = order == 1 and not trace.n_open and trace.n_derivatives == number
        self.program = section.with_tie_sum(program, is_lone_slope)
        self.n_outputs = len(self.program.output_sizes)

    def seeds(self, seed: int | None) -> list[int | None]:
        """Return `seed` for each leaf of the result, and no seed for the other outputs."""
        return [seed] * len(self.forms) + [UNSEEDED] * (self.n_outputs - len(self.forms))

    def with_gradient(self) -> Program:
        if not self.outputs.is_leaf() or self.forms[0].shape:
            raise TypeError("a gradient needs one number")
        return self.program.with_adjoints(self.section.own, self.seeds(SEEDED_WITH_ONE))

    def with_cotangents(self) -> Program:
        """Return a program that also takes the result's cotangents, and gives the inputs'."""
        return self.program.with_adjoints(self.section.own, self.seeds(None))

    def with_tangents(self) -> tuple[Program, list[int]]:
        """Return a program that also maps tangents forwards, and words for its unused cotangents.

        It is the reverse program, differentiated in its cotangents, whose values do not matter.
        """
        back, count = self.with_cotangents(), self.n_outputs
        cotangents = range(len(self.program.sizes), len(back.sizes))
        forth = back.with_adjoints(cotangents, [UNSEEDED] * count + [None] * len(self._originals))
        ones = self.trace.store.append(np.ones(max([1, *(form.size for form in self.forms)])))
        kept = [*range(count), *range(count + len(self._originals), len(forth.output_sizes))]
        return forth.keeping(kept), [ones] * len(cotangents)

    def words_for(
        self, tree: Any, structure: optree.PyTreeSpec, forms: Sequence[Form]
    ) -> list[int]:
        """Return the first word of each leaf of `tree`, which must fit `structure` and `forms`."""
        leaves = structure.flatten_up_to(tree)
        if [_real_form(leaf).shape for leaf in leaves] != [form.shape for form in forms]:
            raise ValueError("the shapes do not match")
        return [run_of(self.trace, cast(Operand, leaf))[0] for leaf in leaves]

    def tangent_words(self, tree: object) -> list[int]:
        return self.words_for(tree, self.inputs, self.input_forms)

    @property
    def input_forms(self) -> list[Form]:
        return [_real_form(leaf) for leaf in self._originals]

    def like_result(self, words: np.ndarray) -> object:
        """Make a pytree like the result, of the symbols at the first of `words`."""
        pairs = zip(words.tolist(), self.forms, strict=False)
        return self.outputs.unflatten([symbol_at(self.trace, *pair) for pair in pairs])

    def like_inputs(self, words: np.ndarray) -> object:
        """Make a pytree like the inputs, of the symbols at the last of `words`."""
        pairs = zip(
            words[len(words) - len(self._originals) :].tolist(), self.input_forms, strict=True
        )
        return self.narrowed([symbol_at(self.trace, *pair) for pair in pairs])

    def narrowed(self, leaves: list[Any]) -> object:
        """Make a pytree like the inputs, in which a float32 input gets a float32 derivative."""
        dtypes = [getattr(original, "dtype", None) for original in self._originals]
        return self.inputs.unflatten(
            (np.float64(x) if type(x) is float else x).astype(dtype)
            if dtype in (np.float32, np.float16)
            else x
            for x, dtype in zip(leaves, dtypes, strict=True)
        )

    def aux(self, words: np.ndarray) -> object:
        """Rebuild `aux` around new symbols, whose words follow those of the result."""
        found = iter(words[len(self.forms) :].tolist())

        def new(leaf: Symbol) -> object:
            form: Any = form_of(leaf)
            return symbol_at(
                self.trace, next(found), _real_form(leaf) if form.dtype == FLOAT64 else form
            )

        return self._aux_structure.unflatten(
            new(x) if isinstance(x, Symbol) else x for x in self._aux
        )


def gradient(
    f: Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    argnums: int | Sequence[int],
    has_aux: bool,
    with_value: bool,
) -> object:
    inner = _Call(f, args, kwargs, Argnums(argnums), has_aux)
    (words,) = inner.section.put(inner.with_gradient())
    found, value = (
        inner.like_inputs(words),
        symbol_at(inner.trace, int(words[0]), _real_form(0.0)),
    )
    if with_value:
        return ((value, inner.aux(words)) if has_aux else value), found
    return (found, inner.aux(words)) if has_aux else found


def hessian_product(f: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    x, v, *rest = args
    inner = _Call(f, (x, *rest), kwargs, FIRST, False, order=2)
    own = inner.section.own
    program = inner.with_gradient().with_adjoints(own, inner.seeds(UNSEEDED) + [None] * len(own))
    return inner.like_inputs(inner.section.put(program, [inner.tangent_words(v)])[0])


def jvp(
    f: Function, primals: Sequence[object], tangents: Sequence[object], has_aux: bool = False
) -> tuple[object, ...]:
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples")
    if is_compiled_within(f):
        return as_user_code(eager_jvp)(f, primals, tangents, has_aux)
    inner = _Call(f, primals, {}, all_of(len(primals)), has_aux)
    if not all(step.is_pure for step in inner.program.graph.calls().values()):
        raise Unreplayable("It takes a jvp through a callback, whose pullback need not be linear.")
    program, ones = inner.with_tangents()
    (words,) = inner.section.put(program, [ones + inner.tangent_words(tuple(tangents))])
    result = inner.like_result(words), inner.like_result(words[inner.n_outputs :])
    return (*result, inner.aux(words)) if has_aux else result


def vjp(f: Function, *primals: object, has_aux: bool = False) -> tuple[object, ...]:
    """Trace `vjp`. Each call of the pullback repeats the forward work, as common subexpressions."""
    inner = _Call(f, primals, {}, all_of(len(primals)), has_aux)
    program, section = inner.with_cotangents(), inner.section
    (words,) = section.put(program.keeping(range(inner.n_outputs)))

    def pullback(cotangent: object) -> object:
        seeds = inner.words_for(cotangent, inner.outputs, inner.forms)
        return inner.like_inputs(section.put(program, [seeds], takes_over=False)[0])

    result = inner.like_result(words), pullback
    return (*result, inner.aux(words)) if has_aux else result


def jacobian(
    f: Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    argnums: int | Sequence[int],
    has_aux: bool,
    sparse: bool,
) -> object:
    """Trace a Jacobian, with a copy of the graph for each row, or for each column if fewer."""
    if sparse:
        raise Unreplayable("It takes a sparse derivative.")
    inner = _Call(f, args, kwargs, Argnums(argnums), has_aux)
    trace, xs, ys = inner.trace, inner.input_forms, inner.forms
    is_forward = sum(x.size for x in xs) < sum(y.size for y in ys) and not inner.program.has_calls
    program, ones = inner.with_tangents() if is_forward else (inner.with_cotangents(), [])
    seeded, found = (
        [form.size for form in forms] for forms in ((xs, ys) if is_forward else (ys, xs))
    )
    count = sum(seeded)
    one = trace.store.append(1.0 * (np.arange(2 * count) == count)) + count
    seeds = one - np.arange(count)[:, None] + np.cumsum([0, *seeded[:-1]])
    words = inner.section.put(
        program, np.hstack([np.tile(np.array(ones, np.int64), (count, 1)), seeds])
    )
    starts = words[:, inner.n_outputs :]
    matrix = np.hstack([starts[:, i, None] + np.arange(size) for i, size in enumerate(found)])
    rows = np.split(matrix.T if is_forward else matrix, np.cumsum([y.size for y in ys])[:-1])

    def submatrix(part: np.ndarray, y: Form, x: Form) -> Real:
        tensor = from_words(trace, part.reshape(y.shape + x.shape).copy(), FLOAT64)
        return tensor if np.ndarray in (y.cls, x.cls) else tensor.item()

    def row(part: np.ndarray, y: Form) -> object:
        parts = np.split(part, np.cumsum([x.size for x in xs])[:-1], axis=1)
        return inner.narrowed([submatrix(part, y, x) for part, x in zip(parts, xs, strict=True)])

    result = inner.outputs.unflatten(map(row, rows, ys))
    return (result, inner.aux(words[0])) if has_aux else result


def define_vjp(function: custom_vjp, fwd: Function, bwd: Function) -> None:
    """Trace `defvjp`, which may only be called on a function that this trace has made."""
    if live_tracer.get().outside.knows(function):
        raise Unreplayable("It changes a custom rule.")
    function.defvjp(fwd, bwd)
