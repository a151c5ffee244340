"""`custom_vjp`: a block whose pullback is the user's function. Start with `decorator`."""

from flattape.transforms.custom.decorator import custom_vjp

__all__ = ["custom_vjp"]
