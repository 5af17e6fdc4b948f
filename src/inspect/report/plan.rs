//! The report of a plan: a node for each launch.

use std::collections::{HashMap, HashSet};

use super::{
    KernelReport, LaunchReport, RecomputationCost, Report, ReportNode, Summary, TripLaunch, UserCall, VERSION,
    launch_title, memory, pass, reasons, scope,
};
use crate::codegen;
use crate::compile::{Destination, Launch, Machine, Plan, Work};
use crate::graph::{Cost, Op, Origin, Phase};

impl Report {
    pub fn of_plan(plan: &Plan, source_lines: bool) -> Self {
        let sources = kernel_sources(plan);
        let numbers: HashMap<_, _> = sources.iter().enumerate().map(|(number, (work, _))| (*work, number)).collect();
        let critical: HashSet<_> = plan.critical_path(|_| 1).into_iter().collect();
        let writers = memory::writers(plan);
        let nodes = plan.launches.iter().enumerate().map(|(id, launch)| {
            let ops = ops(plan, launch);
            let (kind, title) = launch_title(launch);
            let origin = main_origin(launch, &ops);
            let [conditions, reads, writes] = memory::accesses(plan, launch);
            let Cost { bytes, flops } = launch.cost();
            let stops = reasons::stops(plan, id, &writers);
            let kernel = numbers.get(&launch.work).copied();
            ReportNode {
                id,
                kind,
                title,
                scope: origin.map(scope).unwrap_or_default(),
                pass: if launch.reads_latch() {
                    "effect"
                } else if launch.is_repeat {
                    "recomputed"
                } else {
                    origin.map_or("input", pass)
                },
                calls: calls(&ops, source_lines),
                after: reasons::edges(plan, id),
                given: None,
                launch: Some(LaunchReport {
                    critical: critical.contains(&id),
                    conditions,
                    reads,
                    writes,
                    stops,
                    fused_by: super::title::fusing_passes(&launch.work),
                    kernel,
                    trip: trip(launch, &numbers),
                    bytes: bytes.try_into().unwrap_or(u64::MAX),
                    flops: flops.try_into().unwrap_or(u64::MAX),
                    time: None,
                }),
            }
        });
        let nodes = nodes.collect();
        let blocks = memory::blocks(plan);
        let works = plan.launches.iter().map(|launch| &launch.work);
        let generated = works.clone().filter(|&work| *work != Work::Upload && !work.has_matmul());
        let summary = Summary {
            target: plan.machine.target().to_string(),
            ops: plan.trace.dag.len(),
            launches: plan.launches.len(),
            critical_path: critical.len(),
            kernels: generated.clone().count(),
            distinct_kernels: generated.collect::<HashSet<_>>().len(),
            products: works.filter(|work| work.has_matmul()).count(),
            workspace_bytes: plan.workspace_bytes,
            peak_live_bytes: memory::peak_live_bytes(&blocks, plan.launches.len()),
            variable_bytes: plan
                .trace
                .variables
                .iter()
                .fold(0, |sum, variable| variable.port.bytes().saturating_add(sum)),
            constant_bytes: plan.constant_bytes,
            arena_bytes: plan.frame.host_bytes,
            frame_bytes: plan.frame.device_bytes,
            recomputation: recomputation(plan),
        };
        let kernels = sources.into_iter().map(|(_, source)| KernelReport {
            name: source.name,
            blocks: source.blocks,
            threads: source.threads,
            source: source.code,
            generators: source.generators,
        });
        Self {
            version: VERSION,
            stage: "plan",
            summary: Some(summary),
            nodes,
            kernels: kernels.collect(),
            prelude: if plan.machine == Machine::Cpu { "" } else { codegen::PRELUDE },
            memory: blocks,
            arena: memory::arena_entries(plan),
            ..Self::default()
        }
    }
}

