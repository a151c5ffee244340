"""`custom_vjp`: a block whose pullback is the user's function. Start with `decorator`."""
