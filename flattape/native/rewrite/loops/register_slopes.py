"""Writes the quick copy of a pure loop, which keeps slopes in registers and makes nodes at its end.

The copy gives up if it meets active data that it cannot stream, or a slope that is not finite or
may have underflowed to some effect. As it has changed nothing, the recorded loop then starts from
the beginning.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from flattape.native.analysis.expressions import is_choice, reads_values
from flattape.native.llvm.ir import Instruction
from flattape.native.llvm.writer import Arrival, TwinWriter, end_of, type_of
from flattape.native.rewrite import nodes
from flattape.native.rewrite.loops.pure_loops import PureLoop
from flattape.native.rewrite.loops.wide_sums import WideSum
from flattape.native.rewrite.noticing import Noticing
from flattape.ops.llvm_printer import literal
from flattape.ops.op import SMALLEST_NORMAL, parse
from flattape.tape.storage import Field
from flattape_kernels.cpu.scaled_sweeps import HARMLESS, LARGE, MARGIN

_FLUSHED_FROM = 1e-150  # the size of a value beside which a subnormal slope is nothing
_IS_LARGE = parse(f"size > {LARGE} and size < inf")
_HAS_SHRUNK = parse(f"least < {SMALLEST_NORMAL} and (size > 0 and size < {1 / LARGE})")


class Slopes(NamedTuple):
    """Names the IR values that hold one double's slopes in the seeds."""

    chunks: dict[int, str]  # each of `width` directions; a missing one is zero
    mask: str = "0"  # a bit for each active seed that it has come from
    cursor: str = ""  # for the running sum: the end of its edges
    gain: str = ""  # what an error of 1 in each earlier iteration's slopes has grown to


