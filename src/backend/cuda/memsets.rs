//! Replaces the small memset nodes that a library call has added to a graph with kernels.
//!
//! cuBLASLt clears a counter before many large GEMMs. The driver launches a graph of kernels in constant time, but each
//! memset node costs the host 2.4 µs at every launch.

use std::collections::HashSet;
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::driver::call;
use super::graph::{CudaGraph, CudaNode};
use super::handles::{CudaFunction, NO_LATCH, kernel_params};
use crate::base::Result;
use crate::codegen::FillArgs;

/// The fill kernel has one block, so larger memsets are left to the driver.
const MAX_ELEMENTS: usize = 1 << 14;

/// Replaces the small memsets that a capture has added after the nodes in `after`, and returns how many there were.
/// `final_nodes` are the capture's last nodes, and are updated if one of them is replaced.
///
/// # Safety
/// `after` and `final_nodes` delimit one capture into `graph`. `fill` is the `Helper::Fill` kernel, and outlives the
/// graph.
pub(super) unsafe fn replace(
    graph: &mut CudaGraph,
    fill: &CudaFunction,
    after: &[CudaNode],
    final_nodes: &mut [CudaNode],
) -> Result<usize> {
    let mut seen: HashSet<_> = after.iter().copied().collect();
    let mut pending = final_nodes.to_vec();
    let mut replaced = 0;
    while let Some(node) = pending.pop() {
        if !seen.insert(node) {
            continue;
        }
        // SAFETY: every node here is the graph's. The kernel writes what the memset did, between the same nodes.
        unsafe {
            let dependencies =
                neighbours(|list, data, count| call!(cuGraphNodeGetDependencies_v2(node, list, data, count)))?;
            pending.extend(&dependencies);
            let Some(args) = fill_arguments(node)? else { continue };
            let dependents =
                neighbours(|list, data, count| call!(cuGraphNodeGetDependentNodes_v2(node, list, data, count)))?;
            let kernel = graph.add_kernel(fill, &kernel_params(NO_LATCH, args), &dependencies)?;
            dependents.into_iter().try_for_each(|dependent| graph.add_edge(kernel, dependent))?;
            call!(cuGraphDestroyNode(node))?;
            seen.insert(kernel);
            replaced += 1;
            final_nodes.iter_mut().filter(|end| **end == node).for_each(|end| *end = kernel);
        }
    }
    Ok(replaced)
}

/// The nodes that a driver query lists. The driver refuses to list edges unless it gets room for their data too.
fn neighbours(
    query: impl Fn(*mut CudaNode, *mut sys::CUgraphEdgeData, &mut usize) -> Result<()>,
) -> Result<Vec<CudaNode>> {
    let mut count = 0;
    query(null_mut(), null_mut(), &mut count)?;
    let default_edge = sys::CUgraphEdgeData { from_port: 0, to_port: 0, type_: 0, reserved: [0; 5] };
    let mut nodes = vec![null_mut(); count];
    let mut data = vec![default_edge; count];
    if count > 0 {
        query(nodes.as_mut_ptr(), data.as_mut_ptr(), &mut count)?;
    }
    Ok(nodes)
}

/// The arguments of the fill kernel that replaces `node`, if the node is a small memset.
///
/// # Safety
/// `node` is alive.
unsafe fn fill_arguments(node: CudaNode) -> Result<Option<FillArgs>> {
    let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
    let mut params = sys::CUDA_MEMSET_NODE_PARAMS { dst: 0, pitch: 0, value: 0, elementSize: 0, width: 0, height: 0 };
    // SAFETY: each call writes only what it is given.
    unsafe {
        call!(cuGraphNodeGetType(node, &mut kind))?;
        if kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET {
            call!(cuGraphMemsetNodeGetParams(node, &mut params))?;
        }
    }
    let args = FillArgs {
        to: params.dst,
        count: params.width as u64,
        element_bytes: params.elementSize.into(),
        value: params.value.into(),
    };
    Ok((params.height == 1 && params.width <= MAX_ELEMENTS).then_some(args))
}
