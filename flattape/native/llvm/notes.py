"""Collects what a compilation for the private target finds out, beside its IR."""

from dataclasses import dataclass, field
from types import CodeType

from numba.core.environment import Environment

OBJECT_MODE, OUTSIDE, RANDOM = "runs Python", "prints or calls C", "draws random numbers"


@dataclass
class Notes:
    """The findings about one compiled function. A caller's notes include its callees'."""

    environments: dict[str, Environment] = field(default_factory=dict)  # Numba's, by symbol
    inner_twins: dict[str, str] = field(default_factory=dict)  # the IR of gradients that it takes
    compiled: set[CodeType] = field(default_factory=set)  # the user's functions
    effects: set[str] = field(default_factory=set)  # among OBJECT_MODE, OUTSIDE and RANDOM

    def update(self, other: "Notes") -> None:
        """Add the notes of a callee to these."""
        for name, own in vars(self).items():
            own.update(getattr(other, name))
