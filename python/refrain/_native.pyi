"""The Rust half of the package, in `python/src`. Memory is passed by address, and the caller keeps it alive."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

from ._launcher import Ports
from ._memory import Positions

def lowered_ops() -> list[str]:
    """The ATen ops that Refrain has, without overloads or the `_` of in-place forms."""

def prefer_libraries_in(directories: Sequence[PathLike[str]]) -> None: ...
def run_command(args: Sequence[str]) -> int: ...

class Engine:
    def __init__(self, device: str) -> None: ...
    @staticmethod
    def new_id() -> bytes: ...
    @staticmethod
    def among_gpus(device: str, rank: int, count: int, timeout: float, id: bytes) -> Engine: ...
    @staticmethod
    def among_cpus(rank: int, count: int, timeout: float, all_gather: Callable[[bytes], bytes]) -> Engine:
        """The engine's own thread calls `all_gather`, which gives the bytes of every rank in turn."""

    def sync(self) -> None: ...
    def counters(self) -> tuple[int, int]:
        """The number of the first launch that has not ended, and the bytes that the engine holds on its device."""

class Program:
    """A recording in the JSON of `src/aten/program.rs`, with the kernels of PyTorch's that it calls."""

    def __init__(self, json: str, kernels: Sequence[Any]) -> None: ...
    def dump(self, engine: Engine, extension: str, title: str) -> str: ...
    def skips_branches(self) -> bool:
        """Whether it has branches that a launch does not check, since it has collectives."""

    def save(self, path: str | PathLike[str]) -> None: ...
    def profile(
        self,
        engine: Engine,
        extension: str,
        title: str,
        variables: Sequence[bytes],
        inputs: Sequence[bytes],
        scalars: Sequence[float],
    ) -> str: ...

class Executable:
    def __init__(
        self,
        engine: Engine,
        program: Program,
        variables: Sequence[tuple[int, int, bool]],
        scalars: Sequence[int],
        input_sizes: Sequence[tuple[int, bool]],
        owner: object,
    ) -> None:
        """A variable is an address, a size and whether it is written. A scalar is a host address, or 0 if passed."""

class Launcher:
    executable: Executable
    def __init__(self, ports: Ports) -> None: ...
    def has_aliases(self, leaves: list[Any]) -> bool:
        """Whether an input shares memory with other memory of the program, and either is written."""

    def launch(self, leaves: list[Any], undo: list[tuple[Any, ...]]) -> list[list[Any]] | None:
        """Returns two lists: the results that are tensors, and those that are numbers.

        An interrupt that came too late to stop the launch follows the numbers. `None` means that the recording does not
        hold for this call, and that nothing has changed. If the launch fails, each `(function, *args)` of `undo` is
        called, from the last to the first.
        """

class Flattener:
    """It gives what `flatten` would, and is quicker for floats, tensors and tuples."""

    def __init__(self, flatten: Callable[..., Any], tensor_type: type, positions: Positions) -> None: ...
    def arguments(self, args: tuple[Any, ...], leaves: list[Any]) -> tuple[Any, ...]: ...
    def read(self, getters: list[Callable[[], Any]], keys: list[Any], leaves: list[Any], _undo: object) -> bool:
        """Adds the leaves of what the getters give, and says whether that has these keys."""

class Guards:
    """Values that have to stay the same object, or an equal number, string or tuple. `any` marks one that need not."""

    @staticmethod
    def same(found: object, expected: object) -> bool: ...
    def add_dict(self, dict: dict[Any, Any], keys: list[Any], values: list[Any], any: object) -> None: ...
    def add_item(self, dict: dict[Any, Any], key: object, value: object, absent: object) -> None: ...
    def add_field(self, owner: object, offset: int) -> None: ...
    def add_cell(self, cell: object, offset: int, name: str, value: object) -> None: ...
    def add_list(self, list: list[Any], values: list[Any], any: object) -> None: ...
    def add_attribute(self, object: object, name: str, value: object) -> None: ...
    def add_call(self, function: Callable[..., Any], args: tuple[Any, ...], result: object) -> None: ...
    def add_words(self, address: int, count: int, depth: int) -> None: ...
    def hold(self) -> bool: ...
