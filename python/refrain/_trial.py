"""A recording that is only looked at, and then taken back."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ._engines import sync
from ._errors import CaptureError, Restart
from ._lessons import Lessons
from ._recording import MOST_ATTEMPTS, Recording

T = TypeVar("T")


@dataclasses.dataclass
class Trial:
    function: Callable[..., Any]
    lessons: Lessons
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def examine(self, look: Callable[[Recording], T]) -> T:
        """Records the call, and gives what `look` makes of that. The step does not learn from these arguments."""
        sync()
        lessons = Lessons(**{name: copy.copy(value) for name, value in vars(self.lessons).items()})
        by_reference: set[str] = set()
        for _ in range(MOST_ATTEMPTS):
            recording = Recording(self.function, lessons, by_reference)
            with contextlib.suppress(Restart), taken_back(recording):
                recording.run(self.args, self.kwargs)
                if any(call.op == "collective" for call in recording.recorder.tape.calls):
                    raise CaptureError("`profile` and `check` work alone, so they cannot run a step with collectives")
                return look(recording)
        raise CaptureError("the function does something else in each recording")


@contextlib.contextmanager
def taken_back(recording: Recording) -> Iterator[None]:
    """Ends with Python's objects and the generators as they were before `recording`. It may be used again."""
    try:
        yield
    finally:
        undo = recording.recorder.undo.copy()
        recording.restore()
        recording.recorder.undo[:] = undo
