"""Replaces functions for the length of a recording, on the recording thread alone."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._recorder import active

# An owner, a name, and a function of the recorder, the original function and that one's arguments.
Patch = tuple[Any, str, Callable[..., Any]]

_ABSENT = object()


def while_recording(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        recorder = active()
        return original(*args, **kwargs) if recorder is None else replacement(recorder, original, *args, **kwargs)

    return function


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[dict[int, Any]]:
    """Gives the new functions of modules by the ids of the old ones, for code that has imported those by name."""
    with contextlib.ExitStack() as stack:
        originals: dict[tuple[Any, str], Any] = {}
        for owner, name, replacement in patches:
            originals.setdefault((owner, name), getattr(owner, name))
            stack.enter_context(replaced(owner, name, while_recording(getattr(owner, name), replacement)))
        yield {id(old): getattr(*place) for place, old in originals.items() if isinstance(place[0], types.ModuleType)}


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
