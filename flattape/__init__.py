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
from flattape.transforms.derivatives import grad, hvp, jacobian, jvp, value_and_grad, vjp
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
    "hvp",
    "jacobian",
    "jvp",
    "stats",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
