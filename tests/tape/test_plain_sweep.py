"""The tuned reverse sweep against the simple one, on tapes that no recorder need have written."""

import numpy as np
import pytest

from flattape_kernels.cpu import plain_sweep, sweeps

N_INPUTS, N_NODES = 4, 40


def random_edges(rng, partials):
    """Operands lie close by, so that many are the node before, or repeat."""
    counts = rng.choice([0, 1, 2, 2, 2, 3, 4, 6], N_NODES)
    counts[: N_INPUTS + 1] = 0
    owners = np.repeat(np.arange(N_NODES), counts)
    operands = np.maximum(owners - rng.geometric(0.5, owners.size), 1)
    first_edge = np.cumsum([0, *counts], dtype=np.uint32)
    return first_edge, operands.astype(np.uint32), rng.choice(partials, owners.size)


@pytest.mark.parametrize("unusual", [[], [0.0, np.inf, np.nan]], ids=["finite", "zero wins"])
def test_it_gives_the_adjoints_of_the_simple_sweep(unusual):
    rng = np.random.default_rng(0)
    for _ in range(500):
        edges = random_edges(rng, [-1.0, 1.0, 2.0] * 5 + unusual)  # so sums are exact
        first, last = sorted(rng.integers(N_NODES, size=2).tolist())
        wanted = rng.choice([0.0, 1.0, -3.0], N_NODES)
        got = wanted.copy()
        sweeps.reverse(*edges, wanted, wanted.view(np.uint64), first, last)
        plain_sweep.reverse(*edges, got, first, last)
        np.testing.assert_array_equal(got, wanted)
