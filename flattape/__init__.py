"""Exact derivatives of Python, NumPy and Numba code, on a flat tape.

To read the code, start with `tape`, then `transforms`. `docs/design.md` has a map and a glossary.
"""

from flattape import (
    interop,
    stats,
    wiring,  # noqa: F401 (it fills the tables of rules)
)
from flattape.config import config
from flattape.debug.checking import check_grad
from flattape.debug.explaining import explain
from flattape.errors import (
    ArgnumsError,
    ArgumentError,
    DeviceError,
    DeviceWarning,
    DifferencesError,
    FlattapeError,
    FrozenGlobalError,
    GradientCheckError,
    IndexOverflowError,
    InputTypeError,
    LostDerivativeError,
    NonFiniteError,
    NonScalarOutputError,
    NoRuleError,
    NotRepeatableError,
    OutputTypeError,
    ReplayWarning,
    SolverError,
    TapeEndedError,
    TapeMemoryError,
    TapeMismatchError,
    TieError,
    VersionError,
)
from flattape.transforms.checkpoints.api import checkpoint, checkpointed_loop
from flattape.transforms.custom.decorator import custom_vjp
from flattape.transforms.custom.estimated import by_differences
from flattape.transforms.derivatives import grad, jvp, value_and_grad, vjp
from flattape.transforms.hvp import hvp
from flattape.transforms.jacobians import hessian, jacobian
from flattape.transforms.jitted import jit
from flattape.transforms.mapped import vmap
from flattape.transforms.parallel.api import parallel_sum
from flattape.transforms.solvers.odes import odeint
from flattape.transforms.solvers.roots import root
from flattape.transforms.stop_gradient import stop_gradient
from flattape.transforms.tape import Tape

__version__ = "0.2.0.dev0"

__all__ = [
    "ArgnumsError",
    "ArgumentError",
    "DeviceError",
    "DeviceWarning",
    "DifferencesError",
    "FlattapeError",
    "FrozenGlobalError",
    "GradientCheckError",
    "IndexOverflowError",
    "InputTypeError",
    "LostDerivativeError",
    "NoRuleError",
    "NonFiniteError",
    "NonScalarOutputError",
    "NotRepeatableError",
    "OutputTypeError",
    "ReplayWarning",
    "SolverError",
    "Tape",
    "TapeEndedError",
    "TapeMemoryError",
    "TapeMismatchError",
    "TieError",
    "VersionError",
    "by_differences",
    "check_grad",
    "checkpoint",
    "checkpointed_loop",
    "config",
    "custom_vjp",
    "explain",
    "grad",
    "hessian",
    "hvp",
    "interop",
    "jacobian",
    "jit",
    "jvp",
    "odeint",
    "parallel_sum",
    "root",
    "stats",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]
