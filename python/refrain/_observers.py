"""Two dispatch modes that see the same function: one while it is recorded, and one while PyTorch runs it.

The first notes each op with its results. The second finds the twin of each op among those, compares the two results,
and then goes on with Refrain's. So rounding never adds up from op to op, and both runs have the same random numbers.

Twins have the same line, name and shapes, and operands that come from twins. Some ops have none, since PyTorch splits
attention, recurrent layers and masked selections in its own way. Their work is compared at the next op that has one.
"""

import collections
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ._memory import storage_id
from ._places import Places
from ._recorder import Recorder
from ._rounding import comparable, error_of, has_contents, is_random, tensors_in, tolerance_of, written_names
from ._signatures import Signature, signature_of
from ._tape import HOST, Place, View, temporary


@dataclass(eq=False)
class Observed:
    """An op of the recording. A source is the op that last wrote an operand, or the id of the user's storage."""

    number: int
    name: str
    place: Place
    sources: list[Any]
    results: list[View]
    values: list[Tensor] = field(default_factory=list)
    has_twin: bool = False


class Difference(NamedTuple):
    op: Observed
    error: float
    is_certain: bool


class Differs(BaseException):
    """Ends the plain run at a certain difference."""


class _Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.places = Places(None)
        self.places.is_running = True
        # By the id of a storage. The weak references keep any other storage from getting that id.
        self.sources: dict[int, Any] = {}
        self._pinned: list[StorageWeakRef] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        op = signature_of(func)
        kwargs = kwargs or {}
        place = self.places.here()
        if op.is_view or op.name.startswith(("profiler.", "lift_fresh")):
            return func(*args, **kwargs)
        if op.name == "clone" and args[0].layout is torch.strided:
            # Where `reshape` has to copy depends on strides, in which the runs may differ.
            result = func(*args, **kwargs)
            self.note_copy(args[0], result)
            return result
        return self.observe(func, op, op.bind(args, kwargs), place, lambda: func(*args, **kwargs))

    def observe(self, func: Any, op: Signature, given: dict[str, Any], place: Place, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def source_of(self, tensor: Tensor) -> Any:
        return self.sources.get(storage_id(tensor), storage_id(tensor))

    def note_copy(self, original: Tensor, copy: Tensor) -> None:
        self._pinned.append(StorageWeakRef(copy.untyped_storage()))
        self.sources[storage_id(copy)] = self.source_of(original)

    def note_writes(self, op: Signature, given: dict[str, Any], result: Any, source: Any) -> list[Tensor]:
        written = tensors_in([result, [given[name] for name in written_names(op, given)]])
        for tensor in written:
            self._pinned.append(StorageWeakRef(tensor.untyped_storage()))
            self.sources[storage_id(tensor)] = source
        return written


class RecordingObserver(_Observer):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.by_key: dict[Any, collections.deque[Observed]] = collections.defaultdict(collections.deque)

    def snapshot(self, view: View) -> View:
        copy = temporary(view.dtype, view.shape)
        self.recorder.emit("clone", {"self": view}, [copy])
        return copy

    def source_of(self, tensor: Tensor) -> Any:
        key = storage_id(tensor)
        buffer = self.recorder.tape.view_of(tensor).buffer
        if key in self.sources or (buffer.memory is None and buffer.leaf is None):
            return self.sources.get(key)
        return key if buffer.leaf is None else storage_id(self.recorder.leaves[buffer.leaf])

    def observe(self, func: Any, op: Signature, given: dict[str, Any], place: Place, run: Callable[[], Any]) -> Any:
        recorder = self.recorder
        if recorder.is_paused:
            return run()
        with recorder.paused():
            pairs = [(tensor, self.source_of(tensor)) for tensor in tensors_in(given)]
            # A live number is a tensor in this run alone.
            sources = [source for tensor, source in pairs if source is not None or tensor.dim() > 0]
            observed = Observed(len(recorder.tape.calls), op.name, recorder.places.here(), sources, [])
        result = run()
        with recorder.paused():
            self.note_writes(op, given, result, observed)
            key, results = comparable(op, given, place, result)
            observed.results = [self.snapshot(recorder.tape.view_of(tensor)) for tensor in results]
        if results:
            self.by_key[key].append(observed)
        return result

    def all(self) -> Iterator[Observed]:
        for alike in self.by_key.values():
            yield from alike


class PlainObserver(_Observer):
    """It also keeps the contents of each storage that the function has found, and `put_back` restores those."""

    def __init__(self, recorded: RecordingObserver) -> None:
        super().__init__()
        self.by_key = recorded.by_key
        self.tf32_lines = {call.place[:2] for call in recorded.recorder.tape.calls if call.place.tf32}
        self.external = {source for op in recorded.all() for source in op.sources if type(source) is int}
        self.saved: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        # The tolerance of the ops with no twin that have gone into a storage. After a random one it is infinite.
        self.drift: dict[Any, float] = {}
        self.compared = 0
        # The number of the last twin. Only a certain pair may come out of order.
        self.position = -1
        # An uncertain pair may be no twins at all. It is dropped if its op, or one that uses its result, agrees later.
        self.differences: list[Difference] = []
        self.suspects: dict[Any, frozenset[Observed]] = {}

    def save(self, storage: UntypedStorage) -> None:
        if storage._cdata not in self.saved and storage._cdata not in self.sources and storage.device.type != "meta":
            self.saved[storage._cdata] = storage, UntypedStorage(storage.nbytes(), device=HOST).copy_(storage)

    def put_back(self) -> None:
        for storage, contents in self.saved.values():
            # Memory that has only been read may be mapped read-only.
            if not has_contents(storage, contents):
                if storage.nbytes() != contents.nbytes():
                    storage.resize_(contents.nbytes())
                storage.copy_(contents)

    def note_copy(self, original: Tensor, copy: Tensor) -> None:
        super().note_copy(original, copy)
        self.drift[storage_id(copy)] = self.drift.get(storage_id(original), 0.0)
        self.suspects[storage_id(copy)] = self.suspects.get(storage_id(original), frozenset())

    def _shared(self, sources: list[Any]) -> list[Any]:
        """Those that both runs have."""
        return [each for each in sources if (each.has_twin if type(each) is Observed else each in self.external)]

    def observe(self, func: Any, op: Signature, given: dict[str, Any], place: Place, run: Callable[[], Any]) -> Any:
        operands = tensors_in(given)
        for tensor in operands:
            self.save(tensor.untyped_storage())
        ids = list(map(storage_id, operands))
        sources = self._shared(list(map(self.source_of, operands)))
        drift = max((self.drift.get(key, 0.0) for key in ids), default=0.0)
        before = given | {name: tree_map_only(Tensor, Tensor.clone, given[name]) for name in written_names(op, given)}
        result = run()

        key, results = comparable(op, given, place, result)
        own = tolerance_of(op, operands + tensors_in(result), (place.file, place.line) in self.tf32_lines)
        tolerance = math.inf if is_random(op, given) else max(drift, own)
        suspects = frozenset().union(*(self.suspects.get(each, ()) for each in ids))
        twin = self._candidate(key, sources)
        if twin is not None and (error := error_of(func, before, place, results, twin.values, tolerance)):
            self.differences.append(Difference(twin, error, self._is_certain(twin)))
            if self._is_certain(twin):
                raise Differs
            suspects |= {twin}
            twin = None
        elif twin is not None and tolerance < math.inf:
            self.compared += 1
            self.differences = [each for each in self.differences if each.op not in suspects | {twin}]
            suspects = frozenset()
        written = self.note_writes(op, given, result, twin)
        # Python's numbers come from the ops that give no tensor.
        for each in map(storage_id, written) if written else [float]:
            self.drift[each] = max(self.drift.get(each, 0.0), tolerance if twin is None else drift)
            self.suspects[each] = suspects
        if twin is not None:
            self.by_key[key].remove(twin)
            self._go_on_with(twin, results)
        return result

    def _candidate(self, key: Any, sources: list[Any]) -> Observed | None:
        alike = (op for op in self.by_key.get(key, ()) if self._shared(op.sources) == sources)
        return next((op for op in alike if op.number > self.position or self._is_certain(op)), None)

    def _is_certain(self, op: Observed) -> bool:
        """Whether both runs have given it the very same operands."""
        return 0 < len(op.sources) == len(self._shared(op.sources))

    def _go_on_with(self, twin: Observed, results: list[Tensor]) -> None:
        for tensor, value in zip(results, twin.values, strict=True):
            tensor.copy_(value)
            if tensor.nbytes == tensor.untyped_storage().nbytes():
                self.drift[storage_id(tensor)] = 0.0
        self.position = twin.number
        twin.has_twin = True
        twin.values = []
