"""Writing the body of a twin: fresh names and blocks, and access to the tape.

`%H` is the address of the tape's header. A twin keeps the fields that it needs in local slots,
which LLVM turns into registers, and exchanges them with the header around calls and returns.
"""

from itertools import count

from flattape.native.faults import NO_ROOM
from flattape.ops.llvm_printer import LlvmPrinter
from flattape.tape.storage import Field

_ADDRESSES = (Field.VALUES, Field.FIRST_EDGE, Field.EXPR_INDEX, Field.PARTIAL, Field.GROW)
_CURSORS = (Field.NODES, Field.EDGES)
_CACHED = (*_ADDRESSES[:4], *_CURSORS, Field.NODE_LIMIT, Field.EDGE_LIMIT)


def _type_of(field: Field) -> str:
    return "ptr" if field in _ADDRESSES else "i64"


class Writer:
    def __init__(self, index_bytes: int) -> None:
        self.index_bytes = index_bytes
        self.lines: list[str] = []
        self.block = ""
        self.printer = LlvmPrinter(self.value)
        self._numbers = count()

    def fresh(self) -> str:
        return f"%t{next(self._numbers)}"

    def do(self, *lines: str) -> None:
        self.lines += lines

    def value(self, text: str) -> str:
        name = self.fresh()
        self.do(f"{name} = {text}")
        return name

    def begin(self, label: str) -> None:
        self.block = label
        self.do(f"{label[1:]}:")

    def go_on(self, label: str) -> None:
        self.do(f"br label {label}")
        self.begin(label)

    def leave_if(self, condition: str, target: str, rarely: bool = True) -> None:
        """Branch to `target`, or else carry on in a new block."""
        if rarely:
            condition = self.value(f"call i1 @llvm.expect.i1(i1 {condition}, i1 false)")
        onward = self.fresh()
        self.do(f"br i1 {condition}, label {target}, label {onward}")
        self.begin(onward)

    def store_at(self, array: str, position: str, kind: str, value: str) -> None:
        self.do(f"store {kind} {value}, ptr {self._element(array, position, kind)}")

    def store_index_at(self, array: str, position: str, index: str) -> None:
        if self.index_bytes == 4:
            index = self.value(f"trunc i64 {index} to i32")
        self.store_at(array, position, f"i{8 * self.index_bytes}", index)

    def _element(self, array: str, position: str, kind: str) -> str:
        return self.value(f"getelementptr {kind}, ptr {array}, i64 {position}")


class TwinWriter(Writer):
    """Each twin has the block `%abort`, which returns at once. Callers check the header's fault."""

    def enter(self) -> None:
        self.begin("%entry")
        self.do(*(f"%{field.name} = alloca {_type_of(field)}" for field in _CACHED))
        self.do(f"%tag = add i64 0, {self.read_header(Field.TAG)}")
        self.reload()

    def get(self, field: Field) -> str:
        return self.value(f"load {_type_of(field)}, ptr %{field.name}")

    def set(self, field: Field, value: str) -> None:
        self.do(f"store {_type_of(field)} {value}, ptr %{field.name}")

    def read_header(self, field: Field) -> str:
        return self.value(f"load {_type_of(field)}, ptr {self._element('%H', str(+field), 'i64')}")

    def write_header(self, field: Field, value: str) -> None:
        self.store_at("%H", str(+field), "i64", value)

    def publish(self) -> None:
        for field in _CURSORS:
            self.write_header(field, self.get(field))

    def reload(self) -> None:
        for field in _CACHED:
            self.set(field, self.read_header(field))

    def abort_if(self, condition: str, fault: str) -> None:
        failed, onward = self.fresh(), self.fresh()
        self.leave_if(condition, failed)
        self.do(f"br label {onward}")
        self.begin(failed)
        self.write_header(Field.FAULT, fault)
        self.do("br label %abort")
        self.begin(onward)

    def open(self, word: str, value: str, node: str) -> None:
        """Define `value` and `node` from `word`."""
        bits = self.value(f"bitcast double {word} to i64")
        bits = self.value(f"freeze i64 {bits}")  # the word may be uninitialised
        offset = self.value(f"sub i64 {bits}, %tag")
        is_plain = self.value(f"icmp uge i64 {offset}, {self.get(Field.NODES)}")
        before, done = self.block, self.fresh()
        self.leave_if(is_plain, done, rarely=False)
        self.assume_node(offset)
        address = self._element(self.get(Field.VALUES), offset, "double")
        stored, looked = self.value(f"load double, ptr {address}"), self.block
        self.go_on(done)
        self.do(f"{value} = phi double [{stored}, {looked}], [{word}, {before}]")
        self.do(f"{node} = phi i64 [{offset}, {looked}], [0, {before}]")

    def assume_node(self, node: str) -> None:
        self.do(f"call void @llvm.assume(i1 {self.value(f'icmp ne i64 {node}, 0')})")

    def box(self, value: str, node: str) -> str:
        """The word for a value and its node."""
        is_active = self.value(f"icmp ne i64 {node}, 0")
        handle = self.value(f"add i64 {node}, %tag")
        number = self.value(f"bitcast double {value} to i64")
        bits = self.value(f"select i1 {is_active}, i64 {handle}, i64 {number}")
        return self.value(f"bitcast i64 {bits} to double")

    def make_room(self, edges: int) -> None:
        """Make sure that one more node with so many edges fits."""
        grow, done = self.fresh(), self.fresh()
        for is_full in self._fullness(edges):
            self.leave_if(is_full, grow)
        self.do(f"br label {done}")
        self.begin(grow)
        self.publish()
        self.do(f"call void {self.read_header(Field.GROW)}(ptr %H, i64 {edges}) cold")
        self.reload()
        no_nodes, no_edges = self._fullness(edges)
        self.abort_if(self.value(f"or i1 {no_nodes}, {no_edges}"), str(NO_ROOM))
        self.go_on(done)

    def _fullness(self, edges: int) -> tuple[str, str]:
        needed = self.value(f"add i64 {self.get(Field.EDGES)}, {edges}")
        return (
            self.value(f"icmp uge i64 {self.get(Field.NODES)}, {self.get(Field.NODE_LIMIT)}"),
            self.value(f"icmp ugt i64 {needed}, {self.get(Field.EDGE_LIMIT)}"),
        )
