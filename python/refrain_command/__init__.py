"""The `refrain` command. It loads the native module alone, since importing the package imports PyTorch."""

import importlib.machinery
import importlib.util
import signal
import sys


def main() -> int:
    package = importlib.util.find_spec("refrain")
    assert package is not None, "the wheel holds both packages"
    spec = importlib.machinery.PathFinder.find_spec("refrain._native", package.submodule_search_locations)
    assert spec is not None and spec.loader is not None, "the wheel holds the native module"
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    # Python's own handler would wait for the command to end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return int(native.run_command(["refrain", *sys.argv[1:]]))
