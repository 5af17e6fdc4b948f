//! The kernels of ops that are not fused. Each instantiates a template from `whole.cuh`.

use super::scalar::type_name;
use super::text::{Text, emit};
use super::{Source, finish};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Scatter, SortPass, VECTOR_BYTES, gcd};

const TEMPLATES: &str = include_str!("whole.cuh");
/// These two match `whole.cuh`.
const THREADS: usize = 256;
const SCATTER_COLUMNS: usize = 128;

fn instantiate(template: &str, dtype: DType, sizes: &[usize], args: usize, blocks: usize) -> Source {
    let mut text = Text::default();
    emit!(text, "{TEMPLATES}");
    let sizes: String = sizes.iter().map(|size| format!(", {size}")).collect();
    finish(text, template.to_owned(), args, [blocks, THREADS], |text| {
        emit!(text, "whole::{template}<{}{sizes}>(args.at);", type_name(dtype));
    })
}

pub(super) fn cumsum(dtype: DType, lanes: Lanes) -> Source {
    let sizes = [lanes.outer, lanes.len, lanes.inner];
    // A block for each lane pays once a lane is long, and lanes are contiguous or few.
    if lanes.len > 64 && (lanes.inner == 1 || lanes.points() < 1024) {
        instantiate("cumsum_by_block", dtype, &sizes, 2, lanes.points())
    } else {
        instantiate("cumsum_by_thread", dtype, &sizes, 2, lanes.points().div_ceil(THREADS))
    }
}

pub(super) fn sort(pass: SortPass) -> Source {
    let SortPass { dtype, lanes, descending, from, to, kept } = pass;
    let sizes = [lanes.outer, lanes.len, lanes.inner, from, to, kept, descending.into()];
    instantiate(
        "sort_pass",
        dtype,
        &sizes,
        if from == 1 { 2 } else { 3 },
        pass.runs_of(from).elements().div_ceil(THREADS),
    )
}

pub(super) fn scatter_add(scatter: &Scatter) -> Source {
    let Scatter { dtype, lanes, size, shared, chunk } = *scatter;
    let sizes = [lanes.outer, lanes.len, lanes.inner, size];
    match chunk {
        Some(chunk) => {
            let sizes = sorted_sizes(scatter, chunk);
            let threads = lanes.points() / run(scatter) * size;
            instantiate("scatter_add_sorted", dtype, &sizes, 6, threads.div_ceil(THREADS))
        }
        None if shared => instantiate(
            "scatter_add_rows",
            dtype,
            &sizes,
            3,
            lanes.outer * size * lanes.inner.div_ceil(SCATTER_COLUMNS),
        ),
        None => instantiate("scatter_add_lanes", dtype, &sizes, 3, lanes.points().div_ceil(THREADS)),
    }
}

pub(super) fn scatter_chunks(scatter: &Scatter) -> Source {
    let lanes = scatter.lanes;
    let chunk = scatter.chunk.expect("it is sorted");
    let threads = (lanes.points() / run(scatter) * (lanes.len / chunk)).max(scatter.size + 1);
    instantiate("scatter_chunks", scatter.dtype, &sorted_sizes(scatter, chunk), 5, threads.div_ceil(THREADS))
}

/// The columns that a thread of a sorted scatter takes.
fn run(scatter: &Scatter) -> usize {
    gcd(scatter.lanes.inner as i64, (VECTOR_BYTES / scatter.dtype.size()) as i64) as usize
}

fn sorted_sizes(scatter: &Scatter, chunk: usize) -> [usize; 6] {
    [scatter.lanes.outer, scatter.lanes.len, scatter.lanes.inner / run(scatter), scatter.size, chunk, run(scatter)]
}

pub(super) fn report() -> Source {
    finish(Text::default(), "report".to_owned(), 1, [1, 1], |text| {
        emit!(text, "publish(args.latch, (u64*)args.at[0]);")
    })
}
