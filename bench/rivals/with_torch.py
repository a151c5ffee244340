"""PyTorch: the vectorised forms, run eagerly in float64."""

import torch

from rivals import vectorised
from rivals.problems import block_columns

xp = vectorised.namespace(
    torch,
    logsumexp=torch.logsumexp,
    sigmoid=torch.sigmoid,
    constant=torch.from_numpy,
    scan=vectorised.python_scan(torch.stack, torch.unbind),
)


def resident(a):
    if isinstance(a, list):
        return list(map(resident, a))
    return a if isinstance(a, int) else torch.tensor(a).contiguous()


def prepare(problem):
    name, _, x, args = problem
    x = resident(x)
    if name == "bundle_adjustment":
        columns, features = resident([block_columns(len(x), args[0], args[2]).T, args[1].T])

        def blocks():
            row = [entry.requires_grad_() for entry in x[columns]]
            values = vectorised.reproject(xp, row, features)
            options = {"retain_graph": True, "materialize_grads": True}
            rows = [torch.stack(torch.autograd.grad(v.sum(), row, **options)) for v in values]
            return torch.stack(values).detach().T, torch.stack(rows).permute(2, 0, 1)

        return blocks

    f, args = getattr(vectorised, name), resident([*args, *vectorised.tables(problem)])
    x.requires_grad_()

    def gradient():
        value = f(xp, x, *args)
        return value.detach(), torch.autograd.grad(value, x)[0]

    return gradient
