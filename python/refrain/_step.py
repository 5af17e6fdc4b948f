"""The decorator, and its cache of graphs."""

import functools
import inspect
import os
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from . import _inspection
from ._assembly import Assembly
from ._changes import Data, Watched
from ._check import Verdict, check
from ._engines import LOCK, sync
from ._errors import CaptureError, LaunchError, RecordingWarning, Restart, user_line
from ._graph import MISS, Graph, Interrupted
from ._lessons import Lessons
from ._recorder import active
from ._recording import MOST_ATTEMPTS, Recording, argument_names
from ._trees import FLATTENER, Same, data_classes
from ._trial import Trial

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_MOST_WRONG_BRANCHES = 2

_steps: "weakref.WeakSet[Step[Any, Any]]" = weakref.WeakSet()
# In a forked child, the graphs of its parent. They must be neither launched nor dropped.
_inherited: list[Any] = []


class _Cached(NamedTuple):
    key: Any
    graph: Graph
    watched: Watched


class Step(Generic[P, R]):
    """A function under `capture`, which alone makes these. Call it as before."""

    __wrapped__: Callable[P, R]
    # The `__dict__` is the user's, as a function's is, and is guarded like any other.
    __slots__ = (
        *("_title", "_max_graphs", "_lessons", "_changed_once", "_replaced_once", "_by_key", "_cached", "_last"),
        *("_recordings", "_allowance", "__dict__", "__weakref__"),
    )

    def __init__(self, function: Callable[P, R], max_graphs: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._title = getattr(function, "__name__", type(function).__name__)
        self._max_graphs = max_graphs
        self._lessons = Lessons()
        self._changed_once: dict[Any, int] = {}
        self._replaced_once: set[tuple[Any, int]] = set()
        # The graphs for each key, and all of them. In both, the one that was used last comes first.
        self._by_key: dict[Any, list[Graph]] = {}
        self._cached: list[_Cached] = []
        self._last: Graph | None = None
        self._recordings = 0
        # It warns at the recording after this many.
        self._allowance = max_graphs
        _steps.add(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if active() is not None:
            return self.__wrapped__(*args, **kwargs)
        leaves: list[Any] = []
        positional = FLATTENER.arguments(args, leaves)
        key = (
            positional,
            tuple(zip(kwargs, FLATTENER.arguments(tuple(kwargs.values()), leaves), strict=True)) if kwargs else (),
        )
        with LOCK:
            for graph in self._by_key.get(key, ()):
                result: R = graph.replay(leaves)
                if result is not MISS:
                    if graph is not self._last:
                        self._put_first(key, graph)
                    return result
            result = self._record(key, args, kwargs)
            return result

    def _put_first(self, key: Any, graph: Graph) -> None:
        self._last = graph
        self._cached.sort(key=lambda cached: cached.graph is not graph)
        self._by_key[key].sort(key=lambda each: each is not graph)

    def _record(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _inherited:
            advice = "start it with the method `spawn`, or fork before the first call"
            raise CaptureError(f"a forked process cannot go on with the engine of its parent; {advice}")
        # An earlier launch may yet fail, and take back values that the recording would read.
        sync()
        cause = self._learn_from_miss(key, args, kwargs)
        if self._learn_classes(key):
            return self(*args, **kwargs)
        by_reference: set[str] = set()
        wrong_branches = 0
        for _ in range(MOST_ATTEMPTS):
            recording = Recording(self.__wrapped__, self._lessons, by_reference)
            recorder = recording.recorder
            try:
                recording.run(args, kwargs)
                graph, _, watched = Assembly(recording).assemble()
                recorder.is_finished = True
                result = graph.launch(recorder.leaves, recorder.undo) if graph.gradients.prepare() else MISS
            except Restart:
                recording.restore()
                continue
            except Interrupted as interrupted:
                raise interrupted.args[0] from None
            except BaseException:
                recording.restore()
                raise
            if result is not MISS:
                try:
                    sync()
                except LaunchError:
                    # Only the recording can take back what it has left changed. After an interrupt, the step stands.
                    recording.restore()
                    raise
                self._keep(key, graph, watched, recording, cause)
                return result
            recording.restore()
            wrong_branches += 1
            if wrong_branches > _MOST_WRONG_BRANCHES:
                break
        advice = "a value may lie within rounding of a threshold; use `torch.where` in place of the branch"
        raise CaptureError(f"`{self._title}` takes another branch in each recording: {advice}")

    def _learn_from_miss(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Returns why no graph holds for this call, unless it is a number or a branch."""
        alike = [cached for cached in self._cached if cached.key == key]
        cause = None
        if alike:
            cause = alike[0].watched.describe()
            alike[0].watched.learn(self._lessons, self._changed_once)
        elif self._cached:
            names = [*argument_names(self.__wrapped__, len(args)), *kwargs]
            old = self._cached[0].key
            pairs = zip(names, (*key[0], *key[1]), (*old[0], *old[1]), strict=False)
            name = next((name for name, new, before in pairs if new != before), "its list")
            cause = f"the argument `{name}` keeps changing its shape, type, layout, value or identity"
        # A graph keeps its tensors alive, so it goes when they are replaced. If they come back, the next one stays.
        replaced = [cached.watched.replaced_state() - self._replaced_once for cached in self._cached]
        self._replaced_once.update(*replaced)
        graphs = zip(self._cached, replaced, strict=True)
        self._set_cached([cached for cached, slots in graphs if not slots and not cached.watched.has_lost_memory()])
        return cause

    def _learn_classes(self, key: Any) -> bool:
        """Looks for a batch of the user's own class, where the last call had another one."""
        old = {type(each): each for cached in self._cached[:1] for each in _objects_in(cached.key)}
        found = [Data(each) for each in _objects_in(key) if old.get(type(each), each) is not each]
        classes = {kind for data in found if data.is_data for kind in data.classes if kind not in data_classes}
        data_classes.update(classes)
        return bool(classes)

    def _keep(self, key: Any, graph: Graph, watched: Watched, recording: Recording, cause: str | None) -> None:
        recorder = recording.recorder
        self._last = graph
        if recorder.single_use is None:
            recording.settings.guard(graph.guards, graph.device, recorder.tape.calls)
            watched.drop_unguarded()
            self._set_cached([_Cached(key, graph, watched), *self._cached][: self._max_graphs])
        else:
            # It is kept only for dumps, and so that the next recording finds its compilation.
            graph.effects.clear()
            # The first recording of a training step only makes the optimizer's state.
            self._allowance += self._recordings == 0
        self._recordings += 1
        if self._recordings == self._allowance + 1:
            failure = self._lessons.last_failure if recorder.real else None
            decisions = "; ".join(f"{line} {what}" for line, what in list(recorder.decisions.items())[:3])
            cause = failure or recorder.single_use or cause or decisions or "it keeps taking other branches"
            message = f"`{self._title}` has been recorded {self._recordings} times, which is slow: {cause}"
            warnings.warn(message, RecordingWarning, stacklevel=4)

    def _set_cached(self, cached: list[_Cached]) -> None:
        self._cached = cached
        self._by_key = {}
        for each in cached:
            self._by_key.setdefault(each.key, []).append(each.graph)

    @overload
    def __get__(self, instance: None, owner: type) -> "Step[P, R]": ...
    @overload
    def __get__(self: "Step[Concatenate[Any, Q], R]", instance: object, owner: type) -> "Step[Q, R]": ...
    def __get__(self, instance: Any, owner: type) -> Any:
        """A method has a step of its own for each object, which lives as long as the object."""
        if instance is None or isinstance(self.__wrapped__, types.MethodType | torch.nn.Module):
            return self
        if isinstance(instance, type) or not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        name = f"_refrain_{getattr(self, '__qualname__', self._title)}"
        step = vars(instance).get(name)
        if step is None or step.__wrapped__.__self__ is not instance:
            step = vars(instance)[name] = Step(types.MethodType(self.__wrapped__, instance), self._max_graphs)
        return step

    def __reduce__(self) -> Any:
        """Copies and pickles have no graphs. A method's step is made again when it is first used."""
        if isinstance(self.__wrapped__, types.MethodType):
            return type(None), ()
        return getattr(self, "__qualname__", None) or (Step, (self.__wrapped__, self._max_graphs))

    def _last_graph(self) -> Graph:
        if self._last is None:
            raise CaptureError(f"`{self._title}` has no graph yet; call it first")
        return self._last

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan of the last call: as the viewer for `.html`, or as `.txt`, `.json` or `.dot`."""
        _inspection.dump(self._last_graph(), path, self._title)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph of the last call as a `.rfn` file. It holds no weights."""
        self._last_graph().program.save(path)

    def profile(self, path: str | os.PathLike[str], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `dump`, with the time of each launch for these arguments. It trains a copy, and changes nothing."""
        with LOCK:
            _inspection.profile(Trial(self.__wrapped__, self._lessons, args, kwargs), path, self._title)

    def check(self, *args: P.args, **kwargs: P.kwargs) -> Verdict:
        """Compares one call with the plain function, and names the first op that differs. It changes nothing."""
        with LOCK:
            return check(Trial(self.__wrapped__, self._lessons, args, kwargs), Step)

    def _repr_html_(self) -> str | None:
        return None if self._last is None else _inspection.inline_viewer(self._last, self._title)


def _objects_in(key: Any) -> list[Any]:
    if type(key) is tuple:
        return [each for part in key for each in _objects_in(part)]
    return [key.value] if type(key) is Same else []


def _leave_graphs_to_parent() -> None:
    for step in _steps:
        if step._last is not None:
            _inherited.append((step._last, step._cached))
            step._set_cached([])


os.register_at_fork(after_in_child=_leave_graphs_to_parent)


@overload
def capture(function: Callable[P, R], /, *, max_graphs: int = 8) -> Step[P, R]: ...
@overload
def capture(*, max_graphs: int = 8) -> Callable[[Callable[P, R]], Step[P, R]]: ...
def capture(function: Any = None, /, *, max_graphs: int = 8) -> Any:
    """Records a function of PyTorch's ops when it is called, and replays it as one graph from then on.

    It keeps the `max_graphs` graphs that were used last, and warns once it has recorded more often than that.
    """
    if type(max_graphs) is not int or max_graphs < 1:
        raise ValueError(f"max_graphs is {max_graphs!r}, and has to be an int of 1 or more")
    if function is None:
        return functools.partial(capture, max_graphs=max_graphs)
    if not callable(function):
        raise TypeError(f"capture takes a function, not {type(function).__name__}; options go by name")
    if any(
        test(function)
        for test in (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    ):
        raise TypeError("capture takes a function that runs to its end, not a generator or a coroutine")
    return Step(function, max_graphs)


def require_finite(tensor: Tensor) -> None:
    """Fails the launch if `tensor` holds a NaN or an infinity. Outside a captured function, it checks at once."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"require_finite takes a tensor, not {type(tensor).__name__}")
    recorder = active()
    if recorder is None:
        if not tensor.isfinite().all():
            raise LaunchError(f"{user_line()}: a value is NaN or infinite")
    elif tensor.is_floating_point():
        with recorder.paused():
            recorder.emit("require_finite", {"self": recorder.tape.view_of(tensor)})
