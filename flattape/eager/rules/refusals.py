"""Lists the NumPy functions that refuse active values, each with the reason."""

from collections.abc import Callable

import numpy as np

from flattape.registry import if_present

COMPLEX = "It works with complex numbers, which flattape does not differentiate."
EIGENVALUES = "It may give complex results. For a symmetric matrix, use np.linalg.eigh."
FILES = "A file cannot hold derivatives."

_TRANSFORMS = "fft fft2 fftn hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn rfft rfft2 rfftn"

REFUSED: dict[Callable[..., object], str] = {
    **dict.fromkeys([getattr(np.fft, name) for name in _TRANSFORMS.split()], COMPLEX),
    np.sort_complex: COMPLEX,
    **dict.fromkeys([np.linalg.eig, np.linalg.eigvals, *if_present("numpy.roots")], EIGENVALUES),
    **dict.fromkeys([np.save, np.savetxt, np.savez, np.savez_compressed], FILES),
}
