import copy
import pickle
import sys
from importlib import import_module

import numpy as np
import pytest

import flattape as ft
from flattape.interop import to_torch
from tests.support.checks import close
from tests.support.simulator import log_posterior, swing

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def leaf(value, dtype=None):
    return torch.tensor(value, dtype=dtype or torch.float64, requires_grad=True)


def test_gradcheck():
    args = leaf([0.5, 0.3]), leaf(0.2), 8
    assert torch.autograd.gradcheck(to_torch(swing), args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(to_torch(swing), args)
    assert args[0].tolist() == [0.5, 0.3]


def test_pytrees_keywords_and_other_types():
    def f(params, counts, *, power):
        return {"sum": np.sum(params["w"][counts] ** power) * params["b"], "constant": 1.0}

    w, b = leaf([1.0, 2.0, 3.0], torch.float32), torch.tensor(2.0)
    result = to_torch(f)({"w": w, "b": b}, torch.tensor([0, 2, 2]), power=2)
    result["sum"].backward(retain_graph=True)
    result["sum"].backward()
    assert (result["sum"].item(), result["constant"].item()) == (38.0, 1.0)
    assert (result["sum"].dtype, w.grad.tolist()) == (torch.float32, [8.0, 0.0, 48.0])


def test_torch_func():
    f, xs = to_torch(lambda x: np.sum(np.sin(x) * x)), torch.rand(3, 2, dtype=torch.float64)
    close(torch.func.vmap(torch.func.grad(f))(xs), xs.sin() + xs * xs.cos())
    close(torch.func.hessian(f)(xs[0]), torch.diag(2 * xs[0].cos() - xs[0] * xs[0].sin()))


def test_a_simulator_is_trained_as_a_layer():
    torch.manual_seed(0)
    net, layer = torch.nn.Linear(1, 2).double(), to_torch(swing)
    target = torch.from_numpy(swing(np.array([0.8, -0.4]), 0.2, 30)[0])
    optimiser = torch.optim.LBFGS(net.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = (layer(net(torch.ones(1).double()), 0.2, 30)[0] - target).square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    close(net(torch.ones(1).double()).detach(), [0.8, -0.4], rtol=1e-3)


def test_copies_and_errors():
    f, ones = to_torch(log_posterior), np.ones(1)
    for clone in (copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        assert clone(leaf([1.0, 0.0]), ones, ones).item() == -0.5
    with pytest.raises(ft.NoRuleError):
        to_torch(lambda x: np.fft.fft(x).real)(leaf([1.0, 2.0]))


def test_a_later_run_sees_buffers_and_generators_as_they_were():
    f, p, buffer = to_torch(lambda p, rng, b: p * rng.normal() * b[0]), leaf(1.0), np.ones(1)
    value = f(p, np.random.default_rng(0), buffer)
    buffer[0] = 5.0
    assert torch.autograd.grad(value, p, create_graph=True)[0].item() == value.item()
    rng = np.random.default_rng(0)
    with pytest.raises(ft.NotRepeatableError):
        torch.func.grad(to_torch(lambda p: p * rng.normal()))(p)


def test_what_would_be_lost_is_refused():
    hidden = leaf(2.0)
    with pytest.raises(ft.LostDerivativeError, match="not an argument"):
        to_torch(lambda p: p * float(hidden))(leaf(1.0))
    assert to_torch(lambda p: p * float(hidden.detach()))(leaf(1.0)).item() == 2.0
    with pytest.raises(ft.OutputTypeError, match="complex"):
        to_torch(lambda p: p * 1j)(torch.ones(2))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which PyTorch hides from itself
def test_within_torch_compile():
    layer, x = to_torch(lambda x: np.sum(x**3)), leaf([1.0, 2.0])
    torch.compile(lambda x: 2.0 * layer(x + 1.0), backend="eager")(x).backward()
    assert x.grad.tolist() == [24.0, 54.0]


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def make_fx(f, **options):
    return import_module("torch.fx.experimental.proxy_tensor").make_fx(f, **options)


cube = to_torch(lambda x: x**3)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize():
    _, linear = torch.func.linearize(lambda x: cube(2.0 * x).sin(), doubles(0.5, 1.0))
    for v in (doubles(1.0, -1.0), doubles(0.0, 2.0)):
        close(linear(v), doubles(6.0 * np.cos(1.0), 24.0 * np.cos(8.0)) * v)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_runs_the_function_again(pre_dispatch):
    x = leaf([4.0, 5.0])
    graph = make_fx(lambda x: cube(x + 1.0).sum(), pre_dispatch=pre_dispatch)(doubles(1.0, 2.0))
    assert graph(x).item() == 341.0
    assert torch.autograd.grad(graph(x), x)[0].tolist() == [75.0, 108.0]


def test_symbolic_trace():
    graph = torch.fx.symbolic_trace(lambda x: to_torch(np.multiply)(cube(x), 2.0).sum())
    assert torch.func.grad(graph)(doubles(1.0, 2.0)).tolist() == [6.0, 24.0]


def test_a_traced_gradient_follows_its_input():
    def by_autograd(x):
        return torch.autograd.grad(cube(x).sum(), x)[0]

    for slope in (by_autograd, torch.func.grad(lambda x: cube(x).sum())):
        assert make_fx(slope)(leaf([1.0, 2.0]))(leaf([4.0, 5.0])).tolist() == [48.0, 75.0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_each_run_of_a_jit_trace_has_its_own_tape():
    graph = torch.jit.trace(lambda x: cube(x).sum(), leaf([1.0]), check_trace=False)
    a, b = leaf([2.0]), leaf([3.0])
    first, second = graph(a), graph(b)
    first.backward()
    second.backward()
    assert (a.grad.item(), b.grad.item()) == (12.0, 27.0)


def test_tensors_without_values_are_refused():
    with pytest.raises(ft.InputTypeError, match="no values"):
        make_fx(lambda x: cube(x), tracing_mode="fake")(doubles(1.0))
    with pytest.raises(ft.InputTypeError, match="no values"):
        cube(torch.ones(2, device="meta"))


def with_a_dual(f):
    def run(w):
        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            return f(torch.autograd.forward_ad.make_dual(w, torch.ones_like(w)))

    return run


@pytest.mark.parametrize("transform", [with_a_dual, torch.func.jacfwd, torch.vmap, make_fx])
@pytest.mark.parametrize(
    "read", [float, lambda w: w.real.item(), lambda w: torch.sum(input=w).item()]
)
def test_a_tensor_that_pytorch_follows_must_be_an_argument(transform, read):
    with pytest.raises(ft.LostDerivativeError, match="not an argument"):
        transform(lambda w: to_torch(lambda x: read(w) * x)(doubles(1.0)))(doubles(2.0))


def test_constants_and_detached_tensors_may_be_in_the_closure():
    def f(w):
        two = doubles(2.0)
        return to_torch(lambda x: float(two) * float(w.detach()) * x)(w).sum()

    for transform in (torch.func.jacfwd, torch.func.grad):
        assert transform(f)(doubles(3.0)).item() == 6.0


def test_vmap_without_lanes():
    f, w = to_torch(lambda x, w, i: {"y": np.outer(x, x) * w * x[i]}), leaf(2.0)
    y = torch.vmap(f, (1, None, 0))(torch.zeros(3, 0), w, torch.zeros(0, dtype=torch.int64))["y"]
    assert y.shape == (0, 3, 3) and torch.autograd.grad(y.sum(), w)[0].item() == 0.0
    with pytest.raises(ft.ArgumentError, match="no lanes"):
        torch.vmap(to_torch(np.linalg.cholesky))(torch.zeros(0, 2, 2))


def test_subnormal_numbers_are_kept_where_pytorch_flushes_them():
    f, x = to_torch(lambda x: np.log(np.sum(np.exp(x)))), leaf([-708.0, -709.0])
    can_flush = torch.set_flush_denormal(True)
    try:
        f(x).backward()
        assert (sys.float_info.min / 2.0 == 0.0) == can_flush
    finally:
        torch.set_flush_denormal(False)
    close(x.grad, [1.0 / (1.0 + np.exp(-1.0)), 1.0 / (1.0 + np.e)])