/// Those of the plan, and then those of its loops' trips.
fn kernel_sources(plan: &Plan) -> Vec<(&Work, codegen::KernelSource)> {
    let loops = plan.launches.iter().filter_map(|launch| launch.work.as_loop());
    let all = codegen::generate_all(plan).into_iter().chain(loops.flat_map(|planned| kernel_sources(&planned.trip)));
    let mut seen = HashSet::new();
    all.filter(|&(work, _)| seen.insert(work)).collect()
}

fn trip(launch: &Launch, kernels: &HashMap<&Work, usize>) -> Vec<TripLaunch> {
    let mut lines = Vec::new();
    for own in launch.work.as_loop().iter().flat_map(|planned| &planned.trip.launches) {
        lines.push(TripLaunch { title: launch_title(own).1, kernel: kernels.get(&own.work).copied() });
        lines.extend(
            trip(own, kernels).into_iter().map(|line| TripLaunch { title: format!("  {}", line.title), ..line }),
        );
    }
    lines
}

fn recomputation(plan: &Plan) -> Option<RecomputationCost> {
    let of_kind = |is_repeat: bool| plan.launches.iter().filter(move |launch| launch.is_repeat == is_repeat);
    let [repeats, others] =
        [true, false].map(|is_repeat| of_kind(is_repeat).map(|launch| plan.machine.launch_ns(launch)).sum::<usize>());
    (repeats > 0)
        .then(|| RecomputationCost { launches: of_kind(true).count(), added_share: repeats as f64 / others as f64 })
}

/// The origin and the name of each op that does work. A launch that only copies has those of what it copies.
fn ops<'a>(plan: &'a Plan, launch: &Launch) -> Vec<(&'a Origin, &'static str)> {
    let dag = &plan.trace.dag;
    let working =
        launch.nodes.iter().map(|&id| &dag[id]).filter(|node| !matches!(node.op, Op::Literal(_) | Op::View(_)));
    let mut ops: Vec<_> =
        working.map(|node| (&node.origin, if node.op == Op::Materialize { "copy" } else { node.op.name() })).collect();
    for (result, _) in &launch.results {
        match result.to {
            Destination::Check(number) => ops.push((&plan.trace.checks[number].origin, "check")),
            _ if launch.nodes.binary_search(&result.node).is_err()
                || matches!(dag[result.node].op, Op::Literal(_) | Op::View(_)) =>
            {
                ops.push((&dag[result.node].origin, "copy"));
            }
            _ => {}
        }
    }
    ops
}

fn calls(ops: &[(&Origin, &'static str)], source_lines: bool) -> Vec<UserCall> {
    let mut calls = Vec::<UserCall>::new();
    let mut indices = HashMap::new();
    for &(origin, op) in ops {
        let index = *indices.entry(UserCall::new(origin, source_lines)).or_insert_with_key(|call| {
            calls.push(call.clone());
            calls.len() - 1
        });
        let ops = &mut calls[index].ops;
        ops.extend((!ops.contains(&op)).then_some(op));
    }
    calls
}

/// The origin that represents a launch: that of its first matmul, or else one from the scope with the most ops. Forward
/// ops in a backward kernel are only recomputed for it, so they do not count.
fn main_origin<'a>(launch: &Launch, ops: &[(&'a Origin, &str)]) -> Option<&'a Origin> {
    if let Some(&(origin, _)) = ops.iter().find(|(_, name)| *name == "matmul") {
        return Some(origin);
    }
    let mut counts = HashMap::new();
    ops.iter()
        .for_each(|(origin, _)| *counts.entry((&origin.scope, origin.phase == Phase::Backward)).or_insert(0) += 1);
    let weight = |origin: &&Origin| {
        (
            origin.phase == Phase::Backward && !launch.reads_latch(),
            counts[&(&origin.scope, origin.phase == Phase::Backward)],
        )
    };
    // A forward launch may write its result straight into a concat of the backward pass.
    ops.iter().max_by_key(|&&(origin, name)| (name != "concat", weight(&origin))).map(|&(origin, _)| origin)
}
