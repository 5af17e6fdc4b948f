"""What the benchmarks in Python share: a process for each case, and the timing of a step.

A worker prepares its case, calls `wait_for_turn`, measures, and prints one JSON line.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Row = dict[str, Any]
# The arguments of `time_steps`, and a function that gives further figures afterwards.
Runner = tuple[Callable[[int], None], Callable[[], float], Callable[[], Row]]

_READY = "ready\n"


def run_workers(cases: Sequence[tuple[Row, list[str]]], jobs: int) -> Iterator[Row]:
    """A case is the keys that name it, and a script with its arguments. `jobs` of them prepare side by side."""
    for first in range(0, len(cases), jobs):
        group = cases[first : first + jobs]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [subprocess.Popen([sys.executable, *command], **pipes) for _, command in group]
        are_ready = [worker.stdout is not None and _READY in worker.stdout for worker in workers]
        for (name, _), worker, is_ready in zip(group, workers, are_ready, strict=True):
            output = worker.communicate("go\n" if is_ready else None)[0]
            row = name | (json.loads(output.splitlines()[-1]) if worker.returncode == 0 else {"failed": True})
            print(json.dumps(row), flush=True)
            yield row


def wait_for_turn() -> None:
    """Returns once no other worker uses the device or the host's cores."""
    print(_READY, end="", flush=True)
    sys.stdin.readline()


def time_steps(step: Callable[[int], None], finish: Callable[[], float]) -> Row:
    """`step(i)` queues one step, and `finish()` waits and gives the last loss."""

    def seconds_per_step(count: int) -> float:
        begin = time.perf_counter()
        for i in range(count):
            step(i)
        finish()
        return (time.perf_counter() - begin) / count

    def host_seconds(i: int) -> float:
        """The host then spins for one step's time, so that no call waits for the device or for room in a queue."""
        begin = time.perf_counter()
        step(i)
        taken = time.perf_counter() - begin
        while time.perf_counter() - begin < taken + 1e-6 * rounds[2]:
            pass
        return taken

    count = max(5, int(0.25 / seconds_per_step(10)))
    rounds = sorted(round(1e6 * seconds_per_step(count), 1) for _ in range(5))
    host = statistics.median(map(host_seconds, range(min(max(count, 15), 500))))
    row = {"step_us": rounds[2], "min_us": rounds[0], "max_us": rounds[4], "host_us": round(1e6 * host, 1)}
    return row | {"loss": round(finish(), 3)}
