"""Keeps a function's plans, one for each path that it has taken, and decides when to trace it."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from flattape.config import current_settings
from flattape.device import Device, device_named, is_device_error
from flattape.eager.values.operands import holds_traced
from flattape.errors import Line, ReplayWarning, describe
from flattape.replay.capture.tracing import CapturedCall, Enter, Tracing
from flattape.replay.graph.graph import Input, Output
from flattape.replay.plans.compiler import Compiler, Options
from flattape.replay.plans.tied_calls import Tie, run_unless_tied
from flattape.replay.program import Program
from flattape.replay.refusal import OUT_OF_DOMAIN, Unreplayable, traced_line_in
from flattape.replay.symbols.symbol import Args, Function, Kwargs
from flattape.tape.interrupts import raise_interrupt_behind
from flattape.tape.words import tags_in_use
from flattape_kernels.cpu import IS_COMPILED
from flattape_kernels.cpu.replay import graph as g

MOST_PLANS, MOST_BYTES = 32, 1 << 30  # the latest plan is kept whatever its size
MOST_RETRACES = MOST_PLANS  # beyond the replays since
_WARNING_PAUSE, _LONGEST_PAUSE = 7, 256  # calls that go without a trace, after traces have failed
_RESTLESS_PAUSE = 15
NO_RESULT = object()
_Result = TypeVar("_Result")


class Path(NamedTuple):
    """One way through a function: what its trace captured, and the program that replays it."""

    captured: CapturedCall
    program: Program

    def result(self, outputs: Sequence[Output]) -> object:
        """Make the function's writes, and build what it returns, from the program's outputs."""
        values = [form.of(x) for form, x in zip(self.captured.forms, outputs, strict=True)]
        if self.captured.commit is not None:
            self.captured.commit(values)
        return self.captured.build(values)


class Note(NamedTuple):
    """Says why a function was traced again or is not replayed, and at which of its lines."""

    cause: str
    line: Line | None


class PlanCache:
    """Replays one function on the first path whose guards hold, and traces it if there is none."""

    def __init__(
        self, function: Function, enter: Enter, name: str, home: Line | None, options: Options
    ) -> None:
        """Start with no paths. `home` is the line that a warning names if it has no better one."""
        self._function, self._enter, self._options = function, enter, options
        self._name, self._home = name, home
        self.paths: tuple[Path, ...] = ()  # the one that was used last comes first
        self.lock = threading.RLock()
        self.n_traces = self.n_replays = 0
        self.retraces: deque[Note] = deque(maxlen=8)
        self.obstacle: Note | None = None  # why the last trace cannot be replayed
        self._to_warn: Note | None = None
        self._has_warned = False
        self._restlessness = self._pause = self._next_pause = 0

    def call(self, args: Args, kwargs: Kwargs) -> tuple[object, Path | None]:
        """Return the result and its path. `NO_RESULT` or a `Tie` asks for the plain call."""
        paths = self.paths
        found = self._replay(paths, args, kwargs)
        if found is None:
            with self.lock:
                new = [path for path in self.paths if not any(path is old for old in paths)]
                found = self._replay(new, args, kwargs) or self._first_run(args, kwargs)
        return found

    def matching(
        self, paths: Iterable[Path], args: Args, kwargs: Kwargs
    ) -> Iterator[tuple[Path, list[Input]]]:
        """Yield the paths whose guards on arguments and globals hold, each with its inputs."""
        for path in paths:
            inputs = path.captured.reads.fetch(args, kwargs)
            if type(inputs) is list:
                yield path, inputs

    def device_for(self, path: Path) -> Device | None:
        name = path.captured.device
        return device_named(name) if name else current_settings().device

    def _run(self, path: Path, inputs: list[Input]) -> Sequence[Output] | None:
        """Return the result's outputs, or None if a guard fails; or raise a `Tie`."""
        program, device = path.program.as_block_for(inputs), self.device_for(path)
        count, stays = len(path.captured.forms), path.captured.takes_device_arrays
        if not program.has_calls and len(program.output_sizes) == count:
            return program(inputs, device, stays)
        return run_unless_tied(program, count, inputs, device, stays)

    def _replay(
        self, paths: Iterable[Path], args: Args, kwargs: Kwargs
    ) -> tuple[object, Path | None] | None:
        """Return what `call` should, or None if the guards of all these paths fail."""
        for path, inputs in self.matching(paths, args, kwargs):
            if path.program.has_calls and tags_in_use and holds_traced(inputs):
                return NO_RESULT, None  # a sweep would have to make them again
            reach = path.captured.reach
            try:
                if reach.has_effects or reach.also_read:
                    outputs = reach.run_or_undo(partial(self._run, path, inputs))
                else:
                    outputs = self._run(path, inputs)
            except Tie as tie:
                return tie, path
            except (Exception, Unreplayable) as error:
                raise_interrupt_behind(error)
                if is_device_error(error):
                    raise
                return NO_RESULT, None  # the plain call will show it
            if outputs is not None:
                self.note_replay(path)
                return path.result(outputs), path
        return None

    def note_replay(self, path: Path) -> None:
        """Count a replay, and move its path to the front."""
        self.n_replays += 1
        if self._restlessness:
            self._restlessness -= 1
        paths = self.paths
        if paths[0] is not path:
            reordered = path, *(other for other in paths if other is not path)
            if self.paths is paths:  # no lock, which an interrupt could leave held
                self.paths = reordered

    def _first_run(self, args: Args, kwargs: Kwargs) -> tuple[object, Path | None]:
        """Trace the function, run the new plan and keep it. Return what `call` should."""
        declined: tuple[object, Path | None] = NO_RESULT, None

        def run(path: Path, tracing: Tracing) -> "tuple[Path, Sequence[Output]] | None":
            nonlocal declined
            captured = path.captured
            if holds_traced(captured.inputs) and (captured.commit or path.program.has_calls):
                self.keep(path, args, kwargs)
                return None
            try:
                outputs = self._run(path, captured.inputs)
                if outputs is None:
                    raise Unreplayable(OUT_OF_DOMAIN, True, self._home)
            except Tie as tie:
                declined, outputs = (tie.with_traceback(None), path), None
            tracing.check_callbacks()
            self.keep(path, args, kwargs)
            if outputs is None:
                return None
            self.warn()
            return path, outputs

        found = self.attempt(args, kwargs, run)
        return (found[0].result(found[1]), found[0]) if found else declined

    def attempt(
        self, args: Args, kwargs: Kwargs, use: Callable[[Path, Tracing], _Result | None]
    ) -> _Result | None:
        """Trace the function, and return `use(path, tracing)`.

        If either fails or `use` gives None, the result is None and nothing has changed.
        """
        if not IS_COMPILED:  # plans need machine code
            return None
        if self._pause:
            self._pause -= 1
            return None
        self.n_traces += 1
        compiler = Compiler(self._options.optimize, self._options.batching)
        tracing, found = Tracing(compiler, args, kwargs), None
        tracing.device = self._options.device
        try:
            captured = tracing.run(self._function, self._enter)
            program = Program(
                captured.graph, [getattr(x, "size", 1) for x in captured.inputs], compiler
            )
            found = use(Path(captured, program), tracing)
            self._next_pause = 0
        except (Exception, Unreplayable) as error:
            raise_interrupt_behind(error)
            if isinstance(error, ReplayWarning) or is_device_error(error):
                raise
            self._note_failure(tracing.refusal or error)
        finally:
            if found is None:
                tracing.undo()
            tracing.close()
        return found

    def _note_failure(self, error: BaseException) -> None:
        """Record why a trace failed, and double the pause before the next."""
        if isinstance(error, Unreplayable):
            self.obstacle, may_pass = Note(error.cause, error.line), error.may_pass
        else:
            cause = f"It does what a trace cannot follow ({type(error).__name__}: {error})."
            self.obstacle, may_pass = Note(cause, traced_line_in(error)), False
        self._restlessness += 1
        self._pause = self._next_pause
        self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        if not may_pass or self._pause >= _WARNING_PAUSE:
            self._to_warn = self.obstacle

    def forgive(self) -> None:
        """Forget a failed trace, which was not to blame, since the plain call has failed too."""
        self._to_warn, self._pause, self._next_pause = None, 0, 0

    def keep(self, path: Path, args: Args, kwargs: Kwargs, is_retrace: bool = True) -> None:
        """Add a new path, unless it holds for one call only, and drop old ones past the limits."""
        captured = path.captured
        self.obstacle = captured.obstacle and Note(*captured.obstacle)
        if self.obstacle:
            self._to_warn = self.obstacle
            return
        if self.paths:
            self.retraces.append(self._difference(self.paths[0].captured, captured, args, kwargs))
            self._restlessness = min(self._restlessness + is_retrace, 2 * MOST_RETRACES)
        paths = [Path(captured._replace(inputs=[]), path.program)]
        if self._restlessness >= MOST_RETRACES and self.retraces:
            cause, line = self.retraces[-1]
            self._to_warn = Note(f"It keeps needing a new trace. {cause}", line)
            # Without products, batching does not repay a trace.
            if not (path.program.graph.having(g.PRODUCT) or captured.device == "cuda"):
                self._pause = _RESTLESS_PAUSE
        room = MOST_BYTES - path.program.nbytes
        for old in self.paths[: MOST_PLANS - 1]:
            room -= old.program.nbytes
            paths += [old] * (room > 0)
        self.paths = tuple(paths)

    def _difference(self, old: CapturedCall, new: CapturedCall, args: Args, kwargs: Kwargs) -> Note:
        """Say why the `old` trace did not hold for the call that gave the `new` one."""
        register = old.reads.fetch(args, kwargs)
        if type(register) is int:
            return Note(old.reads.change(register), old.reads.line(register))
        for (_, before), (line, now) in zip(old.decisions, new.decisions, strict=False):
            if before != now:
                return Note("A branch, a count or a mask has come out differently.", line)
        return Note("An opaque step has given results of another shape.", None)

    def warn(self) -> None:
        """Give the pending `ReplayWarning`, at most once for this function."""
        note, self._to_warn = self._to_warn, None
        if note is not None and not self._has_warned:
            self._has_warned = True
            line = note.line if note.line and note.line[0] else self._home or ("<unknown>", 0)
            cause = f"{self._name} is run afresh, and not replayed. {note.cause}"
            fix = "The results are right. See docs/jit.md for how to make it replay."
            warnings.warn_explicit(describe(cause, fix, line), ReplayWarning, *line)
