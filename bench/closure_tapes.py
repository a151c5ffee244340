"""The usual ways to write reverse mode in Python: a closure for each operation.

Both are written to be fast: slots, no node for a constant, no recursion and no NumPy scalars.
They differ in how they find the order of the sweep.
"""

import math


class Wengert:
    """Closures are appended to a list, which the sweep runs backwards."""

    __slots__ = ("adjoint", "value")
    tape = []  # noqa: RUF012

    def __init__(self, value):
        self.value = value
        self.adjoint = 0.0

    def _unary(self, value, slope):
        out = Wengert(value)

        def backward():
            self.adjoint += slope * out.adjoint

        Wengert.tape.append(backward)
        return out

    def _binary(self, other, value, slope, other_slope):
        out = Wengert(value)

        def backward():
            self.adjoint += slope * out.adjoint
            other.adjoint += other_slope * out.adjoint

        Wengert.tape.append(backward)
        return out

    # The commonest operators are written out, which saves a call and a cell or two.
    def __add__(self, other):
        if type(other) is Wengert:
            out = Wengert(self.value + other.value)

            def backward():
                self.adjoint += out.adjoint
                other.adjoint += out.adjoint
        else:
            out = Wengert(self.value + other)

            def backward():
                self.adjoint += out.adjoint

        Wengert.tape.append(backward)
        return out

    def __sub__(self, other):
        if type(other) is not Wengert:
            return self + -other
        out = Wengert(self.value - other.value)

        def backward():
            self.adjoint += out.adjoint
            other.adjoint -= out.adjoint

        Wengert.tape.append(backward)
        return out

    def __mul__(self, other):
        if type(other) is Wengert:
            out = Wengert(self.value * other.value)

            def backward():
                self.adjoint += other.value * out.adjoint
                other.adjoint += self.value * out.adjoint
        else:
            out = Wengert(self.value * other)

            def backward():
                self.adjoint += other * out.adjoint

        Wengert.tape.append(backward)
        return out

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other):
        return self._unary(other - self.value, -1.0)

    def __truediv__(self, other):
        if type(other) is not Wengert:
            return self * (1.0 / other)
        value = self.value / other.value
        return self._binary(other, value, 1.0 / other.value, -value / other.value)

    def __rtruediv__(self, other):
        value = other / self.value
        return self._unary(value, -value / self.value)

    def exp(self):
        value = math.exp(self.value)
        return self._unary(value, value)

    def log(self):
        return self._unary(math.log(self.value), 1.0 / self.value)

    def sweep(self):
        self.adjoint = 1.0
        for backward in reversed(Wengert.tape):
            backward()


class Graph:
    """As in micrograd: each node holds its closure and its operands, and the sweep sorts them."""

    __slots__ = ("adjoint", "backward", "operands", "value")

    def __init__(self, value, operands=()):
        self.value = value
        self.adjoint = 0.0
        self.operands = operands
        self.backward = None

    def __add__(self, other):
        if type(other) is Graph:
            out = Graph(self.value + other.value, (self, other))

            def backward(adjoint):
                self.adjoint += adjoint
                other.adjoint += adjoint
        else:
            out = Graph(self.value + other, (self,))

            def backward(adjoint):
                self.adjoint += adjoint

        out.backward = backward
        return out

    def __sub__(self, other):
        if type(other) is not Graph:
            return self + -other
        out = Graph(self.value - other.value, (self, other))

        def backward(adjoint):
            self.adjoint += adjoint
            other.adjoint -= adjoint

        out.backward = backward
        return out

    def __mul__(self, other):
        if type(other) is Graph:
            out = Graph(self.value * other.value, (self, other))

            def backward(adjoint):
                self.adjoint += other.value * adjoint
                other.adjoint += self.value * adjoint
        else:
            out = Graph(self.value * other, (self,))

            def backward(adjoint):
                self.adjoint += other * adjoint

        out.backward = backward
        return out

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other):
        out = Graph(other - self.value, (self,))

        def backward(adjoint):
            self.adjoint -= adjoint

        out.backward = backward
        return out

    def sweep(self):
        order, seen, pending = [], set(), [self]
        while pending:
            node = pending.pop()
            if node is None:  # all the operands of the next node are in order
                order.append(pending.pop())
            elif node.operands and node not in seen:
                seen.add(node)
                pending += (node, None, *node.operands)
        self.adjoint = 1.0
        for node in reversed(order):
            node.backward(node.adjoint)


def gradient(kind, f, container=list):
    """The gradient of `f(x, *args)` on a closure tape, where x is a `container` of its nodes."""

    def run(x, *args):
        inputs = [kind(value) for value in x.tolist()]
        f(container(inputs), *args).sweep()
        Wengert.tape.clear()
        return [node.adjoint for node in inputs]

    return run
