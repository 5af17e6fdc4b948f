#!/usr/bin/env python3
"""Runs one training step of well-known models both ways: under `refrain.capture`, and as PyTorch at its best.

Each workload and side is a process of its own, and prints one JSON line. A table follows, on standard error.
It needs the package `refrain`, torchvision, timm and transformers.

  step_us         the median of five rounds of steps; min_us and max_us are the extremes
  host_us         the host's time in one call that need not wait for the device
  first_step_s    from the model on the host until a call has replayed; it depends on what the kernel caches hold
  peak_mib        device memory in the steady state, PyTorch's and Refrain's together
  launches        the kernels and copies of Refrain's plan; pytorch_nodes of them are PyTorch's own kernels
  graph_launches  Refrain's graph launches in one call
  loss            the last; the sides take different numbers of steps
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "peers"))

from harness import Row, run_workers  # noqa: E402

SIDES = ("refrain", "torch-best", "torch-eager")
COLUMNS = ("step_us", "host_us", "first_step_s", "peak_mib", "launches", "pytorch_nodes", "graph_launches", "loss")


def table(rows: list[Row]) -> str:
    """In Markdown. `speedup` is the step time of `torch-best` over that of the row."""
    best = {row["workload"]: row.get("step_us") for row in rows if row["mode"] == "torch-best"}
    lines = [["workload", "side", "speedup", *COLUMNS], ["---"] * (3 + len(COLUMNS))]
    for row in sorted(rows, key=lambda row: row["workload"]):
        peer = best.get(row["workload"])
        speedup = "failed" if row.get("failed") else f"{peer / row['step_us']:.2f}" if peer else ""
        lines.append(
            [row["workload"], row["mode"], speedup, *(f"{row[key]:,}" if key in row else "" for key in COLUMNS)]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="names from catalog.py; by default all")
    parser.add_argument("--side", action="append", choices=SIDES, help="repeatable; by default the first two")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="processes that load side by side. Peers also compile then, which lengthens their first_step_s",
    )
    parser.add_argument("--channels-last", action="store_true", help="give Refrain the peer's layout of images too")
    for option in ("dump", "profile"):
        about = f"write each {option} there, with the workload's name for {{}}; repeatable"
        parser.add_argument(f"--{option}", action="append", default=[], metavar="PATH", help=about)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs has to be 1 or more")

    # These take seconds to import, which `--help` should not.
    from catalog import ZOO
    from sides import measure

    if args.worker:
        return print(json.dumps(measure(args.worker[0], args.worker[1], args)))
    if unknown := [name for name in args.workloads if name not in ZOO]:
        parser.error(f"there is no workload {unknown[0]}; choose from {', '.join(ZOO)}")
    rows: list[Row] = []
    for side in args.side or SIDES[:2]:
        names = args.workloads or ZOO
        cases = [({"workload": name, "mode": side}, [*sys.argv, "--worker", name, side]) for name in names]
        rows += run_workers(cases, args.jobs)
    print(table(rows), file=sys.stderr)
    sys.exit(any(row.get("failed") for row in rows))


if __name__ == "__main__":
    main()
