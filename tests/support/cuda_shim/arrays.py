"""The stand-in's arrays. They have only those of CuPy's members that flattape may use."""

import operator

import numpy as np
import optree

_METHODS = ("reshape", "transpose", "swapaxes", "astype", "copy", "any", "max", "min")
_FUNCTIONS = (np.moveaxis, np.concatenate, np.all, np.isnan)


class DeviceArray:
    """As in CuPy, it mixes with no array of the host's, and an entry is an array too."""

    def __init__(self, cupy, memory):
        self._cupy, self.memory = cupy, memory

    def apply(self, function, *args, **kwargs):
        leaves = optree.tree_leaves(args)
        if any(type(x) is np.ndarray for x in leaves):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        with np.errstate(all="ignore"):
            result = np.asarray(function(*optree.tree_map(_bare, args), **kwargs))
        is_view = any(_base(result) is _base(x.memory) for x in leaves if type(x) is DeviceArray)
        return DeviceArray(self._cupy, result) if is_view else self._cupy.allocated(result.copy())

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "ndim", "itemsize", "flags", "strides"):
            return getattr(self.memory, name)
        if name in _METHODS:
            return lambda *a, **k: self.apply(getattr(np.ndarray, name), self, *a, **k)
        raise AttributeError(name)

    def __getitem__(self, key):
        self._cupy.bytes_up += key.nbytes if type(key) is np.ndarray else 0
        return self.apply(lambda memory: memory[key, ...], self)

    def __len__(self):
        return len(self.memory)

    def get(self):
        return self._cupy.asnumpy(self)

    def set(self, array):
        assert (type(array), array.shape, array.dtype) == (np.ndarray, self.shape, self.dtype)
        assert self.flags.c_contiguous
        self._cupy.bytes_up += array.nbytes
        self.memory[...] = array

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, types, args, kwargs):
        if function in (np.ndim, np.shape):
            return function(self.memory)
        return self.apply(function, *args, **kwargs) if function in _FUNCTIONS else NotImplemented

    def __array_ufunc__(self, ufunc, method, *args):
        return self.apply(ufunc, *args) if ufunc in _FUNCTIONS else NotImplemented


def _bare(value):
    return value.memory if type(value) is DeviceArray else value


def _base(array):
    return array if array.base is None else array.base


for _operator in (operator.lt, operator.gt, operator.eq, operator.or_, operator.and_):
    _name = f"__{_operator.__name__.rstrip('_')}__"
    setattr(DeviceArray, _name, lambda x, y, f=_operator: x.apply(f, x, y))
