"""The decorator, and its cache of graphs."""

import functools
import os
import types
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from . import _inspection
from ._arguments import Lessons
from ._assembly import Assembly
from ._changes import Watched
from ._check import Verdict, check
from ._engines import LOCK, sync
from ._errors import CaptureError, LaunchError, RecordingWarning, Restart, user_line
from ._graph import MISS, Graph, Interrupted
from ._recorder import active
from ._recording import Recording, argument_names
from ._trees import flatten
from ._trial import Trial

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# A recording starts again when it learns how to treat a line or an argument, and when its own branch check fails.
_MOST_ATTEMPTS = 32
_MOST_WRONG_BRANCHES = 2

_C: Any = torch._C
# The settings around a call that change which ops PyTorch calls, or how they round.
_SETTINGS: list[tuple[Callable[..., Any], tuple[Any, ...]]] = [
    (torch.is_grad_enabled, ()),
    (torch.is_inference_mode_enabled, ()),
    (torch.get_default_dtype, ()),
    (_C._is_any_autocast_enabled, ()),
    (_C._len_torch_function_stack, ()),
]
_AUTOCAST = [
    (get, (device,)) for get in (torch.is_autocast_enabled, torch.get_autocast_dtype) for device in ("cpu", "cuda")
]
_TF32 = [(_C._get_fp32_precision_getter, ("cuda", family)) for family in ("matmul", "conv", "rnn")]


class _Cached(NamedTuple):
    key: Any
    graph: Graph
    watched: Watched


class Step(Generic[P, R]):
    """A function under `capture`. Call it as before."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], max_graphs: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._title = getattr(function, "__name__", type(function).__name__)
        self._max_graphs = max_graphs
        self._lessons = Lessons()
        self._changed_once: dict[Any, Any] = {}
        # The graphs for each key, and all of them. In both, the one that was used last comes first.
        self._by_key: dict[Any, list[Graph]] = {}
        self._cached: list[_Cached] = []
        self._last: Graph | None = None
        self._recordings = 0
        self._has_warned = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if active() is not None:
            return self.__wrapped__(*args, **kwargs)
        leaves: list[Any] = []
        key = flatten(args, leaves), tuple([(name, flatten(arg, leaves)) for name, arg in kwargs.items()])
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
        # An earlier launch may yet fail, and take back values that the recording would read.
        sync()
        cause = self._learn_from_miss(key, args, kwargs)
        by_reference: set[str] = set()
        wrong_branches = 0
        for _ in range(_MOST_ATTEMPTS):
            recording = Recording(self.__wrapped__, self._lessons, by_reference)
            recorder = recording.recorder
            try:
                recording.run(args, kwargs)
                graph, _, watched = Assembly(recording).assemble()
                recorder.is_finished = True
                result = graph.launch(recorder.leaves, recorder.undo) if graph.gradients.prepare() else MISS
                # If this launch fails, only the recording can take back what it has left changed.
                sync()
            except Restart:
                recording.restore()
                continue
            except Interrupted as interrupted:
                raise interrupted.args[0] from None
            except BaseException:
                recording.restore()
                raise
            if result is not MISS:
                self._keep(key, graph, watched, recorder.single_use, cause)
                return result
            recording.restore()
            wrong_branches += 1
            if wrong_branches > _MOST_WRONG_BRANCHES:
                break
        advice = "a value may lie within rounding of a threshold; use `torch.where` in place of the branch"
        raise CaptureError(f"`{self._title}` takes another branch in each recording: {advice}")

    def _learn_from_miss(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Returns why no graph holds for this call."""
        alike = [cached for cached in self._cached if cached.key == key]
        cause = "it takes another branch, or a number that decides a shape or a plain value has changed"
        if alike:
            cause = alike[0].watched.describe() or cause
            alike[0].watched.learn(self._changed_once)
        elif self._cached:
            names = [*argument_names(self.__wrapped__, len(args)), *kwargs]
            old = self._cached[0].key
            pairs = zip(names, (*key[0], *key[1]), (*old[0], *old[1]), strict=False)
            name = next((name for name, new, before in pairs if new != before), "its list")
            cause = f"the argument `{name}` keeps changing its shape, type, layout or identity"
        self._set_cached([cached for cached in self._cached if not cached.watched.has_lost_memory()])
        return cause

    def _keep(self, key: Any, graph: Graph, watched: Watched, single_use: str | None, cause: str) -> None:
        self._last = graph
        if single_use is None:
            has_autocast = _C._is_any_autocast_enabled()
            for get, args in _SETTINGS + _AUTOCAST * has_autocast + _TF32 * (graph.device.type == "cuda"):
                graph.guards.add_call(get, args, get(*args))
            watched.drop_unguarded()
            self._set_cached([_Cached(key, graph, watched), *self._cached][: self._max_graphs])
        else:
            # It is kept only for dumps, and so that the next recording finds its compilation.
            graph.effects.clear()
        self._recordings += 1
        # The first recording of a training step only makes the optimizer's state.
        if self._recordings > self._max_graphs + (single_use is not None) and not self._has_warned:
            self._has_warned = True
            message = (
                f"`{self._title}` has been recorded {self._recordings} times, which is slow: {single_use or cause}"
            )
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
        if not hasattr(instance, "__dict__"):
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
