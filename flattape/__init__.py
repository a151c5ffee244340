"""Exact derivatives of Python, NumPy and Numba code, on a flat tape."""

from flattape import stats
from flattape.config import config
from flattape.errors import (
    ArgnumsError,
    ArgumentError,
    FlattapeError,
    FrozenGlobalError,
    IndexOverflowError,
    InputTypeError,
    LostDerivativeError,
    NonScalarOutputError,
    NoRuleError,
    OutputTypeError,
    TapeEndedError,
    TapeMemoryError,
    TapeMismatchError,
    VersionError,
)
from flattape.transforms.custom import custom_vjp
from flattape.transforms.derivatives import grad, jvp, value_and_grad, vjp
from flattape.transforms.hvp import hvp
from flattape.transforms.jacobians import hessian, jacobian
from flattape.transforms.stop_gradient import stop_gradient
from flattape.transforms.tape import Tape

__all__ = [
    "ArgnumsError",
    "ArgumentError",
    "FlattapeError",
    "FrozenGlobalError",
    "IndexOverflowError",
    "InputTypeError",
    "LostDerivativeError",
    "NoRuleError",
    "NonScalarOutputError",
    "OutputTypeError",
    "Tape",
    "TapeEndedError",
    "TapeMemoryError",
    "TapeMismatchError",
    "VersionError",
    "config",
    "custom_vjp",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "stats",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
