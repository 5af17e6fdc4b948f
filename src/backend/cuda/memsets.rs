//! Puts kernels in the place of the small memset nodes that a library's call has added to a graph.
//!
//! cuBLASLt clears a counter in front of many large products. The driver launches a graph of kernels in constant time, but
//! each memset node costs the host 2.4 µs at every launch.

use std::collections::HashSet;
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::driver::call;
use super::graph::{CudaGraph, Node};
use super::handles::Function;
use crate::base::Result;

/// The kernel has one block, so more elements are left to the driver.
const MOST_ELEMENTS: usize = 1 << 14;

/// Replaces the memsets among the nodes that lie behind `after` and end in `last`, which is kept up to date. It gives
/// their number.
///
/// # Safety
/// Those are the nodes of one capture into `graph`, and `fill` is that helper kernel, which outlives the graph.
pub(super) unsafe fn replace(
    graph: &mut CudaGraph,
    fill: &Function,
    after: &[Node],
    last: &mut [Node],
) -> Result<usize> {
    let mut seen: HashSet<_> = after.iter().copied().collect();
    let mut pending = last.to_vec();
    let mut replaced = 0;
    while let Some(node) = pending.pop() {
        if !seen.insert(node) {
            continue;
        }
        // SAFETY: every node here is the graph's. The kernel writes what the memset did, between the same nodes.
        unsafe {
            let earlier =
                neighbours(|list, data, count| call!(cuGraphNodeGetDependencies_v2(node, list, data, count)))?;
            pending.extend(&earlier);
            let Some(args) = fill_arguments(node)? else { continue };
            let later =
                neighbours(|list, data, count| call!(cuGraphNodeGetDependentNodes_v2(node, list, data, count)))?;
            let kernel = graph.add_kernel(fill, &args, &earlier)?;
            later.into_iter().try_for_each(|later| graph.add_edge(kernel, later))?;
            call!(cuGraphDestroyNode(node))?;
            seen.insert(kernel);
            replaced += 1;
            last.iter_mut().filter(|end| **end == node).for_each(|end| *end = kernel);
        }
    }
    Ok(replaced)
}

/// What one of the driver's calls lists. It refuses to list edges without room for their data.
fn neighbours(list: impl Fn(*mut Node, *mut sys::CUgraphEdgeData, &mut usize) -> Result<()>) -> Result<Vec<Node>> {
    let mut count = 0;
    list(null_mut(), null_mut(), &mut count)?;
    let plain = sys::CUgraphEdgeData { from_port: 0, to_port: 0, type_: 0, reserved: [0; 5] };
    let mut nodes = vec![null_mut(); count];
    let mut data = vec![plain; count];
    if count > 0 {
        list(nodes.as_mut_ptr(), data.as_mut_ptr(), &mut count)?;
    }
    Ok(nodes)
}

/// The arguments of the kernel that stands for `node`, if that is a small memset.
///
/// # Safety
/// `node` is alive.
unsafe fn fill_arguments(node: Node) -> Result<Option<[u64; 5]>> {
    let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
    let mut set = sys::CUDA_MEMSET_NODE_PARAMS { dst: 0, pitch: 0, value: 0, elementSize: 0, width: 0, height: 0 };
    // SAFETY: each call writes only what it is given.
    unsafe {
        call!(cuGraphNodeGetType(node, &mut kind))?;
        if kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET {
            call!(cuGraphMemsetNodeGetParams(node, &mut set))?;
        }
    }
    let args = [0, set.dst, set.width as u64, set.elementSize.into(), set.value.into()];
    Ok((set.height == 1 && set.width <= MOST_ELEMENTS).then_some(args))
}
