"""Writes the body of a twin as text: fresh names and basic blocks, and access to the tape.

`%H` is the address of the tape's header. A twin keeps the fields that it needs in local variables,
which LLVM turns into registers, and exchanges them with the header around calls and returns.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from flattape.native.llvm.faults import FAILED
from flattape.native.llvm.ir import symbol
from flattape.native.llvm.markers import GROW
from flattape.ops.llvm_printer import LlvmPrinter
from flattape.tape.storage import Field
from flattape_kernels.cpu.segments import START, STOP, TYPE, WIDTH

_ARRAYS = (Field.VALUES, Field.FIRST_EDGE, Field.EXPR_INDEX, Field.PARTIAL)
_CURSORS = (Field.NODES, Field.EDGES)
_CACHED = (*_ARRAYS, *_CURSORS)


def _type_of(field: Field) -> str:
    return "ptr" if field in (*_ARRAYS, Field.SEGMENT_ROWS, Field.TIES) else "i64"


def type_of(llvm_type: str, width: int) -> str:
    """Return the type of a vector of `width` such elements, or the scalar type for a width of 1."""
    return llvm_type if width == 1 else f"<{width} x {llvm_type}>"


def end_of(label: str) -> str:
    """Return the label of the last part that a basic block is cut into, which phis must name."""
    return f"{label}.end"


class Arrival(NamedTuple):
    """One more choice for a phi: the value and the node that come from a basic block."""

    basic_block: str
    value: str
    node: str


class Writer:
    """Collects the lines of a function's IR. Values, types and labels are all strings."""

    def __init__(self, index_bytes: int) -> None:
        self.index_bytes = index_bytes
        self.lines: list[str] = []
        self.basic_block = ""  # the label of the basic block that is being written
        self.printer = LlvmPrinter(self.value)
        self._numbers = count()

    def fresh(self) -> str:
        """Return an unused name, for a value or a label."""
        return f"%t{next(self._numbers)}"

    def do(self, *lines: str) -> None:
        """Append lines as they are."""
        self.lines += lines

    def value(self, text: str) -> str:
        """Append an instruction, given without its left side, and return the name of its result."""
        name = self.fresh()
        self.do(f"{name} = {text}")
        return name

    def begin(self, label: str) -> None:
        """Start a basic block. The one before must have ended in a branch or a return."""
        self.basic_block = label
        self.do(f"{label[1:]}:")

    def go_on(self, label: str) -> None:
        """End the current basic block with a branch to a new one, and start that."""
        self.do(f"br label {label}")
        self.begin(label)

    def leave_if(self, condition: str, target: str, rarely: bool = True) -> None:
        """Branch to `target` if `condition` holds, or else carry on in a new basic block."""
        if rarely:
            condition = self.value(f"call i1 @llvm.expect.i1(i1 {condition}, i1 false)")
        onward = self.fresh()
        self.do(f"br i1 {condition}, label {target}, label {onward}")
        self.begin(onward)

    def load_at(self, array: str, position: str, llvm_type: str, width: int = 1) -> str:
        address = self._element(array, position, llvm_type)
        return self.value(f"load {type_of(llvm_type, width)}, ptr {address}, align 8")

    def store_at(
        self, array: str, position: str, llvm_type: str, value: str, width: int = 1
    ) -> None:
        address = self._element(array, position, llvm_type)
        alignment = 4 if llvm_type == "i32" else 8
        self.do(f"store {type_of(llvm_type, width)} {value}, ptr {address}, align {alignment}")

    def store_index_at(self, array: str, position: str, index: str, width: int = 1) -> None:
        """Store a 64-bit index, or a vector of them, at the tape's index width."""
        if self.index_bytes == 4:
            index = self.value(f"trunc {type_of('i64', width)} {index} to {type_of('i32', width)}")
        self.store_at(array, position, f"i{8 * self.index_bytes}", index, width)

    def spread(self, scalar: str, llvm_type: str, width: int) -> str:
        """Return a vector with `scalar` in each of its `width` elements."""
        if width == 1:
            return scalar
        vector, zeros = type_of(llvm_type, width), f"<{width} x i32> zeroinitializer"
        first = self.value(f"insertelement {vector} poison, {llvm_type} {scalar}, i64 0")
        return self.value(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def extreme(self, which: str, integers: Sequence[str]) -> str:
        """Return the least or the greatest of these integers: `which` is "smin" or "smax"."""
        found, *others = integers
        for other in others:
            found = self.value(f"call i64 @llvm.{which}.i64(i64 {found}, i64 {other})")
        return found

    def _element(self, array: str, position: str, llvm_type: str) -> str:
        return self.value(f"getelementptr {llvm_type}, ptr {array}, i64 {position}")


class TwinWriter(Writer):
    """A `Writer` that also emits a twin's reads and writes of its tape.

    Each twin has the basic block `%abort`, which returns at once. Callers check the header's fault.
    """

    def __init__(self, index_bytes: int, make_room_name: str) -> None:
        super().__init__(index_bytes)
        self.make_room_name = make_room_name

    def enter(self) -> None:
        """Start a twin: make the local copies of the header's fields, and fill them."""
        self.begin("%entry")
        self.do(*(f"%{field.name} = alloca {_type_of(field)}" for field in _CACHED))
        self.do("%safe_edges = alloca i64")
        self.do(f"%tag = add i64 0, {self.read_header(Field.TAG)}")
        self.reload()

    def get(self, field: Field) -> str:
        """Load the local copy of a field of the header."""
        return self.value(f"load {_type_of(field)}, ptr %{field.name}")

    def set(self, field: Field, value: str) -> None:
        """Store to the local copy of a field of the header."""
        self.do(f"store {_type_of(field)} {value}, ptr %{field.name}")

    def read_header(self, field: Field) -> str:
        return self.value(f"load {_type_of(field)}, ptr {self._element('%H', str(+field), 'i64')}")

    def write_header(self, field: Field, value: str) -> None:
        self.store_at("%H", str(+field), "i64", value)

    def bytes_in_use(self) -> str:
        """Return the text of an instruction that gives the bytes of the tape's nodes and edges."""
        nodes = self.value(f"mul i64 {self.get(Field.NODES)}, {16 + self.index_bytes}")
        edges = self.value(f"mul i64 {self.get(Field.EDGES)}, {8 + self.index_bytes}")
        return f"add i64 {nodes}, {edges}"

    def publish(self) -> None:
        """Write the local counts of nodes and edges to the header, for other code to see."""
        for field in _CURSORS:
            self.write_header(field, self.get(field))

    def reload(self) -> None:
        """Refresh the local copies from the header, which other code may have changed."""
        for field in _CACHED:
            self.set(field, self.read_header(field))
        # Each node takes an edge at least, so one bound on the edges can stand for both limits.
        nodes = self.value(f"sub i64 {self.read_header(Field.NODE_LIMIT)}, {self.get(Field.NODES)}")
        edges = self.value(f"add i64 {self.get(Field.EDGES)}, {nodes}")
        limit = self.read_header(Field.EDGE_LIMIT)
        safe = self.value(f"call i64 @llvm.smin.i64(i64 {edges}, i64 {limit})")
        self.do(f"store i64 {safe}, ptr %safe_edges")

    def abort_if(self, condition: str, fault: str) -> None:
        """Give up with `fault` if `condition` holds."""
        failed, onward = self.fresh(), self.fresh()
        self.leave_if(condition, failed)
        self.do(f"br label {onward}")
        self.begin(failed)
        self.write_header(Field.FAULT, fault)
        self.publish()  # or the newest handles would not be recognised, and stay in the arguments
        self.do("br label %abort")
        self.begin(onward)

    def offset(self, word: str) -> str:
        """Return a word's bits less the tag, which is its node if the word is a handle."""
        bits = self.value(f"bitcast double {word} to i64")
        bits = self.value(f"freeze i64 {bits}")  # the word may be uninitialised
        return self.value(f"sub i64 {bits}, %tag")

    def is_handle(self, word: str) -> str:
        return self.value(f"icmp ult i64 {self.offset(word)}, {self.get(Field.NODES)}")

    def open(self, word: str, value: str, node: str, tangent: str = "") -> None:
        """Define `value` and `node` from `word`, and any `tangent` that `partial` holds for it."""
        offset = self.offset(word)
        is_plain = self.value(f"icmp uge i64 {offset}, {self.get(Field.NODES)}")
        before, done = self.basic_block, self.fresh()
        self.leave_if(is_plain, done, rarely=False)
        self.assume_node(offset)
        stored, looked = self.load_at(self.get(Field.VALUES), offset, "double"), self.basic_block
        beside = tangent and self.load_at(self.get(Field.PARTIAL), offset, "double")
        self.go_on(done)
        if tangent:
            self.do(f"{tangent} = phi double [{beside}, {looked}], [0.0, {before}]")
        self.do(f"{value} = phi double [{stored}, {looked}], [{word}, {before}]")
        self.do(f"{node} = phi i64 [{offset}, {looked}], [0, {before}]")

    def assume_node(self, node: str) -> None:
        """Tell LLVM that `node` is not 0, so that it drops later tests for a passive value."""
        self.do(f"call void @llvm.assume(i1 {self.value(f'icmp ne i64 {node}, 0')})")

    def box(self, value: str, node: str) -> str:
        """Return the word for a value and its node: a handle, or the value if it is passive."""
        is_active = self.value(f"icmp ne i64 {node}, 0")
        handle = self.value(f"add i64 {node}, %tag")
        number = self.value(f"bitcast double {value} to i64")
        bits = self.value(f"select i1 {is_active}, i64 {handle}, i64 {number}")
        return self.value(f"bitcast i64 {bits} to double")

    def make_room(self, edges: int) -> None:
        """Make sure that one more node with so many edges fits."""
        check, done = self.fresh(), self.fresh()
        self.leave_unless_room(edges, check)
        self.do(f"br label {done}")
        self.begin(check)
        self.ask_for_room(str(edges))
        self.go_on(done)

    def leave_unless_room(self, count: int, target: str) -> None:
        """Branch to `target` unless `count` more nodes and as many edges surely fit."""
        needed = self.value(f"add i64 {self.get(Field.EDGES)}, {count}")
        safe = self.value("load i64, ptr %safe_edges")
        self.leave_if(self.value(f"icmp sgt i64 {needed}, {safe}"), target)

    def ask_for_room(self, edges: str) -> None:
        """Have the tape grow if one more node with so many edges does not fit, or else give up."""
        self.publish()
        self.do(f"call void {symbol(self.make_room_name)}(ptr %H, i64 {edges})")
        self.abort_on_fault()
        self.reload()

    def count_nodes_without_edges(self, count: int = 1) -> None:
        """Lower the bound on the edges, which assumes that each node takes at least one."""
        safe = self.value(f"sub i64 {self.value('load i64, ptr %safe_edges')}, {count}")
        self.do(f"store i64 {safe}, ptr %safe_edges")

    def close_node(self, value: str, width: int = 1) -> str:
        """Append a node that owns the edges written since the last node, and return it.

        If `width` is above 1, `value` is a vector, whose further elements get nodes without edges.
        """
        node, edges = self.get(Field.NODES), self.spread(self.get(Field.EDGES), "i64", width)
        self.store_at(self.get(Field.VALUES), node, "double", value, width)
        following = self.value(f"add i64 {node}, 1")
        self.store_index_at(self.get(Field.FIRST_EDGE), following, edges, width)
        self.set(Field.NODES, self.value(f"add i64 {node}, {width}"))
        self.assume_node(node)
        return node

    def begin_segment(self, segment_type: int, if_full: str) -> str:
        """Append a row that starts at the next node, and return the address of its stop.

        If the table is full, branch to `if_full`, and have the next node ask Python for room. Only
        then, or when Python appends a row, does the table move.
        """
        count, full, onward = self.read_header(Field.SEGMENTS), self.fresh(), self.fresh()
        limit = self.read_header(Field.SEGMENT_LIMIT)
        self.leave_if(self.value(f"icmp uge i64 {count}, {limit}"), full)
        self.do(f"br label {onward}")
        self.begin(full)
        self.write_header(Field.NODE_LIMIT, "0")
        self.do("store i64 -1, ptr %safe_edges", f"br label {if_full}")
        self.begin(onward)
        self.write_header(Field.SEGMENTS, self.value(f"add i64 {count}, 1"))
        row = self._element(self.read_header(Field.SEGMENT_ROWS), count, f"[{WIDTH} x i64]")
        self.store_at(row, str(START), "i64", self.get(Field.NODES))
        self.store_at(row, str(TYPE), "i64", str(segment_type))
        return self._element(row, str(STOP), "i64")

    def join_request(self, request: str) -> None:
        """Add this level's header to those that a request lists."""
        count = self.value(f"load i64, ptr {request}")
        count = self.value(f"add i64 {count}, 1")
        self.do(f"store i64 {count}, ptr {request}")
        self.store_at(request, count, "ptr", "%H")

    def abort_on_fault(self) -> None:
        """Return at once if a callee has left a fault in the header."""
        self.leave_if(self.value(f"icmp ne i64 {self.read_header(Field.FAULT)}, 0"), "%abort")


class CompactWriter(TwinWriter):
    """A `TwinWriter` for long code without loops, where few instructions count more than registers.

    It keeps no copies of the header's fields, and opens words without a branch.
    """

    def enter(self) -> None:
        self.begin("%entry")
        self.do(f"%tag = add i64 0, {self.read_header(Field.TAG)}")

    def get(self, field: Field) -> str:
        return self.read_header(field)

    def set(self, field: Field, value: str) -> None:
        self.write_header(field, value)

    def publish(self) -> None:
        """Write nothing, since the header is always up to date."""

    def reload(self) -> None:
        """Read nothing, since there are no copies."""

    def make_room(self, edges: int) -> None:
        self.ask_for_room(str(edges))

    def open(self, word: str, value: str, node: str, tangent: str = "") -> None:
        offset = self.offset(word)
        is_handle = self.value(f"icmp ult i64 {offset}, {self.get(Field.NODES)}")
        self.do(f"{node} = select i1 {is_handle}, i64 {offset}, i64 0")
        for name, field, plain in ((value, Field.VALUES, word), (tangent, Field.PARTIAL, "0.0")):
            if name:
                stored = self.load_at(self.get(field), node, "double")
                self.do(f"{name} = select i1 {is_handle}, double {stored}, double {plain}")


def make_room_function(name: str, index_bytes: int) -> str:
    """Return the IR of `make_room`'s cold part, which tests the exact limits and asks Python."""
    out = TwinWriter(index_bytes, name)

    def leave_if_room() -> None:
        needed = out.value(f"add i64 {out.read_header(Field.EDGES)}, %edges")
        edges_fit = out.value(f"icmp ule i64 {needed}, {out.read_header(Field.EDGE_LIMIT)}")
        nodes, limit = out.read_header(Field.NODES), out.read_header(Field.NODE_LIMIT)
        node_fits = out.value(f"icmp ult i64 {nodes}, {limit}")
        out.leave_if(out.value(f"and i1 {edges_fit}, {node_fits}"), "%done", rarely=False)

    out.begin("%entry")
    leave_if_room()
    out.do(f"call void @{GROW}(ptr %H, i64 1, i64 %edges)")
    leave_if_room()
    out.write_header(Field.FAULT, str(FAILED))
    out.go_on("%done")
    header = f"define internal void {symbol(name)}(ptr %H, i64 %edges) cold noinline {{"
    return "\n".join([header, *out.lines, "ret void", "}"])
