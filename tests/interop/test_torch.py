import copy
import pickle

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
