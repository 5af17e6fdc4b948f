"""The Python objects that a function reaches, found while it is recorded.

A profiling hook sees each piece of code just before it first runs. The globals and the closure of that code are followed,
and so is each attribute with a name that the code mentions. Dicts, lists and modules of PyTorch's are followed whole.
"""

import argparse
import collections
import dis
import functools
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from ._errors import CaptureError, is_library_file
from ._slots import ABSENT, Attribute, Container, Opaque, Path, Slot
from ._trees import is_value

_MODULE_PARTS = frozenset(["_modules", "_parameters", "_buffers"])
_COMPUTED_NAMES = frozenset(["getattr", "setattr", "hasattr", "vars", "__dict__"])
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_SCHEDULER_STATE = frozenset(["last_epoch", "_step_count", "_last_lr"])
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MOST_SLOTS = 2_000_000


@functools.cache
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")))


def _is_from(kind: type, *packages: str) -> bool:
    return str(kind.__module__).partition(".")[0] in packages


def _is_standard(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_from(kind, *sys.stdlib_module_names) and (file is None or is_library_file(file))


class World:
    """`make_live` gives the stand-in for a slot's value. It is used for hyperparameters, and for the `live` slots."""

    def __init__(self, live: dict[Any, Any], make_live: Callable[[Slot], Any]) -> None:
        self.live = live
        self.make_live = make_live
        self.objects: dict[int, tuple[Any, Path]] = {}
        self.containers: list[Container] = []
        # The slots that belong to none of those.
        self.single_slots: dict[tuple[int, Any], Slot] = {}
        self.opaque: list[Opaque] = []
        self.on_tensor: Callable[[Tensor], None] = lambda _: None
        self.slot_count = 0
        self._always_live: set[tuple[int, Any]] = set()
        self._names: set[Any] = {"__call__", "forward"}
        self._code: dict[int, types.CodeType] = {}
        # What to follow once code with this name, or the code with this id, has run.
        self._waiting: dict[Any, list[Callable[[], None]]] = collections.defaultdict(list)
        self._attributes: dict[int, list[Slot]] = {}
        self._queue: collections.deque[tuple[Any, Path]] = collections.deque()
        self._texts: dict[int, str] = {}

    def slots(self) -> Iterator[Slot]:
        yield from self.single_slots.values()
        for container in self.containers:
            yield from container.slots

    def add_globals_of_pytorch(self) -> None:
        for module in (torch.nn.modules.module, sys.modules["torch.optim.optimizer"]):
            for name, hooks in vars(module).items():
                if name.startswith("_global_") and name.endswith("_hooks"):
                    self.visit(hooks, (None, name))
        self.opaque.append(Opaque((None, "Python's random generator"), random.getstate, random.setstate, False))
        self.opaque.append(
            _numpy_state((None, "NumPy's random generator"), numpy.random.get_state, numpy.random.set_state)
        )

    def enter(self, frame: types.FrameType) -> None:
        """Code is about to run for the first time in this recording."""
        code = self._code[id(frame.f_code)] = frame.f_code
        names = {*code.co_names, *(each for each in code.co_consts if type(each) is str), id(code)} - self._names
        self._names |= names
        for name in sorted(names & self._waiting.keys(), key=str):
            for follow in self._waiting.pop(name):
                follow()
        if not is_library_file(code.co_filename):
            for name in _global_names(code):
                self._use_single(Slot, frame.f_globals, name, (None, name))
        self._drain()
        if not is_library_file(code.co_filename) and _COMPUTED_NAMES.intersection(code.co_names):
            for value in (*frame.f_locals.values(), *map(frame.f_globals.get, _global_names(code))):
                for slot in self._attributes.get(id(value), ()):
                    self._use(slot)
            self._drain()

    def global_slot(self, namespace: dict[str, Any], name: str) -> Slot:
        self._use_single(Slot, namespace, name, (None, name))
        return self.single_slots[id(namespace), name]

    def has_entered(self, code: types.CodeType) -> bool:
        return id(code) in self._code

    def visit(self, value: Any, path: Path) -> None:
        self._queue.append((value, path))
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            if is_value(value) or value is ABSENT:
                continue
            if id(value) not in self.objects:
                self.objects[id(value)] = value, path
                self._expand(value, path)
            elif isinstance(value, Tensor) and path and path[0] and path[0][1] in ("_parameters", "_buffers"):
                # A module has the best name for a tensor, and the first module has the best of all.
                old = self.objects[id(value)][1]
                if not (old and old[0] and old[0][1] in ("_parameters", "_buffers")):
                    self.objects[id(value)] = value, path

    def _expand(self, value: Any, path: Path) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, dict | list):
            for slot in self._container(value, path):
                self._use(slot)
        elif isinstance(value, tuple | set | collections.deque):
            self._queue.extend((item, (path, position)) for position, item in enumerate(value))
            if isinstance(value, set | collections.deque):
                self.opaque.append(Opaque(path, functools.partial(list, value), functools.partial(_refill, value)))
        elif isinstance(value, types.FunctionType):
            self._after(id(value.__code__), functools.partial(self._function, value))
        elif isinstance(value, types.MethodType):
            self._queue += (value.__self__, path and path[0] or (None, "self")), (value.__func__, path)
        elif isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType):
            self._queue.append((value.__self__, path))
        elif isinstance(value, functools.partial):
            self._queue += (value.func, path), (value.args, path), (value.keywords, path)
        elif isinstance(value, staticmethod | classmethod | property):
            self._queue.append((value.fget if isinstance(value, property) else value.__func__, path))
        elif isinstance(value, weakref.ref):
            self._queue.append((value(), path))
        elif isinstance(value, types.ModuleType):
            if (
                not is_library_file(vars(value).get("__file__") or "<frozen ")
                and value.__name__ != "numpy"
                or value.__name__ == "__main__"
            ):
                self._by_name(Slot, vars(value), vars(value), path)
            return
        elif isinstance(value, type):
            if not _is_standard(value) and not _is_from(value, "torch", "numpy", "refrain"):
                self._by_name(Attribute, value, vars(value), (None, value.__name__))
                self._queue.extend((base, None) for base in value.__bases__)
            return
        elif self._whole_state(value, path):
            return
        elif hasattr(kind, "__next__") and not _is_from(kind, "_io", "tempfile", "codecs", "_pytest"):
            advice = "take its next item outside, and pass that as an argument"
            raise CaptureError(
                f"the function reaches the iterator `{self.text(path)}`, which a replay cannot advance; {advice}"
            )
        if _is_from(kind, "refrain"):
            self._queue.append((getattr(value, "__wrapped__", None), path))
        elif isinstance(value, _PLAIN_OBJECTS) or not (_is_standard(kind) or _is_from(kind, "tqdm")):
            self._object(value, path)

    def _whole_state(self, value: Any, path: Path) -> bool:
        if isinstance(value, numpy.ndarray):
            put = functools.partial(_refill_array, value)
            self.opaque.append(Opaque(path, lambda: (value.shape, value.tobytes()), put))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self.opaque.append(Opaque(path, value.getstate, value.setstate, False))
        elif isinstance(value, numpy.random.RandomState):
            self.opaque.append(_numpy_state(path, value.get_state, value.set_state))
        elif isinstance(value, numpy.random.Generator):
            bits = value.bit_generator
            self.opaque.append(_numpy_state(path, lambda: bits.state, functools.partial(setattr, bits, "state")))
        else:
            return False
        return True

    def _tensor(self, tensor: Tensor, path: Path) -> None:
        self.on_tensor(tensor)
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            for name in ("requires_grad", *_TENSOR_HOOKS):
                self._use_single(Attribute, tensor, name, (path, name))

    def _function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._use_single(Attribute, cell, "cell_contents", (None, name))
        path = (None, function.__name__)
        self._queue += (function.__defaults__, path), (function.__kwdefaults__, path)
        self._by_name(Slot, vars(function), vars(function), path)

    def _object(self, value: Any, path: Path) -> None:
        self._queue.append((type(value), None))
        for kind in type(value).__mro__ if not _is_from(type(value), "torch", "numpy") else ():
            members = [name for name, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType)]
            self._by_name(Attribute, value, members if "__slots__" in vars(kind) else (), path)
        # Reading `__dict__` of a tensor would create it.
        attributes = (
            None
            if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter)
            else getattr(value, "__dict__", None)
        )
        if type(attributes) is not dict or (isinstance(value, Tensor) and not attributes):
            return
        if isinstance(value, torch.optim.Optimizer):
            self._always_live.update(
                (id(group), key) for group in value.param_groups for key in group if _has_numbers(group[key])
            )
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            self._always_live.update(
                (id(attributes), key) for key in _SCHEDULER_STATE if _has_numbers(attributes.get(key))
            )
        self.objects[id(attributes)] = attributes, path
        slots = self._attributes[id(value)] = self._container(attributes, path)
        is_module = isinstance(value, torch.nn.Module)
        for slot in slots:
            # A module's code may compute the names of its attributes.
            is_simple = is_module and (slot.key in _MODULE_PARTS or is_value(slot.old) or isinstance(slot.old, Tensor))
            if is_simple or slot.key in self._names or isinstance(value, collections.UserDict | collections.UserList):
                self._use(slot)
            else:
                self._waiting[slot.key].append(functools.partial(self._use, slot))

    def _container(self, owner: Any, path: Path) -> list[Slot]:
        self.slot_count += len(owner)
        if self.slot_count > _MOST_SLOTS:
            advice = "pass what it needs of that as an argument"
            raise CaptureError(
                f"the function reaches over {_MOST_SLOTS} Python values, as in `{self.text(path)}`; {advice}"
            )
        self.containers.append(Container(owner, path))
        return self.containers[-1].slots

    def _by_name(self, kind: type[Slot], owner: Any, names: Any, path: Path) -> None:
        for name in list(names):
            if not (type(name) is not str or name.startswith("__") and name != "__call__"):
                self._after(name, functools.partial(self._use_single, kind, owner, name, (path, name)))

    def _after(self, name: Any, follow: Callable[[], None]) -> None:
        if name in self._names:
            follow()
        else:
            self._waiting[name].append(follow)

    def _use_single(self, kind: type[Slot], owner: Any, key: str, path: Path) -> None:
        if (id(owner), key) not in self.single_slots:
            slot = self.single_slots[id(owner), key] = kind(owner, key, path)
            self._use(slot)

    def _use(self, slot: Slot) -> None:
        if slot.is_used:
            return
        slot.is_used = True
        if (
            slot.old is not ABSENT
            and (slot.identity in self.live or slot.identity in self._always_live)
            and not slot.differs_from(slot.old)
        ):
            slot.is_live = True
            self.give_stand_in(slot)
        else:
            self._queue.append((slot.old, slot.path))

    def give_stand_in(self, slot: Slot) -> None:
        slot.given = self.make_live(slot)
        slot.set(slot.given)

    def restore(self) -> None:
        """Takes back all that the function has changed."""
        for container in self.containers:
            if container.has_other_keys():
                container.restore()
        for slot in self.slots():
            if slot.get() is not slot.old:
                slot.set(slot.old)
        for state in self.opaque:
            if not state.is_unchanged():
                state.put(state.old)

    def name(self, value: object) -> str:
        """An object's name in dumps, such as `model.layers.0.weight`."""
        if id(value) not in self._texts:
            known = self.objects.get(id(value))
            if known is None:
                return type(value).__name__
            self._texts[id(value)] = self.text(known[1])
        return self._texts[id(value)]

    def text(self, path: Path) -> str:
        keys = []
        while path is not None:
            path, key = path
            if not isinstance(key, str) or key not in _MODULE_PARTS:
                keys.append(self._key_text(key))
        return ".".join(reversed(keys))

    def _key_text(self, key: Any) -> str:
        if not isinstance(key, Tensor):
            return str(key) if is_value(key) else type(key).__name__
        known = self.objects.get(id(key))
        return "tensor" if known is None or (known[1] and known[1][1] is key) else self.text(known[1])

    def close(self) -> None:
        """Drops what only the recording needed. Some of it refers back to the world."""
        self._waiting.clear()
        self._attributes.clear()


def _has_numbers(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(map(_has_numbers, value))
    return isinstance(value, int | float | numpy.number) and not isinstance(value, bool)


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _refill_array(array: Any, state: tuple[Any, bytes]) -> None:
    array[...] = numpy.frombuffer(state[1], array.dtype).reshape(state[0])


def _numpy_state(path: Path, get: Callable[[], Any], put: Callable[[Any], object]) -> Opaque:
    return Opaque(path, lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)), False)
