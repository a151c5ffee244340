"""Defines `Tracing`, the tracer of one call, which ends in a graph with its guards."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import CodeType, FunctionType
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

from flattape.errors import Line
from flattape.introspect.draws import Draws, RandomGenerator
from flattape.introspect.objects import attributes_of
from flattape.introspect.search import nearby_state
from flattape.lifting.bytecode import jit_rewrite
from flattape.lifting.bytecode.lifted import lifted_code
from flattape.lifting.bytecode.tables import with_tracer
from flattape.lifting.hooks import items
from flattape.lifting.hooks.calls import lookup, python_method
from flattape.replay.capture import attributes, callees
from flattape.replay.graph.graph import Graph, Input
from flattape.replay.outside import reads
from flattape.replay.outside.outside import Outside, Write
from flattape.replay.outside.reads import Reads
from flattape.replay.outside.shadows import Foreign, Namespace
from flattape.replay.outside.step_effects import Reach
from flattape.replay.outside.templates import Builder, Template
from flattape.replay.outside.writes import writes
from flattape.replay.plans.compiler import Compiler
from flattape.replay.refusal import Unreplayable, traced_line
from flattape.replay.symbols.classify import ATOMS, is_atom
from flattape.replay.symbols.deferred import Deferred
from flattape.replay.symbols.forms import Form, forms_of
from flattape.replay.symbols.operands import concrete, run_of
from flattape.replay.symbols.symbol import Args, Function, Kwargs, Symbol
from flattape.replay.symbols.tensor import Tensor
from flattape.replay.symbols.trace import Decision, Trace

Enter = Callable[[Function, Args, Kwargs], object]  # calls a function, lifted
_Callee = TypeVar("_Callee", bound=Function)
_MOST_CHOSEN = 1024  # a loop can make any number of closures
__tracebackhide__ = True


class CapturedCall(NamedTuple):
    """All that a finished trace leaves: a graph, its guards, and how to rebuild the result."""

    graph: Graph
    reads: Reads
    inputs: list[Input]  # of this call
    forms: list[Form]  # of the graph's outputs after the guard sum; any more is its tie sum
    build: Builder  # makes the function's result from those outputs
    decisions: list[Decision]
    reach: Reach
    obstacle: tuple[str, Line | None] | None  # why it holds for this call alone
    commit: Callable[[Sequence[object]], None] | None  # makes its writes, given the last outputs
    device: str | None  # as its `jit`, one that it calls, or a CuPy array that it reads demands
    takes_device_arrays: bool  # as arguments; then it gives such


class Tracing:
    """The tracer of one call. Lifted code asks it for every callee, attribute and store."""

    def __init__(self, compiler: Compiler, args: Args, kwargs: Kwargs) -> None:
        self.trace = Trace(compiler)
        self.refusal: Unreplayable | None = None
        self.printed: list[Write] = []
        self.own_generators: list[RandomGenerator] = []  # those that the traced code has made
        self.reach = Reach()
        self.n_draws = 0
        self.needs_exact_types = False  # then `max` and `min` branch
        self.device: str | None = None
        self.outside = Outside(self.trace, args, kwargs)
        self._chosen: dict[int, tuple[object, Function]] = {}  # each function, and its callee
        self._codes: dict[int, CodeType] = {}
        self._draws: dict[int, Draws] = {}
        self._first_draw: Line | None = None
        self._first_live_step: Line | None = None

    def run(self, function: Function, enter: Enter) -> CapturedCall:
        """Run the function on symbols, by way of `enter`, and return what that captured."""
        return with_tracer(self, self._run, function, enter)

    def _run(self, function: Function, enter: Enter) -> CapturedCall:
        outside = self.outside
        result = enter(outside.adopt(function), *outside.arguments())
        if self.refusal is not None:
            raise self.refusal
        changes = [*self.printed, *writes(outside, list(self._codes.values()))]
        self._check_live_steps(changes)
        returned = Template(result, outside)
        written = Template([x.value for x in changes], outside, True, keeps_arrays=True)
        memories = [id(x.memory) for x in written.symbols if type(x) is Tensor]
        if len(set(memories)) < len(memories):
            raise Unreplayable("It stores views of one array.", line=changes[-1].line)
        symbols = returned.symbols + written.symbols
        ties = [(self.trace.tie_sum, 1)] if self.trace.tie_sum else []
        graph = self.trace.whole([*(run_of(self.trace, symbol) for symbol in symbols), *ties])

        def commit(values: Sequence[object]) -> None:
            new = written.build(values[len(values) - len(written.symbols) :])
            for change, value in zip(changes, new, strict=True):
                change.put(change.target, change.key, value)

        obstacle = None
        if self.n_draws:
            obstacle = "It draws random numbers.", self._first_draw
        elif changes:
            obstacle = "It changes state outside itself.", changes[0].line
        forms = forms_of(symbols)
        inputs = [outside.found[register] for register in outside.reads.inputs]
        parts = graph, outside.reads, inputs, forms, returned.build, self.trace.decisions
        device = "cuda" if outside.on_device else self.device
        placing = device, any(outside.on_device)
        return CapturedCall(*parts, self.reach, obstacle, commit if changes else None, *placing)

    def effects(self) -> tuple[int, ...]:
        """Return counts that change when the function draws, prints or writes to a new place."""
        return self.n_draws, len(self.printed), len(list(writes(self.outside, [])))

    def close(self) -> None:
        """Let the opaque steps' changes stay, and free the trace's memory."""
        self.reach.settle()
        self.trace.close()
        vars(self.outside).clear()

    def undo(self) -> None:
        """Take back what the opaque steps have changed, and rewind the generators."""
        self.reach.undo()
        for draws in reversed(self._draws.values()):
            draws.rewind()

    def _check_live_steps(self, changes: list[Write]) -> None:
        """Refuse live steps in a trace that draws numbers or writes outside, and undo their work.

        A replay runs them after the guards and before the writes, so they would see other state.
        """
        line = self._first_live_step
        if line is None:
            return
        if not all(draws.have_repeated() for draws in self._draws.values()):
            raise Unreplayable("It draws random numbers.", line=self._first_draw or line)
        if len(changes) > len(self.printed):
            raise Unreplayable("It changes state outside itself.", line=changes[-1].line)
        self.check_callbacks()
        self.reach.also_read = [x for x in self.reach.arrays() if self.outside.has_read(x, set())]
        self.reach.undo()  # the plan will make the calls again

    def check_callbacks(self) -> None:
        """Give up the trace if it has read something that one of its opaque steps changes."""
        if any(self.outside.has_read(*change) for change in self.reach.changes()):
            cause = "It reads what one of its callbacks changes."
            raise Unreplayable(cause, line=self._first_live_step)

    # What lifted code asks for

    def callee(self, function: object, args: Args) -> Any:
        """Return what traced code should call in place of `function`, which may be no callable."""
        known = self._chosen.get(id(function))
        return known[1] if known else callees.choose(self, function, args)

    def always(self, function: object, chosen: _Callee) -> _Callee:
        """Remember and return a choice of callee that does not depend on the arguments."""
        self._chosen[id(function)] = function, chosen
        return chosen

    get_attribute: ClassVar[Callable[..., Any]] = attributes.get_attribute
    set_attribute: ClassVar[Callable[..., None]] = attributes.set_attribute

    def set_item(self, container: object, key: Any, value: Any) -> None:
        if type(container) is Tensor:
            container[key] = value
        else:
            self.note_write(container)
            self.check_key(key)
            items.set_item(value, container, key)

    def check_key(self, key: Any) -> None:
        """Guard all that a key's special methods may read, since C code will call them unlifted."""
        cls = type(key)
        if cls is tuple:
            for part in key if not ATOMS.issuperset(map(type, key)) else ():
                self.check_key(part)
        elif any(
            python_method(cls, name) for name in ("__hash__", "__eq__", "__lt__", "__index__")
        ):
            if isinstance(key, Enum) or cls in (Foreign, Deferred):
                return
            inherited = [
                x for x in dir(cls) if x[0] != "_" and not hasattr(type(lookup(cls, x)), "__get__")
            ]
            for name in [*attributes_of(key), *inherited]:
                self.check_key(concrete(self.get_attribute(key, name)))

    def check_printable(self, value: Any) -> None:
        """Refuse to make text of an object, whose methods could read what no guard sees."""
        if type(value) in (list, tuple, dict):
            for item in value.items() if type(value) is dict else value:
                self.check_printable(item)
        elif not (is_atom(value) or isinstance(value, Symbol | type | Enum)):
            raise Unreplayable(f"It makes text of a {type(value).__name__}.")

    def refuse(self, cause: str, may_pass: bool = False, line: Line | None = None) -> NoReturn:
        raise self.refusal or Unreplayable(cause, may_pass, line)

    # What the choice of callees needs

    def traced_copy_of(self, function: FunctionType) -> FunctionType:
        """Return a lifted copy of a function, whose globals, defaults and cells are guarded."""
        outside, code, namespace = self.outside, function.__code__, function.__globals__
        lifted = lifted_code(code, jit_rewrite.JIT_RULES)
        if lifted is None:
            raise Unreplayable(f"It calls {function.__name__}, which cannot be lifted.")
        self._codes[id(code)] = code
        defaults, by_keyword, cells = (
            function.__defaults__,
            function.__kwdefaults__,
            function.__closure__,
        )
        is_own = type(namespace) is Namespace
        if not is_own:
            register = outside.register_of(function)
            outside.guard_parts(register, ("__code__", "__globals__"))
            defaults = outside.read(getattr, register, "__defaults__")
            by_keyword = by_keyword and outside.read(getattr, register, "__kwdefaults__")
            cells = tuple(outside.read(reads.cell_of, register, i) for i in range(len(cells or ())))
            namespace = outside.namespace(namespace)
        traced_copy = FunctionType(lifted, namespace, function.__name__, defaults, cells)
        traced_copy.__kwdefaults__ = by_keyword
        return (
            self.always(function, traced_copy)
            if not is_own or len(self._chosen) < _MOST_CHOSEN
            else traced_copy
        )

    def note_write(self, container: object) -> None:
        """Remember the line that first writes to a container from outside."""
        if self.outside.knows(container):
            self.outside.lines.setdefault(id(container), traced_line())

    def note_draw(self, generator: RandomGenerator | None) -> None:
        """Count a draw, which bars a replay, and save its generator's state for `undo`."""
        self.n_draws += 1
        self._first_draw = self._first_draw or traced_line()
        self._save_generators([generator])

    def before_live_step(self, call: object, pinned: list[object], runs_user_code: bool) -> None:
        """Save what a *live step* could change: an opaque step that may read more than operands."""
        self._first_live_step = self._first_live_step or traced_line() or ("", 0)
        found = (
            self.reach.extend(call, pinned) if runs_user_code else nearby_state(pinned).generators
        )
        self._save_generators([None, *found])

    def _save_generators(self, generators: Iterable[RandomGenerator | None]) -> None:
        """Save the states of these generators. None stands for those that all code shares."""
        for generator in generators:
            if id(generator) not in self._draws:
                self._draws[id(generator)] = Draws([] if generator is None else [generator])
