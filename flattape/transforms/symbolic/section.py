"""Cuts a call within a trace out as a program, so that it can be transformed and put back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flattape.replay.program import Program
from flattape.replay.refusal import Unreplayable
from flattape.replay.symbols.forms import Form
from flattape.replay.symbols.operands import Operand, current_trace, run_of, symbol_at
from flattape.replay.symbols.tensor import Tensor, laid_out_like
from flattape_kernels.cpu.replay import graph as g


class Section:
    """The part of a trace that one call adds."""

    def __init__(self, values: Sequence[Any], forms: Sequence[Form]) -> None:
        """Begin the section. Its `arguments` stand for `values`, apart from their other uses."""
        self.trace = trace = current_trace()
        self._words, self.arguments = [], []
        for value, form in zip(values, forms, strict=True):
            if not form.size:
                raise Unreplayable("It transforms a function of an empty array.", may_pass=True)
            self._words.append(trace.add(g.COPY, form.size, run_of(trace, value)))
            argument = symbol_at(trace, self._words[-1], form)
            if type(argument) is Tensor:
                if not value.is_in_c_order():
                    argument = laid_out_like(value.words(), argument)
                argument.memory.is_frozen = True  # a write would have to reach the caller
            self.arguments.append(argument)
        self._start = trace.next_word
        self._tie_sum, trace.tie_sum = trace.tie_sum, 0
        # Nor may the originals be written to, which the arguments would not see.
        self._frozen = [x.memory for x in values if type(x) is Tensor]
        for memory in self._frozen:
            memory.n_sections += 1

    def end(self, results: Sequence[Operand]) -> Program:
        """End the section, and return it as a program that computes `results`, and any tie sum.

        `feeds` are then the words of the program's inputs, and `own` the arguments' numbers.
        """
        trace = self.trace
        for memory in self._frozen:
            memory.n_sections -= 1
        outputs = [run_of(trace, result) for result in results]
        self._n_results = len(outputs)
        outputs += [(trace.tie_sum, 1)] if trace.tie_sum else []
        trace.tie_sum = self._tie_sum
        graph, self.feeds = trace.carve(self._start, outputs, self._words)
        self.own = np.searchsorted(self.feeds, self._words).tolist()
        return Program(graph, graph.nodes[1 : 1 + len(self.feeds), g.SIZE].tolist(), trace.compiler)

    def with_tie_sum(self, program: Program, is_lone_slope: bool) -> Program:
        """Return the section's program with the tests for a derivative in the arguments."""
        tested = program.with_tie_sum(self.own, is_lone_slope)
        self._tie_outputs = range(self._n_results, len(tested.output_sizes))
        for i in self.own if tested is not program else ():
            self.feeds[i] = self.trace.nudgeable(self.feeds.item(i), program.sizes[i])
        return tested

    def put(
        self,
        program: Program,
        more: np.ndarray | Sequence[Sequence[int]] = ((),),
        takes_over: bool = True,
    ) -> np.ndarray:
        """Add `program` to the trace, once for each row of words for its further inputs.

        If it `takes_over` the guards and tie sums, nothing needs the section's own nodes any more.
        """
        more = np.array(more, np.int64)
        feeds = np.hstack([np.broadcast_to(self.feeds, (len(more), len(self.feeds))), more])
        outputs = self.trace.inline(program.graph, feeds)
        if takes_over:
            self.trace.guard_sum = int(outputs[0, 0])
            for position in self._tie_outputs:
                self.trace.add_ties(int(outputs[0, 1 + position]))
        return outputs[:, 1:]