class QuickLoop:
    """Writes one pure loop's quick copy, and collects its `arrivals` at the phis after the loop.

    `value`, `node` and `taint` give the twin's own names for what was defined before the loop.
    """

    def __init__(
        self,
        loop: PureLoop,
        out: TwinWriter,
        value: Callable[[str], str],
        node: Callable[[str], str],
        taint: Callable[[str], str],
        noticing: Noticing,
        width: int,
        is_last: bool,
    ) -> None:
        self._loop, self._out, self._outer_value, self._outer_node = loop, out, value, node
        self._outer_taint, self._noticing = taint, noticing
        self._width, self._is_last = width, is_last
        self._type = type_of("double", width)
        self._labels = {basic_block.label for basic_block in loop.basic_blocks}
        self._give_up, self.entry = end_of(loop.entrance), f"{loop.basic_blocks[0].label}.enter"
        self._slopes: dict[str, Slopes] = {}
        self._unfinished: list[tuple[int, str, Instruction, Callable[[str], str]]] = []
        self._fed = loop.fed_back() if is_last else set()
        # A gain and thorough tests are free only where the loop waits for its one tree anyway.
        self._with_gain = self._fed if len(loop.trees) == 1 else set()
        self.arrivals: dict[str, list[Arrival]] = defaultdict(list)

    def allocate(self) -> None:
        """Emit a cell for the node of each seed that the loop loads, and may never reach."""
        for seed in self._loop.seeds:
            if seed in self._loop.defined:
                self._out.do(f"{seed}.seen = alloca i64")

    def write(self) -> None:
        """Emit the copy, from the label `entry` to the loop's exits."""
        loop, out = self._loop, self._out
        out.begin(self.entry)
        any_node = "1" if loop.streamed else "0"
        for seed in loop.seeds:
            if seed in loop.defined:
                out.do(f"store i64 0, ptr {seed}.seen")
            else:
                self._begin_seed(seed)
            any_node = out.value(
                f"or i64 {any_node}, {1 if seed in loop.defined else self._node(seed)}"
            )
        out.leave_if(out.value(f"icmp eq i64 {any_node}, 0"), self._give_up, rarely=False)
        self._start, self._limit = out.get(Field.EDGES), out.read_header(Field.EDGE_LIMIT)
        wide = WideSum.of(loop, out, self._noticing.ties) if self._is_last else None
        starts = self._begin_wide(wide) if wide else {}
        out.go_on(end_of(self.entry))
        out.do(f"br label {self._own(loop.basic_blocks[0].label)}")
        for basic_block in loop.basic_blocks:
            self._basic_block(basic_block.label, basic_block.instructions)
        for line, head, phi, part in self._unfinished:
            pairs = zip(phi.operands, phi.sources, strict=True)
            ends = [
                (part(x), self._own(at))
                if at in self._labels
                else (part(starts.get(str(phi.result), x)), self.entry)
                for x, at in pairs
            ]
            out.lines[line] = head + ", ".join(f"[{x}, {end_of(at)}]" for x, at in ends)
        for (source, target), values in loop.exits.items():
            out.begin(_between(source, target))
            self._leave(values, self._value)
            out.do(f"br label {target}")

    def _begin_wide(self, wide: WideSum) -> dict[str, str]:
        """Emit the terms that go in vectors, and return what the header's phis then start from."""
        loop, out, llvm_type = self._loop, self._out, self._type
        done = wide.write(self._value, self._node, self._start, self._limit)
        phi = loop.defined[wide.total]
        first = self._of(phi.operands[phi.sources.index(loop.entrance)])
        indices, mask = loop.chunks(wide.total, self._width), first.mask
        chunks = {index: first.chunks.get(index, "zeroinitializer") for index in indices}
        for seed, slope in done.slopes.items():
            index, element = divmod(loop.seeds.index(seed), self._width)
            if self._width > 1:
                slope = out.value(
                    f"insertelement {llvm_type} zeroinitializer, double {slope}, i64 {element}"
                )
            chunks[index] = out.value(f"fadd {llvm_type} {chunks[index]}, {slope}")
            bit = out.value(f"select i1 {done.has_terms}, i64 {self._of(seed).mask}, i64 0")
            mask = out.value(f"or i64 {mask}, {bit}")
        total = done.phis[wide.total]
        self._slopes[total] = Slopes(chunks, mask, done.cursor)
        if wide.end:
            (root,), onward = loop.trees, out.fresh()
            out.leave_if(out.value(f"xor i1 {done.has_ended}, true"), onward, rarely=False)
            self._slopes[root] = self._slopes[total]
            self._leave(loop.exits[wide.end], lambda x: total if x == root else self._value(x))
            out.do(f"br label {wide.end[1]}")
            out.begin(onward)
        return done.phis

    def _own(self, name: str) -> str:
        """Return the copy's name for a value or a label of the loop. Other names stay."""
        return f"{name}.quick" if name in self._loop.defined or name in self._labels else name

    def _has_node(self, name: str) -> bool:
        return name in self._loop.streamed or name in self._loop.seeds

    def _value(self, name: str) -> str:
        if name not in self._loop.defined:
            return self._outer_value(name)
        is_opened = name in self._loop.expressions.words and self._has_node(name)
        return self._own(name) + ".value" * is_opened

    def _node(self, name: str) -> str:
        if name not in self._loop.defined:
            return self._outer_node(name)
        return f"{self._own(name)}.node" if self._has_node(name) else "0"

    def _taint(self, name: str) -> str:
        """Return an integer that is 0 if a value is passive. A running sum counts as active."""
        if name not in self._loop.defined:
            return self._outer_taint(name)
        if name in self._noticing.tainted:
            return f"{self._own(name)}.taint"
        if name in self._loop.sum:
            return "1"
        return self._slopes[name].mask if name in self._slopes else self._node(name)

    def _word(self, name: str) -> str:
        expressions = self._loop.expressions
        if name in expressions.words or name not in expressions.active:
            return self._own(name)
        return self._out.box(self._value(name), self._node(name))

    def _basic_block(self, label: str, instructions: list[Instruction]) -> None:
        out, phis = self._out, [i for i in instructions if i.opcode == "phi"]
        out.begin(self._own(label))
        for phi in phis:
            self._choose(phi)
        for phi in phis if self._is_last and label == self._loop.basic_blocks[0].label else ():
            self._flush_decayed(phi)
            self._add_to_gain(str(phi.result))
        for instruction in instructions[len(phis) : -1]:
            self._instruction(instruction)
        out.go_on(end_of(self._own(label)))
        exits = {to: _between(label, to) for at, to in self._loop.exits if at == label}
        out.do(instructions[-1].substituted(lambda x: exits.get(x) or self._own(x)))

    def _instruction(self, instruction: Instruction) -> None:
        loop, out, name = self._loop, self._out, instruction.result or ""
        if is_choice(instruction):
            self._choose(instruction)
            return
        on_values = name in loop.expressions.steps or reads_values(instruction)
        text = instruction.substituted(self._value if on_values else self._word)
        out.do(f"{self._own(name)} = {text}" if name else text)
        if name in loop.trees:
            self._differentiate(loop.trees[name])
        elif name in loop.expressions.words and self._has_node(name):
            out.open(self._own(name), self._value(name), self._node(name))
            if name in loop.seeds:
                out.do(f"store i64 {self._node(name)}, ptr {name}.seen")
                self._begin_seed(name)
        elif name in loop.expressions.words:
            out.leave_if(out.is_handle(self._own(name)), self._give_up)
        self._noticing.emit(instruction, self._value, self._taint)

    def _begin_seed(self, seed: str) -> None:
        """Give a seed the slope 1 in its own direction, and its bit if it is active."""
        direction, out = self._loop.seeds.index(seed), self._out
        if self._is_last and seed not in self._loop.defined:  # it could amplify an underflow
            size = self._size(self._value(seed), "double")
            out.leave_if(out.printer.expression(_IS_LARGE, {"size": size}), self._give_up)
        unit = [1.0 * (i == direction % self._width) for i in range(self._width)]
        is_active = out.value(f"icmp ne i64 {self._node(seed)}, 0")
        mask = out.value(f"select i1 {is_active}, i64 {1 << direction}, i64 0")
        self._slopes[seed] = Slopes({direction // self._width: self._constant(unit)}, mask)

    def _constant(self, numbers: list[float]) -> str:
        parts = ", ".join(f"double {literal(number)}" for number in numbers)
        return literal(numbers[0]) if self._width == 1 else f"<{parts}>"

    def _of(self, name: str) -> Slopes:
        return self._slopes.get(name) or Slopes({})

    def _choose(self, choice: Instruction) -> None:
        """Emit a phi or a select for a value, and one like it for its node or its slopes."""
        name, loop, out = str(choice.result), self._loop, self._out

        def chosen(llvm_type: str, part: Callable[[str], str], result: str = "") -> str:
            result = result or out.fresh()
            if choice.opcode == "phi":
                self._unfinished.append(
                    (len(out.lines), f"{result} = phi {llvm_type} ", choice, part)
                )
                out.do("")
            else:
                condition = " ".join(map(self._own, choice.condition.split(" ")))
                choices = ", ".join(f"{llvm_type} {part(x)}" for x in choice.operands)
                out.do(f"{result} = select {condition}, {choices}")
            return result

        def chunk(index: int) -> str:
            return chosen(self._type, lambda x: self._of(x).chunks.get(index, "zeroinitializer"))

        chosen(choice.type, self._value, self._own(name))
        if name in self._noticing.tainted:
            chosen("i64", self._taint, self._taint(name))
        if name in loop.streamed:
            chosen("i64", self._node, self._node(name))
        elif name in loop.directions:
            self._slopes[name] = Slopes(
                {index: chunk(index) for index in loop.chunks(name, self._width)},
                chosen("i64", lambda x: self._of(x).mask),
                chosen("i64", lambda x: self._of(x).cursor or self._start)
                if name in loop.sum
                else "",
                chosen("double", lambda x: self._of(x).gain or "0.0")
                if name in self._with_gain
                else "",
            )

    def _flush_decayed(self, phi: Instruction) -> None:
        """Emit code that sets a phi's subnormal slopes in the loop's first state to zero.

        The slope in a forgotten first state would stay subnormal, which is slow on many CPUs.
        """
        loop, out, name, llvm_type = self._loop, self._out, str(phi.result), self._type
        if name not in self._slopes or name in loop.sum:
            return
        firsts = [
            x for i in loop.basic_blocks[0].instructions if i.opcode == "phi" for x in i.operands
        ]
        decaying = {loop.seeds.index(x) // self._width for x in firsts if x in loop.seeds}
        for index in decaying & self._slopes[name].chunks.keys():
            slope, size = self._slopes[name].chunks[index], self._size(self._own(name), "double")
            is_large = out.value(f"fcmp ogt double {size}, {literal(_FLUSHED_FROM)}")
            least = out.value(
                f"select i1 {is_large}, double {literal(SMALLEST_NORMAL)}, double 0.0"
            )
            is_tiny = out.value(
                f"fcmp olt {llvm_type} {self._size(slope, llvm_type)}, {self._spread(least)}"
            )
            flushed = (
                f"select {llvm_type.replace('double', 'i1')} {is_tiny}, {llvm_type} zeroinitializer"
            )
            self._slopes[name].chunks[index] = out.value(f"{flushed}, {llvm_type} {slope}")

    def _add_to_gain(self, phi: str) -> None:
        """Emit this iteration's error in a phi, of a size that will not cancel with another's."""
        if phi in self._with_gain:
            error = literal(math.sqrt(2 + sorted(self._fed).index(phi)))
            gain = self._out.value(f"fadd double {self._slopes[phi].gain}, {error}")
            self._slopes[phi] = self._slopes[phi]._replace(gain=gain)
            # Slopes so large could make up for a partial that has underflowed.
            is_large = f"fcmp ugt double {self._size(gain, 'double')}, {literal(LARGE)}"
            self._out.leave_if(self._out.value(is_large), self._give_up)

    def _leave_if_underflow_matters(self, name: str, value: str, slopes: Iterable[str]) -> None:
        """Give up if the loop has amplified what an underflow would have lost of these slopes.

        The code after the loop may do so too, if the value has shrunk as much as a slope.
        """
        out, least, size = self._out, "1.0", self._size(value, "double")
        for slope in slopes:
            least = self._extreme("minnum", least, self._size(slope, "double"))
        if gain := self._slopes[name].gain:
            margin = out.value(f"fmul double {least}, {literal(MARGIN)}")
            harmless = self._extreme("maxnum", margin, literal(HARMLESS))
            has_grown = out.value(f"fcmp ugt double {self._size(gain, 'double')}, {harmless}")
            out.leave_if(has_grown, self._give_up)
        names = {"least": least, "size": size}
        out.leave_if(out.printer.expression(_HAS_SHRUNK, names), self._give_up)

    def _extreme(self, which: str, a: str, b: str) -> str:
        return self._out.value(f"call double @llvm.{which}.f64(double {a}, double {b})")

    def _size(self, number: str, llvm_type: str) -> str:
        suffix = "f64" if llvm_type == "double" else f"v{self._width}f64"
        return self._out.value(f"call {llvm_type} @llvm.fabs.{suffix}({llvm_type} {number})")

    def _spread(self, number: str) -> str:
        return self._out.spread(number, "double", self._width)

    def _differentiate(self, tree: nodes.Tree) -> None:
        """Emit the slopes of a tree's root, and for the running sum the streamed data's edges."""
        loop, out, llvm_type = self._loop, self._out, self._type
        adjoints = nodes.Adjoints(tree, out, self._value, self._give_up, bool(self._with_gain))
        adjoints.compute_shared(checks=tree.root in loop.sum)
        chunks: dict[int, str] = {}
        mask = cursor = gain = ""
        # Seeds first, so that what the last iteration gave is waited for as late as can be.
        for leaf in sorted(
            filter(self._slopes.get, tree.leaves), key=lambda x: x not in loop.seeds
        ):
            slopes, scalar = self._slopes[leaf], self._partial(adjoints, tree, leaf)
            partial = self._spread(scalar)
            if slopes.gain:
                term = out.value(f"fmul contract double {scalar}, {slopes.gain}")
                gain = out.value(f"fadd contract double {gain}, {term}") if gain else term
            for index, chunk in slopes.chunks.items():
                term = out.value(f"fmul contract {llvm_type} {partial}, {chunk}")
                if index in chunks:
                    term = out.value(f"fadd contract {llvm_type} {chunks[index]}, {term}")
                chunks[index] = term
            mask = out.value(f"or i64 {mask or 0}, {slopes.mask}")
            cursor = cursor or slopes.cursor
        if cursor:
            # In the order of their loads, which is likely to be that of their nodes.
            leaves = [x for x in loop.defined if x in loop.streamed and x in tree.leaves]
            self._start_again_unless_it_fits(out.value(f"add i64 {cursor}, {len(leaves)}"))
            place = out.get(Field.EXPR_INDEX), out.get(Field.PARTIAL), cursor
            cursor = nodes.write_edges(out, leaves, adjoints, self._node, place)
        self._slopes[tree.root] = Slopes(chunks, mask, cursor, gain)

    def _start_again_unless_it_fits(self, end: str) -> None:
        """Emit code that grows the tape and restarts the copy, if the edges up to `end` do not fit.

        A call that came back into the loop would cost it its registers. Tapes grow by half, so
        restarts are few.
        """
        out, is_full, fits = self._out, self._out.fresh(), self._out.fresh()
        out.leave_if(out.value(f"icmp sgt i64 {end}, {self._limit}"), is_full)
        out.do(f"br label {fits}")
        out.begin(is_full)
        out.ask_for_room(out.value(f"sub i64 {end}, {self._start}"))
        out.do(f"br label {self.entry}")
        out.begin(fits)

    def _partial(self, adjoints: nodes.Adjoints, tree: nodes.Tree, leaf: str) -> str:
        """Emit the root's partial in `leaf`, skipping a costly one if `leaf` is a passive seed.

        A passive exponent must not cost a logarithm, nor give its NaN.
        """
        out = self._out
        if leaf not in self._loop.seeds or not tree.is_costly(leaf):
            return adjoints.of_leaf(leaf, checks=False)
        before, done = out.basic_block, out.fresh()
        out.leave_if(out.value(f"icmp eq i64 {self._node(leaf)}, 0"), done, rarely=False)
        partial, computed = adjoints.of_leaf(leaf, checks=False), out.basic_block
        out.go_on(done)
        return out.value(f"phi double [{partial}, {computed}], [0.0, {before}]")

    def _leave(self, values: dict[str, str], value: Callable[[str], str]) -> None:
        """Emit one exit: give up unless all slopes are finite, then make the results' nodes."""
        loop, out = self._loop, self._out
        # The running sum is first: its node must close the edges that are open.
        names = sorted({*values.values()} & loop.leaving(), key=lambda x: (x not in loop.sum, x))
        slopes = {name: self._by_direction(name) for name in names}
        total = "0.0"
        for slope in [slope for by_direction in slopes.values() for slope in by_direction.values()]:
            total = out.value(f"fadd double {total}, {slope}")
        if total != "0.0":
            spoilt = out.value(f"fsub double {total}, {total}")
            out.leave_if(out.printer.compare("uno", spoilt, spoilt), self._give_up)
        for name in (x for x in names if x in self._fed):
            self._leave_if_underflow_matters(name, value(name), slopes[name].values())
        made = {name: self._close(name, value(name), slopes[name]) for name in names}
        for phi, name in values.items():
            is_tainted = phi in self._noticing.tainted
            node = self._taint(name) if is_tainted else made.get(name) or self._node(name)
            self.arrivals[phi].append(Arrival(out.basic_block, value(name), node))

    def _by_direction(self, name: str) -> dict[int, str]:
        chunks, width = self._slopes[name].chunks, self._width
        return {
            k: chunks[k]
            if width == 1
            else self._out.value(
                f"extractelement {self._type} {chunks[k // width]}, i64 {k % width}"
            )
            for k in sorted(self._loop.directions[name])
        }

    def _close(self, name: str, value: str, slopes: dict[int, str]) -> str:
        """Emit a node whose edges are a value's slopes, and return it, or 0 if none is active."""
        loop, out, (_, mask, cursor, _) = self._loop, self._out, self._slopes[name]
        streamed = out.value(f"sub i64 {cursor}, {self._start}") if cursor else "0"
        before, done = out.basic_block, out.fresh()
        is_passive = out.value(f"icmp eq i64 {out.value(f'or i64 {mask}, {streamed}')}, 0")
        out.leave_if(is_passive, done, rarely=False)
        if cursor:
            out.set(Field.EDGES, cursor)
        out.make_room(len(slopes))
        if cursor:  # its edges may all lie before that check
            out.count_nodes_without_edges()
        edge = out.get(Field.EDGES)
        for direction, slope in slopes.items():  # an edge that is not needed is overwritten
            seed = loop.seeds[direction]
            node = (
                out.value(f"load i64, ptr {seed}.seen")
                if seed in loop.defined
                else self._node(seed)
            )
            out.store_index_at(out.get(Field.EXPR_INDEX), edge, node)
            out.store_at(out.get(Field.PARTIAL), edge, "double", slope)
            is_needed = out.value(f"and i64 {out.value(f'lshr i64 {mask}, {direction}')}, 1")
            edge = out.value(f"add i64 {edge}, {is_needed}")
        out.set(Field.EDGES, edge)
        node, closed = out.close_node(value), out.basic_block
        out.go_on(done)
        return out.value(f"phi i64 [{node}, {closed}], [0, {before}]")


def _between(source: str, target: str) -> str:
    return f"{source}.to.{target[1:]}"
