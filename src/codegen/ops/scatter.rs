//! The kernels of a scatter, from `scatter.cuh`.

use super::{LaneTemplates, THREADS};
use crate::base::gcd;
use crate::codegen::entry::KernelSource;
use crate::compile::{ScatterChunks, ScatterKernel, TakesArgs, VECTOR_BYTES};

/// The columns of a block that searches the indices, as in `scatter.cuh`.
const SEARCH_COLUMNS: usize = 128;

pub(super) fn scatter(kernel: &ScatterKernel) -> KernelSource {
    let ScatterKernel { fold, dtype, lanes, size, shared_indices, compensated, chunk } = *kernel;
    let templates = LaneTemplates { text: include_str!("scatter.cuh"), args: kernel.signature() };
    let sizes = [fold as usize, lanes.outer, lanes.len, lanes.inner, size];
    match chunk {
        Some(chunk) => {
            let threads = lanes.points() / vector(kernel) * size;
            templates.instantiate("scatter_sorted", dtype, &sorted_sizes(kernel, chunk), threads.div_ceil(THREADS))
        }
        None if shared_indices => {
            let blocks = lanes.outer * size * lanes.inner.div_ceil(SEARCH_COLUMNS);
            templates.instantiate("scatter_rows", dtype, &sizes, blocks)
        }
        None => {
            let numbers = [&sizes[..], &[compensated.into()]].concat();
            templates.instantiate("scatter_lanes", dtype, &numbers, lanes.points().div_ceil(THREADS))
        }
    }
}

pub(super) fn chunks(chunks @ ScatterChunks(kernel): &ScatterChunks) -> KernelSource {
    let ScatterKernel { dtype, lanes, size, chunk, .. } = *kernel;
    let chunk = chunk.expect("only a sorted scatter has chunks");
    let templates = LaneTemplates { text: include_str!("scatter.cuh"), args: chunks.signature() };
    let threads = (lanes.points() / vector(kernel) * (lanes.len / chunk)).max(size + 1);
    templates.instantiate("scatter_chunks", dtype, &sorted_sizes(kernel, chunk), threads.div_ceil(THREADS))
}

/// The columns that a thread of a sorted scatter takes.
fn vector(kernel: &ScatterKernel) -> usize {
    gcd(kernel.lanes.inner, VECTOR_BYTES / kernel.dtype.size())
}

fn sorted_sizes(kernel: &ScatterKernel, chunk: usize) -> [usize; 7] {
    let lanes = kernel.lanes;
    [kernel.fold as usize, lanes.outer, lanes.len, lanes.inner / vector(kernel), kernel.size, chunk, vector(kernel)]
}
