"""Has adapters for SciPy's optimisers, PyTorch and JAX. Each imports its library when called.

Start with `for_scipy`. It remembers `points` while their data is `unchanged`. The other two
share `flat_calls` and `subnormals`, and `torch_modes` deals with PyTorch's tracers.
"""

from flattape.interop.for_jax import to_jax
from flattape.interop.for_scipy import constraint, for_least_squares, for_minimize
from flattape.interop.for_torch import to_torch

__all__ = ["constraint", "for_least_squares", "for_minimize", "to_jax", "to_torch"]
