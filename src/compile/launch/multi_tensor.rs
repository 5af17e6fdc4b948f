//! The `multi-tensor` pass: packs launches that do the same to many tensors into one.
//!
//! **Casts of variables** to 16 bits run together at the start. A step has these if its weights are PyTorch's, which can
//! have no rounded copies. Apart, each would be a branch of the graph, and would cost the matmul that reads it its PDL edge.
//!
//! **Reductions** that one launch waits for, such as the squares of all gradients before their norm, run just before that
//! launch. A reduction is put off until then only if that keeps next to no memory alive, which holds for gradients, since
//! the optimizer reads them later anyway. A long reduction has several stages, so this repeats: each round packs the stage
//! before the one that the last round packed.
//!
//! **Sums of columns** that a row kernel, a GEMM or attention has begun are finished together, once one is needed or they hold much memory.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::assemble::pack;
use crate::base::DType;
use crate::compile::{Buffer, Destination, GpuSpec, Launch, Region, Space, Work};
use crate::graph::{Dag, NodeId, Op, Round};

/// Fewer do as well on branches of the graph, or in a launch of horizontal fusion.
const MIN_MEMBERS: usize = 8;
/// More stages than any reduction is split into.
const MAX_ROUNDS: usize = 4;

pub(in crate::compile) fn pack_casts(dag: &Dag, launches: Vec<Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let rounds_variable = |id: NodeId| {
        let source = dag.through_views(id).last().unwrap_or(id);
        dag[source].op == Op::Cast
            && matches!(dag[dag.operand(source)].op, Op::Read(_))
            && matches!(dag[id].dtype, DType::BF16 | DType::F16)
            && dag[id].count() <= dag[source].count()
    };
    let is_cast = |launch: &Launch<Buffer>| {
        matches!(&launch.work, Work::Fused(kernels) if kernels.as_single().is_some())
            && launch.guard.is_empty()
            && !launch.results.is_empty()
            && launch.round(dag) == Round::NONE
            && launch.results.iter().all(|(result, _)| {
                matches!(result.to, Destination::Realized | Destination::ConcatSlice { .. })
                    && rounds_variable(result.node)
            })
            && launch
                .regions()
                .all(|region| region.written || matches!(region.space, Buffer::Fixed(Space::Variable(_))))
    };
    let (casts, others): (Vec<_>, Vec<_>) = launches.into_iter().partition(is_cast);
    pack(casts).into_iter().chain(others).collect()
}

pub(in crate::compile) fn pack_column_sums(launches: Vec<Launch<Buffer>>, gpu: GpuSpec) -> Vec<Launch<Buffer>> {
    let mut partial_sums = HashSet::new();
    let mut waiting: Vec<Launch<Buffer>> = Vec::new();
    let mut ordered = Vec::new();
    for launch in launches {
        let regions = || waiting.iter().flat_map(Launch::regions);
        let conflicts =
            |own: &Region<_>| regions().any(|other| own.space == other.space && (own.written || other.written));
        if launch.regions().any(conflicts)
            || regions().map(|region| region.bytes.len()).sum::<usize>() > gpu.negligible_bytes()
        {
            ordered.extend(pack(waiting.drain(..)));
        }
        let hosted = launch.results.iter().filter(|(result, _)| result.to == Destination::ColumnSums);
        partial_sums.extend(hosted.map(|(result, _)| Buffer::Node(result.node)));
        let is_last_stage = has_template(&launch, "column")
            && launch.guard.is_empty()
            && launch.regions().all(|region| region.written || partial_sums.contains(&region.space));
        if is_last_stage { &mut waiting } else { &mut ordered }.push(launch);
    }
    ordered.extend(pack(waiting));
    ordered
}

/// `commit_reads` are the buffers that the updates of variables read after all of `launches`.
pub(in crate::compile) fn pack_reductions(
    mut launches: Vec<Launch<Buffer>>,
    commit_reads: &[Buffer],
    gpu: GpuSpec,
) -> Vec<Launch<Buffer>> {
    for _ in 0..MAX_ROUNDS {
        let packs = choose(&launches, commit_reads, gpu);
        if packs.is_empty() {
            break;
        }
        let mut left: Vec<_> = launches.into_iter().map(Some).collect();
        let take = |members: Vec<usize>| pack(members.into_iter().filter_map(|number| left[number].take()));
        let mut packed: HashMap<_, _> = packs.keys().copied().zip(packs.values().cloned().map(take)).collect();
        let in_order = left.into_iter().enumerate();
        launches = in_order.flat_map(|(number, own)| packed.remove(&number).into_iter().flatten().chain(own)).collect();
    }
    launches
}

/// For some launches, the reductions to pack in front of each.
fn choose(launches: &[Launch<Buffer>], commit_reads: &[Buffer], gpu: GpuSpec) -> BTreeMap<usize, Vec<usize>> {
    // For each buffer, what the launches after the current one do with it.
    let mut next_reads = HashMap::<Buffer, usize>::new();
    let mut last_reads: HashMap<_, _> = commit_reads.iter().map(|&buffer| (buffer, launches.len())).collect();
    let mut written_later = HashSet::new();
    let mut prolonged = HashMap::<usize, usize>::new();
    let mut packs = BTreeMap::<usize, Vec<usize>>::new();
    for (number, launch) in launches.iter().enumerate().rev() {
        let (written, read): (Vec<&Region<_>>, Vec<_>) = launch.regions().partition(|region| region.written);
        let user = written.iter().filter_map(|region| next_reads.get(&region.space).copied()).min();
        if let Some(user) = user.filter(|&user| has_template(launch, "row") && launches[user].guard == launch.guard)
            && !read.iter().any(|region| written_later.contains(&region.space))
        {
            let dies_sooner = |region: &&&Region<_>| {
                !matches!(region.space, Buffer::Fixed(_))
                    && last_reads.get(&region.space).is_none_or(|&last| last < user)
            };
            let bytes: usize = read.iter().filter(dies_sooner).map(|region| region.bytes.len()).sum();
            let total = prolonged.entry(user).or_default();
            if *total + bytes <= gpu.negligible_bytes() {
                *total += bytes;
                packs.entry(user).or_default().push(number);
            }
        }
        let overwrites = launch.results.iter().any(|(result, _)| matches!(result.to, Destination::Slice { .. }));
        for region in launch.regions() {
            if !region.written || overwrites {
                next_reads.insert(region.space, number);
                last_reads.entry(region.space).or_insert(number);
            }
            written_later.extend(region.written.then_some(region.space));
        }
    }
    packs.retain(|_, members| members.len() >= MIN_MEMBERS);
    packs.values_mut().for_each(|members| members.reverse());
    packs
}

fn has_template(launch: &Launch<Buffer>, template: &str) -> bool {
    matches!(&launch.work, Work::Fused(kernels) if kernels.as_single().is_some_and(|kernel| kernel.template() == template))
}
