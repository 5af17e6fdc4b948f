"""Random numbers from Python's and NumPy's generators. Each call really draws them, before its launch."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy

from ._decoys import Decoy
from ._errors import user_line
from ._launcher import Undo
from ._numbers import Live
from ._patching import Patch, while_recording
from ._recorder import Recorder
from ._states import GeneratorState
from ._trees import flatten, is_value

if TYPE_CHECKING:
    from ._arguments import Arguments

# The methods that only advance their generator, and give numbers.
_DRAWS = frozenset(
    """random uniform randint randrange choice choices sample gauss normalvariate lognormvariate betavariate expovariate
    gammavariate triangular rand randn random_sample integers permutation normal standard_normal beta gamma dirichlet
    binomial poisson exponential geometric lognormal laplace multinomial""".split()
)
GLOBAL_GENERATORS = {random: vars(random)["_inst"], numpy.random: vars(numpy.random.mtrand)["_rand"]}


class Generator(Decoy):
    """Stands in for a generator object, whose class may be one that cannot be patched."""

    _arguments: "Arguments"

    def __init__(self, arguments: "Arguments", real: Any, name: str) -> None:
        super().__init__(arguments.recorder, real, name)
        vars(self)["_arguments"] = arguments

    def __getattr__(self, name: str) -> Any:
        if name not in _DRAWS:
            return super().__getattr__(name)
        return while_recording(getattr(self._real, name), functools.partial(_draw, self._arguments, self._real))


def _is_fixed(value: Any) -> bool:
    return all(map(_is_fixed, value)) if type(value) in (tuple, list) else is_value(value)


def _fixed(value: Any) -> Any:
    if isinstance(value, Live):
        return value.fixed()
    return type(value)(map(_fixed, value)) if type(value) in (tuple, list) else value


def _draw(arguments: "Arguments", generator: Any, recorder: Recorder, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = arguments.world.generators[id(generator)]
    if recorder.single_use or not _is_fixed([args, *kwargs.values()]) or not state.is_unchanged():
        return method(*args, **kwargs)
    draw = functools.partial(method, *_fixed(args), **{key: _fixed(value) for key, value in kwargs.items()})
    with recorder.paused():
        recorder.undo.append((state.return_to, state.get()))
        value = draw()
        state.old = state.take()
        recorder.readers.append(functools.partial(_draw_again, state, draw, flatten(value, [], 1)))
        return arguments.stand_in(value, (None, f"random numbers of {user_line()}"), is_drawn=True)


def _draw_again(state: GeneratorState, draw: Callable[[], Any], key: Any, leaves: list[Any], undo: Undo) -> bool:
    undo.append((state.set, state.get()))
    return bool(flatten(draw(), leaves, 1) == key)


def patches(arguments: "Arguments") -> Iterator[Patch]:
    for module, generator in GLOBAL_GENERATORS.items():
        for name in _DRAWS & vars(module).keys():
            yield module, name, functools.partial(_draw, arguments, generator)
