//! The kernels of a scatter, from `scatter.cuh` and `atomic_scatter.cuh`.

use super::{LaneTemplates, THREADS};
use crate::base::gcd;
use crate::codegen::entry::KernelSource;
use crate::compile::{AtomicPass, GpuSpec, ScatterForm, ScatterKernel, SortedScatterKernel, TakesArgs, VECTOR_BYTES};

/// The columns of a block that searches the indices, as in `scatter.cuh`.
const SEARCH_COLUMNS: usize = 128;
const WARP: usize = 32;
/// Threads share a sum only if each then has this many terms.
const MIN_TERMS: usize = 4;

pub(super) fn scatter(kernel: &ScatterKernel) -> KernelSource {
    let ScatterKernel { form, fold, dtype, lanes, size, shared_indices, compensated } = *kernel;
    let templates = LaneTemplates { text: include_str!("scatter.cuh"), args: kernel.signature() };
    let sizes = [fold as usize, lanes.outer, lanes.len, lanes.inner, size];
    let with = |flag: bool| [&sizes[..], &[flag.into()]].concat();
    let (function, numbers, threads) = match form {
        ScatterForm::Atomic(pass) => return atomic(kernel, pass),
        ScatterForm::Fill => ("scatter_fill", sizes.into(), kernel.results().div_ceil(4)),
        ScatterForm::Unique => ("scatter_unique", with(shared_indices), lanes.elements()),
        ScatterForm::Folding if shared_indices => {
            ("scatter_rows", sizes.into(), lanes.outer * size * lanes.inner.div_ceil(SEARCH_COLUMNS) * THREADS)
        }
        ScatterForm::Folding => ("scatter_lanes", with(compensated), lanes.points()),
    };
    templates.instantiate(function, dtype, &numbers, threads.div_ceil(THREADS))
}

fn atomic(kernel: &ScatterKernel, pass: AtomicPass) -> KernelSource {
    let ScatterKernel { fold, dtype, lanes, size, shared_indices, .. } = *kernel;
    let templates = LaneTemplates { text: include_str!("atomic_scatter.cuh"), args: kernel.signature() };
    let sizes = [fold as usize, lanes.outer, lanes.len, lanes.inner, size];
    let numbers = [&sizes[..], &[shared_indices.into(), kernel.replicas(), kernel.measures().into()]].concat();
    let (function, threads) = match pass {
        AtomicPass::Clear => ("scatter_clear", kernel.replicas() * kernel.results()),
        AtomicPass::Measure => ("scatter_measure", lanes.elements()),
        AtomicPass::Accumulate => ("scatter_accumulate", lanes.elements()),
        AtomicPass::Finish => ("scatter_finish", kernel.results()),
    };
    templates.instantiate(function, dtype, &numbers, threads.div_ceil(THREADS))
}

pub(super) fn sorted(kernel: &SortedScatterKernel, gpu: GpuSpec) -> KernelSource {
    let SortedScatterKernel { is_first, fold, dtype, lanes, source_rows, size, chunk } = *kernel;
    let templates = LaneTemplates { text: include_str!("scatter.cuh"), args: kernel.signature() };
    let vector = gcd(lanes.inner, VECTOR_BYTES / dtype.size());
    let (rows, terms) = if is_first { (lanes.len / chunk, chunk) } else { (size, lanes.len / size) };
    let sums = lanes.points() / vector * rows;
    // If the sums are too few to fill the GPU, several threads share each.
    let sharing = 1 << (gpu.latency_bound_elements() / sums.max(1)).min(terms / MIN_TERMS).clamp(1, WARP).ilog2();
    let numbers =
        [fold as usize, lanes.outer, lanes.len, lanes.inner / vector, source_rows, size, chunk, sharing, vector];
    let (function, searches) = if is_first { ("scatter_chunks", size + 1) } else { ("scatter_sorted", 0) };
    templates.instantiate(function, dtype, &numbers, (sums * sharing).max(searches).div_ceil(THREADS))
}
