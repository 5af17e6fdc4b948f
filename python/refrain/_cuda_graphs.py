"""Captures PyTorch's kernels into a CUDA graph that can be a child of Refrain's, or fails and leaves no trace."""

import contextlib
import ctypes
import warnings
from collections.abc import Callable

import torch

# `CU_GRAPH_NODE_TYPE_MEM_ALLOC` and `CU_GRAPH_NODE_TYPE_MEM_FREE`.
_MEMORY_NODES = (10, 11)

# The allocator of pinned memory goes on referring to a graph whose capture has failed.
_failed: list[torch.cuda.CUDAGraph] = []


def captured(run: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """`stream` is the current one. It raises a `RuntimeError` if `run` cannot be captured."""
    run()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # A wait for the device is the usual cause, and a dry run gives it a clear message.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        stream.synchronize()
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        pool = torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            run()
        finally:
            _end_capture(graph, pool, stream.device)
    if _allocates(graph):
        raise RuntimeError("it allocates memory on its stream")
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch 2.11 leaves its allocator and its generator in the capture. Only one that ends well frees the latter.
        _failed.append(graph)
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise


def _allocates(graph: torch.cuda.CUDAGraph) -> bool:
    driver = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    count = ctypes.c_size_t()
    driver.cuGraphGetNodes(handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    driver.cuGraphGetNodes(handle, nodes, ctypes.byref(count))

    def kind_of(node: int | None) -> int:
        kind = ctypes.c_int()
        driver.cuGraphNodeGetType(ctypes.c_void_p(node), ctypes.byref(kind))
        return kind.value

    return any(kind_of(node) in _MEMORY_NODES for node in nodes)
