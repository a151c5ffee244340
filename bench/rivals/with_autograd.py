"""autograd: the vectorised forms."""

from functools import partial

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.scipy.special import expit, logsumexp

from rivals import vectorised
from rivals.problems import block_columns

xp = vectorised.namespace(
    anp,
    logsumexp=lambda a, axis: logsumexp(a, axis=axis),
    sum=lambda a, axis=None: anp.sum(a, axis=axis),
    sigmoid=expit,
    constant=np.asarray,
    scan=vectorised.python_scan(anp.array, iter),
)


def prepare(problem):
    name, _, x, args = problem
    if name != "bundle_adjustment":
        f = autograd.value_and_grad(partial(getattr(vectorised, name), xp))
        return partial(f, x, *args, *vectorised.tables(problem))
    columns, features = block_columns(x.size, args[0], args[2]).T.copy(), args[1].T.copy()
    seeds = [np.outer(unit, np.ones(len(args[0]))) for unit in np.eye(2)]
    vjp = autograd.make_vjp(lambda row: anp.stack(vectorised.reproject(xp, list(row), features)))

    def blocks():
        pullback, values = vjp(list(x[columns]))
        return values.T, np.array([pullback(seed) for seed in seeds]).transpose(2, 0, 1)

    return blocks
