"""Models written one example at a time, and the recurrent one batched by hand too.

`xp` is NumPy or PyTorch.
"""

import numpy as np


def recurrent_problem(count, width, longest, inputs=32):
    rs = np.random.RandomState(0)
    shapes = {"W": (width, width), "U": (width, inputs), "b": (width,), "v": (width,)}
    params = {name: rs.randn(*shape) / np.sqrt(shape[-1]) for name, shape in shapes.items()}
    sequences = [rs.randn(length, inputs) for length in rs.randint(longest // 4, longest, count)]
    return params, sequences, rs.randn(count)


def recurrent(p, sequences, targets):
    loss = 0.0
    for sequence, target in zip(sequences, targets, strict=True):
        h = np.zeros(len(p["b"]))
        for x in sequence:
            h = np.tanh(p["W"] @ h + p["U"] @ x + p["b"])
        loss += (p["v"] @ h - target) ** 2
    return loss


def packed(sequences, targets):
    """The inputs of each step, longest sequence first, so that no work goes to padding."""
    order = np.argsort([-len(sequence) for sequence in sequences], kind="stable")
    steps = range(max(map(len, sequences)))
    inputs = [np.array([sequences[i][t] for i in order if len(sequences[i]) > t]) for t in steps]
    return inputs, targets[order]


def recurrent_by_hand(p, steps, targets, xp=np):
    h, last = xp.tanh(steps[0] @ p["U"].T + p["b"]), []
    for x in steps[1:]:
        last.append(h[len(x) :])
        h = xp.tanh(h[: len(x)] @ p["W"].T + x @ p["U"].T + p["b"])
    return ((xp.concatenate([h, *last[::-1]]) @ p["v"] - targets) ** 2).sum()


def tree_parameters(width, words=500):
    rs = np.random.RandomState(0)
    shapes = {"E": (words, width), "W": (width, 2 * width), "b": (width,), "v": (width,)}
    return {name: rs.randn(*shape) / np.sqrt(shape[-1]) for name, shape in shapes.items()}


def random_tree(rs, leaves, words=500):
    if leaves == 1:
        return int(rs.randint(words))
    left = rs.randint(1, leaves)
    return random_tree(rs, left), random_tree(rs, leaves - left)


def tree_network(p, trees, xp=np):
    def state(tree):
        if isinstance(tree, int):
            return p["E"][tree]
        return xp.tanh(p["W"] @ xp.concatenate([state(tree[0]), state(tree[1])]) + p["b"])

    return sum((p["v"] @ state(tree) - 1.0) ** 2 for tree in trees)
