"""What dumps and errors call an op. They put "gradient of" before the name of each op of the backward pass."""

import functools
import re

from ._tape import Call

_MOST_CHARACTERS = 100


def label_of(call: Call) -> str:
    if call.op in ("recorded", "vjp"):
        return str(call.args.get("cell") or call.args["op"])
    if call.op == "collective":
        return str(call.args["kind"])
    if call.place.node:
        return forward_op_of(call.place.node)
    return op_label(call.args["number"].op if call.op == "fallback" else call.op)


@functools.cache
def op_label(op: str) -> str:
    """From `aten._fft_r2c.default` or `native_layer_norm`, a word that a `.rfn` file can hold."""
    name = op.split(".")[1] if "." in op else op
    name = re.sub(r"^_*(native_)?|_forward$", "", re.sub(r"\W", "_", name, flags=re.ASCII))[:_MOST_CHARACTERS]
    return f"op_{name}" if name in ("", "gradient", "recomputed") else name


@functools.cache
def forward_op_of(node: str) -> str:
    """From the name of a node of autograd's, such as `NativeLayerNormBackward0`."""
    name = re.sub(r"Backward\d*$", "", node.rpartition("::")[2])
    known = {"AccumulateGrad": "leaf", "CopyBackwards": "copy", "CopySlices": "view", "_Recorded": "layer"}
    return known.get(name) or op_label(re.sub(r"(?<=[a-zA-Z])(?=[A-Z][a-z])", "_", name).lower())
