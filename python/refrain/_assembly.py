"""Turns a recording into a graph, and launches that for the call which was recorded.

What the function has stored in Python's objects becomes an effect, which each replay repeats. What cannot be repeated
stays as the function left it, and the launch fills in its tensors and numbers. Such a graph serves that one call. This
is how an optimizer gets its state in the first step.
"""

import collections
import functools
import gc
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import _effects, _numbers
from ._changes import Watched, learn_from_contents, learn_from_filling, learn_live
from ._collectives import check_branches_first
from ._decoys import Log
from ._engines import guard_engine
from ._errors import CaptureError, Restart
from ._gradients import Gradients
from ._graph import Graph
from ._launcher import Ports, Undo, allocator
from ._memory import dense_strides, storage_id, swap_memory
from ._native import Guards, Launcher
from ._program import Program, stored_type
from ._recording import Recording
from ._signatures import Shape
from ._slots import Slot
from ._tape import Buffer, Call, View
from ._templates import Templates, Unknown
from ._trees import Parts, split

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


class Assembly:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.recorder = recording.recorder
        self.world = recording.world
        self.arguments = arguments = recording.arguments
        leaves = {id(stand_in): leaf for leaf, stand_in, _ in arguments.tensors}
        leaves |= {id(decoy): leaf for leaf, decoy in arguments.decoys}
        leaves |= {id(each.copy): each.leaf for each in arguments.containers}
        self.templates = Templates(self.recorder, self.world, leaves)
        self.effects: list[Any] = []
        self.guards = Guards()
        self.known_logs = len(self.recorder.lessons.logs)
        # Containers in which live numbers may be left.
        self.left_changed: list[Any] = []

    def use_once(self, reason: str) -> None:
        self.recorder.single_use = self.recorder.single_use or reason

    def assemble(self) -> tuple[Graph, Program, Watched]:
        recording = self.recording
        recorder = self.recorder
        self._check_arguments()
        self._check_containers()
        result = self.templates.of(recording.result, "result", is_stored=False)
        recording.result = None
        self._argument_effects()
        self._appends()
        self._slot_effects()
        uses = recording.tensors.finish(self.guards, self.world.name)
        recorder.random.finish()
        self._name_buffers()
        self._keep_what_escaped()

        templates = self.templates
        self.effects[:0] = templates.finish()
        results = [(name, view, "new") for name, view, _, _ in templates.tensors]
        results += [(name, view, "number") for name, view in templates.numbers]
        program = Program(recorder.tape.calls, results, recorder.places.origin)
        written = {region.buffer for region in program.regions if region.is_written}
        trained = [each for each in recording.tensors.snapshots if each.requires_grad and not each.has_moved()]
        changed = [each.tensor for each in trained if recorder.tape.buffers.get(each.storage._cdata) in written]
        outputs = [allocator(shape, device) for _, _, shape, device in templates.tensors]
        launcher = Launcher(Ports(program, recorder.leaves, outputs, changed))
        if launcher.has_aliases(recorder.leaves):
            self._take_by_reference([region.buffer.name for region in program.inputs if region.buffer.leaf is not None])
        if program.collectives and program.native().skips_branches():
            check_branches_first(recorder)
        guard_engine(self.guards, program.device)
        graph = Graph(
            guards=self.guards,
            fixed=self.arguments.fixed,
            readers=recorder.readers,
            gradients=Gradients(uses),
            launcher=launcher,
            number_count=len(templates.numbers),
            effects=self.effects,
            result=result,
            program=program.native(),
            device=program.device,
        )
        watched = Watched(self.world, recording.tensors.snapshots)
        if recorder.single_use is None:
            watched.guard(self.guards)
            recording.tensors.guard(self.guards)
        return graph, program, watched

    def _take_by_reference(self, names: list[str]) -> None:
        if self.arguments.by_reference.issuperset(names):
            raise CaptureError("two tensors of the function overlap in memory in a way that Refrain cannot follow")
        self.arguments.by_reference.update(names)
        raise Restart

    def _check_arguments(self) -> None:
        """Some tensors cannot be copied in, as only the finished recording shows."""
        names = []
        for leaf, stand_in, name in self.arguments.tensors:
            tensor = self.recorder.leaves[leaf]
            if stand_in.is_leaf and stand_in.grad is not None and not tensor.is_leaf:
                advice = f"pass `{name}.detach()`, or compute it inside"
                raise CaptureError(f"`backward` reaches the argument `{name}`, and cannot leave the function; {advice}")
            buffer = self.recorder.tape.view_of(stand_in).buffer
            is_changed = buffer.leaf != leaf or Shape.of(stand_in)[1:] != (tuple(tensor.shape), dense_strides(tensor))
            has_gaps = buffer.writes > 0 and dense_strides(tensor) != tensor.stride()
            if is_changed or has_gaps or (tensor.requires_grad and id(tensor) in self.world.objects):
                names.append(name)
        if names:
            self._take_by_reference(names)

    def _check_containers(self) -> None:
        """A copy will not do for a container that the function reaches in another way too, and can tell from it."""
        objects, leaves = self.world.objects, self.recorder.leaves
        counts = collections.Counter(id(leaves[each.leaf]) for each in self.arguments.containers)
        kinds = {type(leaves[each.leaf]) for each in self.arguments.containers} - {dict, list}
        others = {id(value): type(value) for value, _ in objects.values() if type(value) in kinds} if kinds else {}
        for each in self.arguments.containers:
            real = leaves[each.leaf]
            is_changed = _differs(each.copy, each.parts) or _differs(real, each.real_parts)
            if id(real) in others or (is_changed and (id(real) in objects or counts[id(real)] > 1)):
                self._take_by_reference([each.name])
            if type(real) in others.values():
                self.recorder.readers.append(functools.partial(_is_none_of, others, each.leaf))
        for leaf, decoy in self.arguments.decoys:
            if type(decoy) is Log and id(leaves[leaf]) in objects:
                decoy._give_up()

    def _appends(self) -> None:
        for log, item in self.recorder.appended:
            try:
                template = self.templates.of(item, log._name, is_stored=type(log) is Log)
            except Unknown:
                log._give_up()
            add = _effects.append if type(log) is Log else _effects.put
            self.effects.append(functools.partial(add, self.templates.leaves[id(log)], template))
        self.recorder.appended.clear()

    def _argument_effects(self) -> None:
        trained = [
            leaf for leaf, stand_in, _ in self.arguments.tensors if stand_in.is_leaf and stand_in.grad is not None
        ]
        if len(trained) > 1:
            self.recorder.readers.append(lambda leaves, _: len({id(leaves[leaf]) for leaf in trained}) == len(trained))
        for leaf, stand_in, name in self.arguments.tensors:
            if stand_in.is_leaf and stand_in.requires_grad != self.recorder.leaves[leaf].requires_grad:
                self._attribute_effect(leaf, stand_in, name, "requires_grad")
            if stand_in.is_leaf and stand_in.grad is not None:
                self._attribute_effect(leaf, stand_in, name, "grad")
            for attribute in vars(stand_in):
                self._attribute_effect(leaf, stand_in, name, attribute)
        for each in self.arguments.containers:
            if _differs(each.copy, each.parts):
                parts = self.templates.parts(each.copy, each.name, is_stored=False)
                self.effects.append(functools.partial(_effects.refill_argument, each.leaf, parts))

    def _attribute_effect(self, leaf: int, stand_in: Tensor, name: str, attribute: str) -> None:
        template = self.templates.of(getattr(stand_in, attribute), f"{name}.{attribute}", is_stored=False)
        self.effects.append(functools.partial(_effects.set_attribute, leaf, attribute, template))

    def _slot_effects(self) -> None:
        world = self.world
        slots = list(world.single_slots.values())
        states = [state for state in world.states if not state.is_unchanged()]
        for container in list(world.containers):
            if not container.has_other_keys():
                slots += container.slots
                continue
            self.use_once(f"it adds to or removes from `{world.text(container.path)}`")
            self.left_changed.append((container.owner, container.path))
            for slot in container.slots:
                if slot.given is not slot.old and slot.get() is slot.given:
                    slot.set(slot.old)
        for state in states:
            self.use_once(f"it changes the state of `{world.text(state.path)}`")
            self.left_changed.append((state.owner, state.path))
        learn_from_contents(world, self.recorder.lessons, [owner for owner, _ in self.left_changed])
        learn_from_filling(
            world, self.recorder.lessons, [each.owner for each in world.containers if each.owner and not each.slots]
        )
        if world.large_array is not None:
            advice = "make a tensor of it outside the function"
            self.use_once(f"the array `{world.text(world.large_array)}` is too large to compare in each call; {advice}")
        for slot in slots:
            if slot.differs_from(slot.given):
                self._slot_effect(slot)
            elif slot.given is not slot.old:
                slot.set(slot.old)
        for slot in world.slots():
            slot.given = None

    def _slot_effect(self, slot: Slot) -> None:
        name = self.world.text(slot.path)
        new = slot.get()
        if not slot.is_live and learn_live(slot, self.recorder.lessons):
            self.use_once(f"it changes `{name}`")
        try:
            self.effects.append(
                functools.partial(_effects.set_slot, slot, self.templates.of(new, name, is_stored=True))
            )
            slot.set(slot.old)
            # The function may have read the old value under a name that it computed.
            slot.is_used = True
        except Unknown:
            self.use_once(f"it stores a new {type(new).__name__} in `{name}`")
            self.left_changed.append((new, slot.path))

    def _name_buffers(self) -> None:
        buffers = self.recorder.tape.buffers
        for snapshot in self.recording.tensors.snapshots:
            buffer = buffers.get(snapshot.storage._cdata)
            if buffer is not None and not buffer.name:
                buffer.name = self.world.name(snapshot.tensor)
            if buffer is not None:
                buffer.is_parameter |= isinstance(snapshot.tensor, torch.nn.Parameter)
        # New state gets the names that the next recording will find, so that both are one program.
        pending = list(self.left_changed)
        seen = set()
        while pending:
            value, path = pending.pop()
            if isinstance(value, Tensor) and self.recorder.tape.is_placeholder(value):
                buffers[storage_id(value)].name = buffers[storage_id(value)].name or self.world.text(path)
            elif isinstance(value, dict | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                pending += [(item, (path, key)) for key, item in split(value)[0].items()]

    def _keep_what_escaped(self) -> None:
        """Gives memory to each placeholder that something still refers to, and a value to each such live number."""
        recorder = self.recorder
        self.templates.known.clear()
        self.arguments.tensors.clear()
        self.arguments.containers.clear()
        self.arguments.decoys.clear()
        recorder.known.clear()
        recorder.places.forget_nodes()
        self.world.close()

        def escaped() -> list[Buffer]:
            buffers = recorder.tape.buffers.values()
            return [each for each in buffers if each.size and each.placeholder and not each.placeholder.expired()]

        if escaped() or _numbers.alive or recorder.decoys:
            gc.collect()
        if recorder.decoys and len(recorder.lessons.logs) > self.known_logs:
            # They may lie in a list that the next attempt will take for a log.
            raise Restart
        for decoy in list(recorder.decoys.values()):
            decoy._give_up()
        buffers = escaped()
        if buffers or _numbers.alive:
            self.use_once("it keeps a tensor or a number of the step where Refrain cannot store the next one")
        first_writes: dict[Buffer, Call] = {}
        types: dict[Buffer, torch.dtype] = {}
        for call in recorder.tape.calls if buffers else ():
            for view in filter(None, call.results):
                first_writes.setdefault(view.buffer, call)
                types[view.buffer] = view.dtype
        dropped = set()
        for buffer in buffers:
            assert buffer.placeholder is not None
            storage = UntypedStorage._new_with_weak_ptr(buffer.placeholder.cdata)
            dtype = types.get(buffer) or (torch.uint8 if buffer.leaf is None else recorder.leaves[buffer.leaf].dtype)
            if self._starts_as_state(buffer, storage, first_writes.get(buffer)):
                dropped.add(id(first_writes[buffer]))
                continue
            dtype = stored_type(dtype)
            whole = View(buffer, dtype, 0, (buffer.size // dtype.itemsize,), (1,))
            if buffer.leaf is None and buffer not in types:
                swap_memory(
                    storage, torch.zeros(buffer.size, dtype=torch.uint8, device=buffer.device).untyped_storage()
                )
            else:
                self.effects.append(
                    functools.partial(
                        _effects.fill, storage, self.templates.add_output(whole, buffer.name or "kept", (1,))
                    )
                )
        recorder.tape.calls = [call for call in recorder.tape.calls if id(call) not in dropped]
        for number in list(_numbers.alive.values()):
            self.effects.append(functools.partial(_effects.resolve, number, self.templates.of(number, "kept", True)))
        if _numbers.alive:
            self.effects.append(functools.partial(_effects.make_plain, [value for value, _ in self.left_changed]))

    def _starts_as_state(self, buffer: Buffer, storage: UntypedStorage, first: Call | None) -> bool:
        """A tensor that starts with a fixed value really gets it now. The program is then that of the later steps."""
        view = None if first is None else first.results[0]
        if first is None or view is None or buffer.leaf is not None or any(first.operands()):
            return False
        value = _FILLS.get(first.op, first.args.get("fill_value"))
        if first.op == "constant" and len(first.args["values"]) == 1:
            value = first.args["values"][0]
        count = buffer.size // view.dtype.itemsize
        if value is None or torch.Size(view.shape).numel() != count:
            return False
        swap_memory(storage, torch.full((count,), value, dtype=view.dtype, device=buffer.device).untyped_storage())
        buffer.memory = storage
        return True


def _differs(container: Any, before: Parts) -> bool:
    pairs = zip(split(container), before, strict=True)
    return any(list(now) != list(old) or any(now[key] is not old[key] for key in now) for now, old in pairs)


def _is_none_of(ids: dict[int, type], leaf: int, leaves: list[Any], undo: Undo) -> bool:
    return id(leaves[leaf]) not in ids
