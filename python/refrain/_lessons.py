"""What earlier attempts and recordings of a function have shown, so that the next one holds for more calls."""

import enum
from dataclasses import dataclass, field
from typing import Any

from ._slots import Route


class Real(enum.Flag):
    """What a function gets as it is. Code in C may not take a stand-in, so a function that raises is tried again."""

    NOTHING = 0
    OBJECTS = enum.auto()
    INTS = enum.auto()
    FLOATS = enum.auto()

    @classmethod
    def of(cls, number_type: type) -> "Real":
        return cls.FLOATS if number_type is float else cls.INTS

    def after_failure(self, stand_ins: "Real") -> "Real | None":
        """The next thing to try, for a function that has got stand-ins of these kinds."""
        tries = [Real.NOTHING, Real.OBJECTS, Real.INTS, ~Real.NOTHING]
        return next((each for each in tries[tries.index(self) + 1 :] if each & stand_ins), None)


@dataclass
class Lessons:
    # Slots whose numbers or tensors change between calls.
    live_slots: set[Route] = field(default_factory=set)
    # Slots whose list or deque changes, and which the function may do no more than append to.
    logs: set[Route] = field(default_factory=set)
    # Slots whose empty dict the function has filled.
    filled: set[Route] = field(default_factory=set)
    # The first value of each argument that is an int or a list of them, or `None` once it has changed.
    ints: dict[str, Any] = field(default_factory=dict)
    # The names of the things that no decoy can stand in for.
    needed: set[str] = field(default_factory=set)
    # Lines whose indices have to be fixed, since they take views that are written.
    fixed_lines: set[Any] = field(default_factory=set)
    # For the id of a module's globals: those, and the stand-ins for `float` and the like.
    shadowed: dict[int, tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=dict)
    # It holds for the next attempt, and those that `Restart` leads to from there.
    real: Real = Real.NOTHING
    # The error that has last led to another try.
    last_failure: str = ""
