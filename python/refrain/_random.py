"""Random ops follow PyTorch's generators.

A call takes one key from each generator that it uses, and each of its random ops has a stream of its own under that
key. While a function is recorded, each random op also advances the real generator, and its state is mapped to the op's
stream. So an op that runs after `set_rng_state`, as under `checkpoint`, draws the numbers that it drew before.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator

from ._launcher import Undo
from ._recorder import Recorder
from ._tape import HOST, View

# No lowering of one op needs more streams.
_STREAMS_OF_AN_OP = 4


def draw_key(generator: Generator, leaves: list[Any], undo: Undo) -> bool:
    """Adds a seed and a counter to `leaves`, and advances the generator."""
    if generator.device.type == "cuda":
        offset = generator.get_offset()
        undo.append((generator.set_offset, offset))
        generator.set_offset(offset + 4)
        leaves += (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset // 4
    else:
        undo.append((generator.set_state, generator.get_state()))
        leaves += torch.empty((), dtype=torch.int64, device=HOST).random_(generator=generator).item(), 0
    return True


def _state(generator: Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


@dataclass
class _Followed:
    generator: Generator
    initial: torch.Tensor
    # The key and the next stream for each state that the generator has been in.
    positions: dict[bytes, tuple[list[View], int]]
    after_one_draw: torch.Tensor | None = None


class RandomStreams:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.followed: dict[int, _Followed] = {}
        self.is_reseeded = False
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            self._follow(generator)

    def _follow(self, generator: Generator) -> _Followed:
        key = generator._cdata  # type: ignore[attr-defined]
        if key not in self.followed:
            self.followed[key] = _Followed(generator, generator.get_state(), {})
        return self.followed[key]

    def note_seeding(self) -> None:
        self.is_reseeded = True
        self.recorder.use_once("seeds a generator")
        for followed in self.followed.values():
            followed.positions.clear()

    def next_op(self, device: torch.device, generator: Generator | None, draws: int = 1) -> dict[str, Any]:
        """The arguments `generator` and `stream` of a random op."""
        generator = generator or (
            torch.default_generator if device == HOST else torch.cuda.default_generators[device.index]
        )
        followed = self._follow(generator)
        state = _state(generator)
        drawn: list[Any] = []
        draw_key(generator, drawn, [])
        if state not in followed.positions:
            if followed.after_one_draw is not None or state != followed.initial.numpy().tobytes():
                self.is_reseeded = True
                self.recorder.use_once("draws from a generator whose state the function has set")
            followed.after_one_draw = generator.get_state()
            key = [self.recorder.add_number(part, name) for part, name in zip(drawn, ("seed", "counter"), strict=True)]
            self.recorder.readers.append(functools.partial(draw_key, generator))
            followed.positions[state] = key, 0
        key, stream = followed.positions[state]
        followed.positions[_state(generator)] = key, stream + draws * _STREAMS_OF_AN_OP
        return {"generator": key, "stream": stream}

    def finish(self) -> None:
        """Leaves the generators as a replay would."""
        for followed in self.followed.values():
            self.recorder.undo.append((followed.generator.set_state, followed.initial))
            if followed.after_one_draw is not None and not self.is_reseeded:
                followed.generator.set_state(followed.after_one_draw)

    def restore(self) -> None:
        for followed in self.followed.values():
            followed.generator.set_state(followed.initial)
