"""Replaces functions for the length of a recording, on the recording thread alone."""

import contextlib
import functools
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
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            own = vars(owner).get(name, _ABSENT)
            setattr(owner, name, while_recording(getattr(owner, name), replacement))
            stack.callback(*((delattr, owner, name) if own is _ABSENT else (setattr, owner, name, own)))
        yield
