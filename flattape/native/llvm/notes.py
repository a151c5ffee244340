"""What a private compilation finds out, beside its IR. A caller's notes include its callees'."""

from dataclasses import dataclass, field
from types import CodeType
from typing import Any

OBJECT_MODE, OUTSIDE, RANDOM = "runs Python", "prints or calls C", "draws random numbers"


@dataclass
class Notes:
    environments: dict[str, Any] = field(default_factory=dict)  # Numba's, by symbol
    inner_twins: dict[str, str] = field(default_factory=dict)  # the IR of gradients that it takes
    compiled: set[CodeType] = field(default_factory=set)  # the user's functions
    effects: set[str] = field(default_factory=set)

    def update(self, other: "Notes") -> None:
        for name, own in vars(self).items():
            own.update(getattr(other, name))
