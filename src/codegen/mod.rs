//! CUDA C++ for the launches of a plan. It calls no driver, and no text of the user's enters it.
//!
//! Every kernel takes one argument: the latch's address, followed by the launch's own arguments.

mod attention;
mod chain;
mod conv;
mod fetch;
mod fused;
mod helper;
mod loops;
mod product;
mod rows;
mod scalar;
mod text;
mod tiling;
mod verdict;
mod whole;

use std::collections::HashSet;

pub(crate) use self::conv::direct_conv;
pub(crate) use self::helper::Helper;
use self::text::{Text, emit};
use crate::compile::{Plan, Target, Work};

/// What every kernel starts with.
pub(crate) const PRELUDE: &str = include_str!("prelude.cuh");

/// A kernel's source, and how to launch it.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// The name of the entry point.
    pub name: String,
    /// Everything after the prelude.
    pub code: String,
    pub blocks: usize,
    pub threads: usize,
    /// The bytes of dynamic shared memory.
    pub shared: usize,
    /// Whether it uses instructions that only this very architecture has, as `sm_90a` does.
    pub specific: bool,
}

impl Source {
    /// The text that NVRTC compiles.
    pub fn translation_unit(&self) -> String {
        format!("{PRELUDE}\n{}", self.code)
    }
}

/// Each distinct kernel of a plan, in order of first use. A plan for the CPU has none.
pub(crate) fn generate_all(plan: &Plan) -> Vec<(&Work, Source)> {
    let (Target::Sm(capability), mut seen) = (plan.target, HashSet::new()) else { return Vec::new() };
    let distinct = plan.launches.iter().map(|launch| &launch.work).filter(|&work| seen.insert(work));
    distinct.filter_map(|work| Some((work, generate(work, capability)?))).collect()
}

/// The kernel for `work`, unless a copy node or a library does it.
fn generate(work: &Work, capability: u32) -> Option<Source> {
    Some(match work {
        Work::Conv(conv) if conv.is_thin() => direct_conv(conv),
        Work::Conv(conv) => conv::in_bands(conv, conv.bands?),
        Work::Chains(chains) => chain::generate(chains),
        Work::Upload | Work::Matmul(_) | Work::Custom(_) | Work::Collective(_) => return None,
        Work::Declare => verdict::declare(),
        Work::Concur => verdict::concur(),
        Work::Put(put) => rows::put(*put),
        Work::Kernels { members, commits, reports } => fused::generate(members, *commits, *reports),
        Work::Attention(attend) => attention::generate(attend, capability),
        Work::SumParts { dtype, parts, count } => conv::sum_parts(*dtype, *parts, *count),
        Work::Cumsum { dtype, lanes } => whole::cumsum(*dtype, *lanes),
        Work::Sort(pass) => whole::sort(*pass),
        Work::ScatterAdd(scatter) => whole::scatter_add(scatter),
        Work::ScatterChunks(scatter) => whole::scatter_chunks(scatter),
        Work::Report => whole::report(),
    })
}

/// Adds the entry point, around `body`, to what `text` holds. It first waits for the launch that it overlaps.
fn finish(text: Text, name: String, args: usize, grid: [usize; 2], body: impl FnOnce(&mut Text)) -> Source {
    finish_with(text, name, args, grid, 0, |text| {
        emit!(text, "follow();");
        body(text);
    })
}

/// [`finish`] for a `body` that calls `follow` itself. Its registers have to leave room for `resident` blocks on a
/// multiprocessor, unless that is 0.
fn finish_with(
    mut text: Text,
    name: String,
    args: usize,
    [blocks, threads]: [usize; 2],
    resident: usize,
    body: impl FnOnce(&mut Text),
) -> Source {
    let resident = if resident > 0 { format!(", {resident}") } else { String::new() };
    emit!(text, "extern \"C\" __global__ void __launch_bounds__({threads}{resident})");
    text.block(format_args!("{name}(const __grid_constant__ Args<{args}> args)"), body);
    Source { name, code: text.into_string(), blocks, threads, shared: 0, specific: false }
}
