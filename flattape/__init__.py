"""Exact derivatives of Python, NumPy and Numba code, on a flat tape."""

from flattape import stats
from flattape.config import config
from flattape.debug import explain
from flattape.errors import (
    ArgnumsError,
    ArgumentError,
    DeviceError,
    DeviceWarning,
    FlattapeError,
    FrozenGlobalError,
    IndexOverflowError,
    InputTypeError,
    LostDerivativeError,
    NonScalarOutputError,
    NoRuleError,
    NotRepeatableError,
    OutputTypeError,
    ReplayWarning,
    SolverError,
    TapeEndedError,
    TapeMemoryError,
    TapeMismatchError,
    VersionError,
)
from flattape.transforms import symbolic  # noqa: F401 (it registers the transforms for traces)
from flattape.transforms.checkpoints import checkpoint, checkpointed_loop
from flattape.transforms.custom import custom_vjp
from flattape.transforms.derivatives import grad, jvp, value_and_grad, vjp
from flattape.transforms.hvp import hvp
from flattape.transforms.jacobians import hessian, jacobian
from flattape.transforms.jitted import jit
from flattape.transforms.mapped import vmap
from flattape.transforms.solvers import odeint, root
from flattape.transforms.stop_gradient import stop_gradient
from flattape.transforms.tape import Tape

__all__ = [
    "ArgnumsError",
    "ArgumentError",
    "DeviceError",
    "DeviceWarning",
    "FlattapeError",
    "FrozenGlobalError",
    "IndexOverflowError",
    "InputTypeError",
    "LostDerivativeError",
    "NoRuleError",
    "NonScalarOutputError",
    "NotRepeatableError",
    "OutputTypeError",
    "ReplayWarning",
    "SolverError",
    "Tape",
    "TapeEndedError",
    "TapeMemoryError",
    "TapeMismatchError",
    "VersionError",
    "checkpoint",
    "checkpointed_loop",
    "config",
    "custom_vjp",
    "explain",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "odeint",
    "root",
    "stats",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]
