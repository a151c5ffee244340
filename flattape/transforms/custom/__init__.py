"""Defines `custom_vjp`, a block that the user's function differentiates. Start with `decorator`."""
