"""Stand-ins that notice when the function uses an object in a way that a replay could not repeat."""

import collections
import operator
from collections.abc import Callable
from typing import Any

from ._errors import Restart, refusal
from ._lessons import Real
from ._recorder import Recorder, active


class Decoy:
    """Any use of it starts the recording again, with the real object. Other threads just get to that object."""

    # What the object's place in the cache's key already tells.
    _told: frozenset[str] = frozenset()

    _recorder: Recorder

    def __init__(self, recorder: Recorder, real: Any, name: str) -> None:
        vars(self).update(_recorder=recorder, _real=real, _name=name)
        recorder.decoys[id(self)] = self
        recorder.stand_ins |= Real.OBJECTS

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def _give_up(self) -> None:
        self._recorder.lessons.needed.add(self._name)
        raise Restart

    def _used(self, name: str) -> Any:
        if name not in self._told and active() is self._recorder:
            self._give_up()
        return self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._used(name) if hasattr(self._real, name) else self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._used(name), name, value)


def _forwarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._used(name), *args)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: function(left, right)


_SPECIAL: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (bool, int, float, len, iter, next, reversed, hash, repr, str, format, abs)
}
for _name in "getitem setitem delitem contains index neg pos invert eq ne lt le gt ge".split():
    _SPECIAL[_name] = getattr(operator, _name)
for _name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():
    _SPECIAL[_name] = getattr(operator, f"__{_name}__")
    _SPECIAL[f"i{_name}"] = getattr(operator, f"__i{_name}__")
    _SPECIAL[f"r{_name}"] = _reflected(_SPECIAL[_name])
_SPECIAL["reduce_ex"] = lambda real, protocol: real.__reduce_ex__(protocol)
for _name, _function in _SPECIAL.items():
    setattr(Decoy, f"__{_name}__", _forwarded(_name, _function))


class Labels(Decoy):
    """A list of names that travels with a batch."""

    _told = frozenset(["len", "bool"])


class Log(Decoy):
    """A list or a deque that is only appended to. Each replay appends its own values."""

    def __init__(self, recorder: Recorder, real: Any, name: str, by_reference: set[str]) -> None:
        super().__init__(recorder, real, name)
        vars(self)["_by_reference"] = by_reference

    def _give_up(self) -> None:
        """Only for this call, since a function may read its log once in many steps."""
        self._by_reference.add(self._name)
        raise Restart

    def append(self, item: Any) -> None:
        if active() is None:
            self._real.append(item)
        else:
            self._recorder.appended.append((self, item))

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Any) -> "Log":
        self.extend(items)
        return self


def can_be_log(value: object) -> bool:
    return type(value) in (list, collections.deque)


class Source(Decoy):
    """An iterator or a queue. What the function took from it could not be put back, so that is refused."""

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        """The item goes into the queue after the launch."""
        if active() is None:
            self._real.put(item, *args, **kwargs)
        else:
            self._recorder.appended.append((self, item))

    def put_nowait(self, item: Any) -> None:
        self.put(item, False)

    def _give_up(self) -> None:
        raise source_error(self._name)


def source_error(name: str) -> Exception:
    advice = "use it outside, and pass each item as an argument"
    return refusal(f"a replay cannot advance the iterator or queue `{name}`; {advice}")
