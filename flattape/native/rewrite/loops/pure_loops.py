"""Finds the innermost loops that change no memory, whose slopes can stay in registers.

What such a loop computes depends on a few *seeds*, the doubles that no iteration changes, and on
the *data* that it loads. Each value carries its slopes in the seeds, and the data is expected to be
passive. Only data that goes straight into one running sum may be active: it is *streamed*, as the
edges of that sum's node.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from flattape.native.analysis.expressions import Expressions, is_choice, reads_values
from flattape.native.analysis.inner_loops import Loop, innermost_loops, is_pure
from flattape.native.llvm.ir import BasicBlock, Function, Instruction
from flattape.native.rewrite.nodes import Tree

VECTOR = 4  # slopes in one register
_MOST_INSTRUCTIONS, _MOST_SEEDS = 1500, 32
_PRODUCTS_PER_EDGE = 4  # what writing an edge and sweeping it cost


class PureLoop:
    """Holds a pure loop's seeds, data and running sum, and the slopes that each value carries."""

    def __init__(self, expressions: Expressions, loop: Loop) -> None:
        self.expressions, self.loop = expressions, loop
        self.entrance, self.basic_blocks = loop.entrance, loop.basic_blocks
        self.defined, self.exits = loop.instructions(), self._exit_values(loop.exits)
        self._inputs = {
            name: inputs for name, i in self.defined.items() if (inputs := self._inputs_of(i))
        }
        self._users = defaultdict(set)
        for name, inputs in self._inputs.items():
            for operand in inputs:
                self._users[operand].add(name)
        words = self.defined.keys() & expressions.words
        self.data = words - self._unchanging()
        self.sum: set[str] = set()  # the running sum's phi, its one tree, and choices of those
        self.streamed: set[str] = set()
        self._find_stream()
        carried = [x for x in self._inputs if x not in self.streamed]
        operands = dict.fromkeys(x for name in carried for x in self._inputs[name])
        self.seeds = [x for x in operands if x not in self.defined or x in words - self.data]
        # For each value with slopes: the positions in `seeds` of those that it may depend on.
        self.directions: dict[str, set[int]] = {x: set() for x in self.sum}
        for direction, seed in enumerate(self.seeds):
            for name in self._downstream([seed]) - self.streamed:
                self.directions.setdefault(name, set()).add(direction)
        active = self._on_the_way_to_roots()
        self.trees = {x: Tree(expressions, x, active) for x in expressions.trees if x in carried}
        self.trees = {root: tree for root, tree in self.trees.items() if root in self.directions}

    def _exit_values(self, exits: list[BasicBlock]) -> dict[tuple[str, str], dict[str, str]]:
        """Return, for each branch that leaves the loop, what the phis at its target get."""
        found = {}
        for basic_block in self.basic_blocks:
            for target in (x for x in exits if x.label in basic_block.successors()):
                phis = [i for i in target.instructions if i.opcode == "phi"]
                values = {
                    str(i.result): i.operands[i.sources.index(basic_block.label)] for i in phis
                }
                found[basic_block.label, target.label] = values
        return found

    def _inputs_of(self, instruction: Instruction) -> list[str]:
        """Return the active values that a root or a choice comes from, and [] for anything else."""
        name, active = str(instruction.result), self.expressions.active
        if name in self.expressions.trees:
            return Tree(self.expressions, name).leaves
        is_chosen = is_choice(instruction) and name in active
        return [x for x in instruction.operands if x in active] if is_chosen else []

    def _unchanging(self) -> set[str]:
        """Return the loop's own values that are the same in every iteration."""
        found: set[str] = set()
        for name, instruction in self.defined.items():
            uses = [x for x in instruction.uses() if x in self.defined]
            if instruction.opcode != "phi" and found.issuperset(uses):
                found.add(name)
        return found

    def _downstream(self, names: Iterable[str]) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self._users[name]
        return found

    def _on_the_way_to_roots(self) -> set[str]:
        """Return the values that are active if only streamed data is, steps within trees too."""
        active = self.directions.keys() | self.streamed
        for name in self.defined.keys() & self.expressions.trees.keys():
            for step in reversed(self.expressions.trees[name]):
                if not active.isdisjoint(self.expressions.steps[step].differentiable_operands()):
                    active.add(step)
        return active

    def _find_stream(self) -> None:
        """Set `sum` and `streamed`, if all the loop's data goes straight into one running sum."""
        for phi in filter(is_choice, self.basic_blocks[0].instructions):
            family = self._downstream([str(phi.result)])
            if phi.opcode == "phi" and (root := self._root_of_sum(str(phi.result), family)):
                streamed = self._feeding_only(root, family)
                # Where other data must be passive, this probably is too.
                if streamed and streamed >= self.data:
                    self.sum, self.streamed = family, streamed

    def _root_of_sum(self, phi: str, family: set[str]) -> str | None:
        """Return the root of the one tree that adds to `phi`, or None if `phi` is no running sum.

        The edges written so far must stay a part of every member of `family`.
        """
        roots = [name for name in family if name in self.expressions.trees]
        if len(roots) != 1 or family.intersection(self._inputs[roots[0]]) != {phi}:
            return None
        for name in family - {*roots}:
            choice = self.defined[name]
            others = [x for x in choice.operands if x not in family]
            if len(others) > (name == phi) or any(x in self.defined for x in others):
                return None
        leaves_once = all(len(family & {*values.values()}) < 2 for values in self.exits.values())
        return roots[0] if leaves_once and Tree(self.expressions, roots[0]).adds_to(phi) else None

    def _feeding_only(self, root: str, family: set[str]) -> set[str]:
        """Return the data, and the choices among it, that no tree but that of `root` reads."""
        found = self._downstream(self.data) - family - self.expressions.trees.keys()
        while unfit := {
            name
            for name in found
            if not self._users[name] <= found | {root}
            or any(x in self.defined and x not in found for x in self._inputs.get(name, ()))
        }:
            found -= unfit
        return found if found.intersection(self._inputs[root]) else set()

    def fed_back(self) -> set[str]:
        """Return the values whose slopes come of multiplying those of earlier iterations."""
        phis = [str(i.result) for i in self.basic_blocks[0].instructions if i.opcode == "phi"]
        scaled = {x for tree in self.trees.values() for x in tree.leaves if not tree.adds_to(x)}
        states = [phi for phi in phis if not scaled.isdisjoint(self._downstream([phi]))]
        return self._downstream(states) & self.directions.keys()

    def leaving(self) -> set[str]:
        """Return the values with slopes that are used after the loop. Each gets a node."""
        values = {x for values in self.exits.values() for x in values.values()}
        return values & self.directions.keys() & self._inputs.keys()

    def chunks(self, name: str, width: int) -> list[int]:
        """Return the indices of the registers, of `width` slopes each, that a value needs."""
        return sorted({direction // width for direction in self.directions.get(name, ())})

    def products(self, width: int) -> int:
        """Count the multiplications in an iteration, and for vectors the partials' broadcasts."""
        leaves = [leaf for tree in self.trees.values() for leaf in tree.leaves]
        return sum(len(self.chunks(x, width)) + (width > 1) for x in leaves if x in self.directions)

    def is_worthwhile(self, width: int) -> bool:
        """Say whether carrying slopes is cheaper than writing edges.

        The nodes that the loop leaves must also not outweigh the edges of two iterations.
        """
        edges = sum(len(tree.leaves) for tree in self.trees.values())
        closing = sum(len(self.directions[name]) for name in self.leaving())
        is_cheap = self.products(width) <= _PRODUCTS_PER_EDGE * edges and closing <= 2 * edges
        return bool(edges) and is_cheap and len(self.seeds) <= _MOST_SEEDS

    def moves_a_carried_value(self) -> bool:
        """Say whether the loop uses a value with slopes as a word, which would take a node."""
        steps = self.expressions.steps
        return any(
            name in self._inputs and name not in self.streamed
            for basic_block in self.basic_blocks
            for i in basic_block.instructions
            if not (i.result in steps or is_choice(i) or reads_values(i))
            for name in i.uses()
        )


def pure_loops(function: Function, expressions: Expressions) -> Iterator[PureLoop]:
    """Yield the innermost loops for which a quick copy can be written."""
    for loop in innermost_loops(function, expressions):
        instructions = [i for basic_block in loop.basic_blocks for i in basic_block.instructions]
        is_small = len(instructions) <= _MOST_INSTRUCTIONS
        if is_small and all(is_pure(i, expressions) for i in instructions):
            found = PureLoop(expressions, loop)
            if not found.moves_a_carried_value():
                yield found
