"""The Python objects that a function reaches, found while it is recorded.

A profiling hook sees each piece of code just before it first runs. The globals and the closure of that code are
followed, and so is each attribute whose name the code mentions. Dicts, lists and PyTorch's modules are followed whole.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import io
import operator
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.utils._pytree import tree_leaves

from ._bytecode import facts_of
from ._decoys import Decoy, source_error
from ._draws import GLOBAL_GENERATORS
from ._errors import is_library_file, is_own_file, refusal
from ._recorder import active
from ._slots import ABSENT, Attribute, Container, Path, Slot
from ._states import GeneratorState, Names, State, is_large_array, state_of
from ._trees import is_value

_MODULE_PARTS = frozenset(["_modules", "_parameters", "_buffers"])
# The parts of Python's library whose objects hold the user's values, rather than their own affairs.
_HOLDERS = ("types", "argparse", "collections", "configparser", "contextlib", "functools", "weakref", "_thread")
_CACHE = type(functools.cache(len))
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_SCHEDULER_STATE = frozenset(["last_epoch", "_step_count", "_last_lr"])
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MOST_SLOTS = 2_000_000


def is_source(value: object) -> bool:
    """Whether it is an iterator or a queue. A file is not, since a function may write its log to one."""
    kind = value.__class__ if type(value) in weakref.ProxyTypes else type(value)
    if issubclass(kind, queue.Queue | queue.SimpleQueue) or kind.__module__ == "multiprocessing.queues":
        return True
    return hasattr(kind, "__next__") and not (issubclass(kind, io.IOBase) or hasattr(kind, "write"))


def _is_from(kind: type, *packages: str) -> bool:
    return str(kind.__module__).partition(".")[0] in packages


def _is_standard(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_from(kind, *sys.stdlib_module_names) and (file is None or is_library_file(file))


class World:
    """`stand_in` gives what the function is to find in a slot, and is told whether that holds hyperparameters."""

    def __init__(self, stand_in: Callable[[Slot, bool], Any]) -> None:
        self.stand_in = stand_in
        # The patched functions, by the ids of the real ones.
        self.patched: dict[int, Any] = {}
        self.objects: dict[int, tuple[Any, Path]] = {}
        self.containers: list[Container] = []
        # The slots that belong to none of those.
        self.single_slots: dict[tuple[int, Any], Slot] = {}
        self.states: list[State] = []
        self.generators: dict[int, GeneratorState] = {}
        self.caches: list[Any] = []
        self.large_array: Path = None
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
        # These stand in for the builtins that read an attribute by a computed name.
        self._builtins: dict[str, Any] = {each.__name__: self._naming(each) for each in (getattr, hasattr, setattr)}
        self._builtins["vars"] = self._vars

    def slots(self) -> Iterator[Slot]:
        yield from self.single_slots.values()
        for container in self.containers:
            yield from container.slots

    def add_globals_of_pytorch(self) -> None:
        for module in (torch.nn.modules.module, sys.modules["torch.optim.optimizer"]):
            for name, hooks in vars(module).items():
                if name.startswith("_global_") and name.endswith("_hooks"):
                    self.visit(hooks, (None, name))
        for module, generator in GLOBAL_GENERATORS.items():
            self.visit(generator, (None, module.__name__))

    def enter(self, frame: types.FrameType) -> None:
        """Code is about to run for the first time in this recording."""
        code = self._code[id(frame.f_code)] = frame.f_code
        self.mention(*code.co_names, *(each for each in code.co_consts if type(each) is str), id(code))
        if is_library_file(code.co_filename):
            return
        names, imports, _ = facts_of(code)
        for name in names:
            slot = self.global_slot(frame.f_globals, name)
            if name in self._builtins and slot.get() is ABSENT:
                slot.give(self._builtins[name])
        if "globals" in names:
            self.add(frame.f_globals, None)
        for name in imports:
            for module in (name, f"{frame.f_globals.get('__package__')}.{name}".rstrip(".")):
                self.add(sys.modules.get(module), (None, module))
        self.drain()
        if "__dict__" in code.co_names:
            for value in (*frame.f_locals.values(), *map(frame.f_globals.get, names)):
                named = [slot.old for slot in self._attributes.get(id(value), ()) if slot.key in code.co_names]
                for each in (value, *named):
                    self._use_attributes(each)

    def mention(self, *names: Any) -> None:
        """Follows the attributes with these names, and the code with these ids."""
        self._use_name(*names)
        self.drain()

    def _use_name(self, *names: Any) -> None:
        new = set(names) - self._names
        self._names |= new
        for name in sorted(new & self._waiting.keys(), key=str):
            for follow in self._waiting.pop(name):
                follow()

    def _naming(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        def function(owner: Any, name: str, /, *rest: Any) -> Any:
            if type(name) is str and name not in self._names and (recorder := active()) is not None:
                with recorder.paused():
                    self.mention(name)
            return builtin(owner, name, *rest)

        return function

    def _vars(self, *owners: Any) -> Any:
        if owners and (recorder := active()) is not None:
            with recorder.paused():
                self._use_attributes(owners[0])
        return vars(*owners) if owners else sys._getframe(1).f_locals

    def _use_attributes(self, owner: Any) -> None:
        for slot in self._attributes.get(id(owner), ()):
            self._use(slot)
        self.drain()

    def global_slot(self, namespace: dict[Any, Any], name: Any) -> Slot:
        self._use_single(Slot, namespace, name, (None, name))
        return self.single_slots[id(namespace), name]

    def has_entered(self, code: types.CodeType) -> bool:
        return id(code) in self._code

    def add(self, value: Any, path: Path) -> None:
        """Has the next `drain` visit `value`. A visit may add leaves, which must not land among another value's."""
        self._queue.append((value, path))

    def visit(self, value: Any, path: Path) -> None:
        self.add(value, path)
        self.drain()

    def drain(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            if type(value) in weakref.ProxyTypes:
                self._follow_proxy(value, path)
                continue
            if is_value(value) or value is ABSENT or issubclass(type(value), Decoy):
                continue
            if id(value) not in self.objects:
                self.objects[id(value)] = value, path
                self._expand(value, path)
            elif isinstance(value, Tensor) and path and path[0] and path[0][1] in ("_parameters", "_buffers"):
                # A module has the best name for a tensor, and the first module has the best of all.
                old = self.objects[id(value)][1]
                if not (old and old[0] and old[0][1] in ("_parameters", "_buffers")):
                    self.objects[id(value)] = value, path

    def _follow_proxy(self, proxy: Any, path: Path) -> None:
        with contextlib.suppress(ReferenceError, AttributeError):
            self.add(proxy.__repr__.__self__, path)

    def _expand(self, value: Any, path: Path) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, types.ModuleType):
            if not is_library_file(vars(value).get("__file__") or "<frozen ") or value.__name__ == "__main__":
                self._by_name(Slot, vars(value), vars(value), path)
            if is_own_file(vars(value).get("__file__") or "<frozen ") and value.__name__ != "__main__":
                self.states.append(Names(value, path))
            return None
        if isinstance(value, type):
            if not _is_standard(value) and not _is_from(value, "torch", "numpy", "refrain", "triton"):
                self._by_name(Attribute, value, vars(value), (None, value.__name__))
                # A class of an installed package adds names to itself as it goes, for its own ends.
                if is_own_file(getattr(sys.modules.get(value.__module__), "__file__", None) or ""):
                    self.states.append(Names(value, (None, value.__name__)))
                self._queue.extend((base, None) for base in value.__bases__)
            return None
        if is_source(value):
            raise source_error(self.text(path))
        if isinstance(value, types.FunctionType):
            self._after(id(value.__code__), functools.partial(self._function, value))
            return None if is_library_file(value.__code__.co_filename) else self._object(value, path)
        self._contents(value, path)
        if isinstance(value, torch.jit.ScriptModule):
            # Its attributes lie in C++.
            self._use_single(Attribute, value, "training", (path, "training"))
            parts = (
                *value.named_parameters(recurse=False),
                *value.named_buffers(recurse=False),
                *value.named_children(),
            )
            self._queue.extend((part, (path, name)) for name, part in parts)
        if is_large_array(value):
            self.large_array = path
        if (state := state_of(value, path)) is not None:
            self.states.append(state)
            if isinstance(state, GeneratorState):
                self.generators[id(value)] = state
        elif _is_from(kind, "refrain"):
            self.add(getattr(value, "__wrapped__", None), path)
            # A captured function keeps Refrain's attributes in its slots, and the user's in its dict.
            if "__dict__" in getattr(kind, "__slots__", ()):
                self._object(value, path)
        elif kind in (collections.OrderedDict, collections.Counter) or _is_from(kind, "tqdm", "triton"):
            # The attributes of these are not the user's.
            pass
        elif _is_from(kind, *_HOLDERS) or kind is threading.Event or not _is_standard(kind):
            self._object(value, path)
        return None

    def _contents(self, value: Any, path: Path) -> None:
        """Follows what an object holds beside its attributes."""
        held: Any = ()
        if type(value) is dict and "__builtins__" in value:
            self._by_name(Slot, value, value, None)
        elif isinstance(value, dict | list):
            for slot in self._container(value, path):
                self._use(slot)
            held = [key for key in dict.keys(value) if type(key) is not str] if isinstance(value, dict) else ()
        elif isinstance(value, tuple | set | collections.deque):
            self._queue.extend((item, (path, position)) for position, item in enumerate(value))
        elif isinstance(value, types.MethodType):
            self.add(value.__self__, (path and path[0]) or (None, "self"))
            held = [value.__func__]
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            held = [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        elif isinstance(value, functools.partial):
            held = [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property):
            held = [value.fget, value.fset] if isinstance(value, property) else [value.__func__]
        elif isinstance(value, weakref.ref):
            held = [value()]
        elif isinstance(value, contextvars.ContextVar):
            held = [value.get(None)]
        elif isinstance(value, operator.attrgetter):
            for name in value.__reduce__()[1]:
                self._use_name(*name.split("."))
        elif isinstance(value, _VIEWS):
            held = gc.get_referents(value)
        elif isinstance(value, _CACHE):
            self.caches.append(value)
            held = _cached(value)
        self._queue.extend((each, path) for each in held)

    def _tensor(self, tensor: Tensor, path: Path) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            return self._use_single(Attribute, tensor, "__class__", path)
        self.on_tensor(tensor)
        # A model has thousands of buffers and optimizer states, and nobody trains or annotates those.
        is_bulk = bool(path and path[0] and (path[0][1] == "_buffers" or isinstance(path[0][1], Tensor)))
        if tensor.requires_grad or not is_bulk:
            for name in ("requires_grad", *_TENSOR_HOOKS):
                self._use_single(Attribute, tensor, name, (path, name))
            self._object(tensor, path)
        nodes, seen = [tensor.grad_fn], set()
        while nodes:
            # A backward pass may go on to the leaves that this tensor was computed from.
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [each for each, _ in node.next_functions]
                self.add(getattr(node, "variable", None), (path, "leaf"))

    def _function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._use_single(Attribute, cell, "cell_contents", (None, name))
        path = (None, function.__name__)
        if is_own_file(function.__code__.co_filename):
            # A notebook's `%autoreload` replaces it.
            self._use_single(Attribute, function, "__code__", path)
        self._queue += (function.__defaults__, path), (function.__kwdefaults__, path)

    def _object(self, value: Any, path: Path) -> None:
        self.add(type(value), None)
        for kind in type(value).__mro__:
            if "__slots__" in vars(kind) and not _is_from(kind, "torch", "numpy", "refrain"):
                members = [name for name, each in vars(kind).items() if isinstance(each, types.MemberDescriptorType)]
                self._by_name(Attribute, value, members, path)
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is not dict or id(attributes) in self.objects:
            return
        if isinstance(value, torch.optim.Optimizer):
            self._always_live.update(
                (id(group), key) for group in value.param_groups for key in group if _has_numbers(group[key])
            )
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            self._always_live.update(
                (id(attributes), key) for key in _SCHEDULER_STATE if _has_numbers(attributes.get(key))
            )
        if isinstance(value, GradScaler):
            self._always_live.add((id(attributes), "_per_optimizer_states"))
        self.objects[id(attributes)] = attributes, path
        slots = self._attributes[id(value)] = self._container(attributes, path)
        is_module = isinstance(value, torch.nn.Module)
        is_whole = isinstance(value, collections.UserDict | collections.UserList)
        for slot in slots:
            # PyTorch's code may compute the names of a module's attributes.
            is_simple = is_module and (slot.key in _MODULE_PARTS or is_value(slot.old) or isinstance(slot.old, Tensor))
            if is_simple or is_whole or slot.key in self._names:
                self._use(slot)
            else:
                self._waiting[slot.key].append(functools.partial(self._use, slot))

    def _container(self, owner: Any, path: Path) -> list[Slot]:
        self.slot_count += len(owner)
        if self.slot_count > _MOST_SLOTS:
            advice = "pass what it needs of that as an argument"
            raise refusal(f"the function reaches over {_MOST_SLOTS} Python values, as in `{self.text(path)}`; {advice}")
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
        if slot.old is ABSENT:
            return
        if slot.get() is slot.old:
            # In a class, a function of Python's would become a method.
            patched = None if isinstance(slot.owner, type) else self.patched.get(id(slot.old))
            slot.give(patched or self.stand_in(slot, slot.identity in self._always_live))
        if not slot.is_live:
            self.add(slot.old, slot.path)

    def restore(self) -> None:
        """Takes back all that the function has changed."""
        for container in self.containers:
            if container.has_other_keys():
                container.restore()
        for slot in self.slots():
            if slot.get() is not slot.old:
                slot.set(slot.old)
        for state in self.states:
            if not state.is_unchanged():
                state.put(state.old)

    def clear_caches_that_hold(self, is_wrong: Callable[[Any], bool]) -> None:
        for cache in self.caches:
            if any(map(is_wrong, tree_leaves(_cached(cache)))):
                cache.cache_clear()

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
        """Drops what only the recording needed. Some of it refers back to the world, or to the call's arguments."""
        self._waiting.clear()
        self._attributes.clear()
        self._builtins.clear()
        self.patched = {}
        del self.stand_in, self.on_tensor


def _has_numbers(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(map(_has_numbers, value))
    return isinstance(value, int | float | numpy.number) and not isinstance(value, bool)


def _cached(cache: Any) -> list[Any]:
    """The function and the results of a `functools.lru_cache`. Its own tables must not be guarded or restored."""
    return [each for part in gc.get_referents(cache) for each in (part.values() if type(part) is dict else [part])]
