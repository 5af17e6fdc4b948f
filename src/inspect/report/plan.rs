//! The report of a plan: a node for each launch.

use std::collections::{HashMap, HashSet};

use super::{Call, Kernel, Launch as Details, Node, Report, Summary, VERSION, cost, memory, pass, reasons, scope};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::codegen;
use crate::compile::{Attend, Chain, Launch, Plan, Product, Results, Sink, Target, Work};
use crate::graph::{Op, Origin};

impl Report {
    pub fn of_plan(plan: &Plan, source_lines: bool) -> Self {
        let sources = codegen::generate_all(plan);
        let numbers: HashMap<_, _> = sources.iter().enumerate().map(|(number, (work, _))| (*work, number)).collect();
        let critical: HashSet<_> = plan.critical_path(|_| 1).into_iter().collect();
        let writers = memory::writers(plan);
        let nodes = plan.launches.iter().enumerate().map(|(id, launch)| {
            let ops = ops(plan, launch);
            let (kind, title) = headline(launch);
            let origin = main_origin(launch, &ops);
            let [conditions, reads, writes] = memory::accesses(plan, launch);
            let (bytes, flops) = cost::of(launch);
            let stops = reasons::stops(plan, id, &writers);
            let kernel = numbers.get(&launch.work).copied();
            Node {
                id,
                kind,
                title,
                scope: origin.map(scope).unwrap_or_default(),
                pass: if launch.reads_latch() { "effect" } else { origin.map_or("input", pass) },
                calls: calls(&ops, source_lines),
                after: reasons::edges(plan, id),
                given: None,
                launch: Some(Details {
                    critical: critical.contains(&id),
                    conditions,
                    reads,
                    writes,
                    stops,
                    kernel,
                    bytes,
                    flops,
                    time: None,
                }),
            }
        });
        let nodes = nodes.collect();
        let blocks = memory::blocks(plan);
        let works = plan.launches.iter().map(|launch| &launch.work);
        let generated = works.clone().filter(|&work| *work != Work::Upload && !work.has_product());
        let summary = Summary {
            target: plan.target.to_string(),
            ops: plan.trace.dag.len(),
            launches: plan.launches.len(),
            critical_path: critical.len(),
            kernels: generated.clone().count(),
            distinct_kernels: generated.collect::<HashSet<_>>().len(),
            products: works.filter(|work| work.has_product()).count(),
            workspace_bytes: plan.workspace_bytes,
            peak_live_bytes: memory::peak(&blocks, plan.launches.len()),
            variable_bytes: plan
                .trace
                .variables
                .iter()
                .fold(0, |sum, variable| variable.port.bytes().saturating_add(sum)),
            constant_bytes: plan.constant_bytes,
            arena_bytes: plan.frame.host_bytes,
            frame_bytes: plan.frame.device_bytes,
        };
        let kernels = sources.into_iter().map(|(_, source)| Kernel {
            name: source.name,
            blocks: source.blocks,
            threads: source.threads,
            source: source.code,
        });
        Self {
            version: VERSION,
            stage: "plan",
            summary: Some(summary),
            nodes,
            kernels: kernels.collect(),
            prelude: if plan.target == Target::Cpu { "" } else { codegen::PRELUDE },
            memory: blocks,
            arena: memory::slots(plan),
            ..Self::default()
        }
    }
}

pub(super) fn extent(Lanes { outer, len, inner }: Lanes) -> String {
    match (len, inner) {
        (1, _) => format!("{}", outer * inner),
        (_, 1) => format!("{outer} x {len}"),
        _ => format!("{outer} x {len} x {inner}"),
    }
}

fn precision(dtype: DType, tf32: bool) -> String {
    if tf32 { "tf32".to_owned() } else { dtype.to_string() }
}

/// The words that apply, each after a comma.
fn listed<const N: usize>(words: [(bool, &str); N]) -> String {
    words.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, word)| [", ", word]).collect()
}

fn multiplied(&Product { dtype, tf32, batch, m, n, k, bias, addend, results, .. }: &Product) -> String {
    let batch = if batch > 1 { format!("{batch} of ") } else { String::new() };
    let gelu = matches!(results, Results::Gelu | Results::GeluAndSum);
    let sums = results == Results::SumAndRowSums;
    let epilogue = listed([(bias, "bias"), (addend, "addend"), (gelu, "gelu"), (sums, "row sums")]);
    format!("{} {batch}{m} x {k} x {n}{epilogue}", precision(dtype, tf32))
}

fn chained(chain: &Chain) -> (&'static str, String) {
    let later = chain.stages[1..].iter().map(|stage| format!(", then {} {}", stage.template(), extent(stage.lanes)));
    let (kind, first) = match (&chain.product, &chain.stages[0]) {
        (Some(tiled), _) => ("matmul", multiplied(&tiled.product) + ", generated"),
        (None, first) => (first.template(), extent(first.lanes)),
    };
    (kind, first + &later.collect::<String>())
}

/// The kind of a launch, and that with its sizes.
fn headline(launch: &Launch) -> (&'static str, String) {
    let (kind, sizes) = match &launch.work {
        Work::Upload => {
            ("upload", format!("{} bytes", launch.regions().map(|region| region.bytes.len()).max().unwrap_or(0)))
        }
        Work::Report => ("report", "the latch".to_owned()),
        Work::Collective(exchange) => {
            let how = exchange.op.reduction().map_or(String::new(), |how| format!("by {} of ", how.name()));
            let tensors =
                if exchange.parts.len() > 1 { format!(" in {} tensors", exchange.parts.len()) } else { String::new() };
            (exchange.op.name(), format!("{how}{} bytes{tensors}", exchange.bytes()))
        }
        Work::Declare => ("report", "the latch to the other ranks".to_owned()),
        Work::Concur => ("report", "the other ranks to the latch".to_owned()),
        Work::Custom(op) => ("custom", format!("{:?}", op.name)),
        Work::Put(put) => ("commit", format!("{} rows of {} bytes into a table", put.count, put.row_bytes)),
        Work::Cumsum { lanes, .. } => ("cumsum", extent(*lanes)),
        Work::Sort(pass) => ("sort", format!("{} into runs of {}", extent(pass.lanes), pass.to)),
        Work::ScatterAdd(scatter) => ("scatter_add", format!("{} into {}", extent(scatter.lanes), scatter.size)),
        Work::ScatterChunks(scatter) => ("scatter_add", format!("chunks of {}", extent(scatter.lanes))),
        Work::Matmul(product) => ("matmul", multiplied(product)),
        Work::Chains(chains) => {
            let (kind, first) = chained(&chains[0]);
            let others = chains[1..].iter().map(chained).map(|(kind, sizes)| format!("; {kind} {sizes}"));
            (kind, first + &others.collect::<String>())
        }
        Work::Attention(attend) => {
            let Attend { dtype, tf32, batch, heads, queries, keys, key_size, .. } = **attend;
            let pass = ["", "dq ", "dk dv "][attend.pass as usize];
            let options =
                listed([(attend.causal, "causal"), (attend.mask.is_some(), "mask"), (attend.dropout, "dropout")]);
            (
                "attention",
                format!(
                    "{pass}{} {} of {queries} x {key_size} x {keys}{options}",
                    precision(dtype, tf32),
                    batch * heads
                ),
            )
        }
        Work::Conv(conv) => {
            let part = ["dx ", "dw ", ""][conv.op.part as usize];
            let dtype = precision(conv.dtype, conv.tf32 && !conv.is_thin());
            (
                "conv",
                format!(
                    "{part}{dtype} {:?} by {:?}{}",
                    conv.input,
                    conv.weight,
                    listed([(conv.bands.is_some(), "generated")])
                ),
            )
        }
        Work::SumParts { parts, count, .. } => ("conv", format!("sum of {parts} x {count}")),
        Work::Kernels { members, commits, .. } => match (&members[..], commits) {
            ([kernel], false) => (kernel.template(), extent(kernel.lanes)),
            ([kernel], true) => ("commit", format!("map {}", extent(kernel.lanes))),
            _ => {
                let elements = members.iter().map(|kernel| kernel.lanes.points()).sum::<usize>();
                (if *commits { "commit" } else { "pack" }, format!("{} maps of {elements} elements", members.len()))
            }
        },
    };
    (kind, format!("{kind} {sizes}{}", if launch.checks.is_empty() { "" } else { ", with checks" }))
}

/// The origin and the name of each op that does work. A launch that only copies has those of what it copies.
fn ops<'a>(plan: &'a Plan, launch: &Launch) -> Vec<(&'a Origin, &'static str)> {
    let dag = &plan.trace.dag;
    let working =
        launch.nodes.iter().map(|&id| &dag[id]).filter(|node| !matches!(node.op, Op::Literal(_) | Op::View(_)));
    let mut ops: Vec<_> =
        working.map(|node| (&node.origin, if node.op == Op::Detach { "copy" } else { node.op.name() })).collect();
    for (unit, _) in &launch.results {
        match unit.sink {
            Sink::Check(number) => ops.push((&plan.trace.checks[number].origin, "check")),
            _ if launch.nodes.binary_search(&unit.node).is_err()
                || matches!(dag[unit.node].op, Op::Literal(_) | Op::View(_)) =>
            {
                ops.push((&dag[unit.node].origin, "copy"));
            }
            _ => {}
        }
    }
    ops
}

fn calls(ops: &[(&Origin, &'static str)], source_lines: bool) -> Vec<Call> {
    let mut calls = Vec::<Call>::new();
    let mut places = HashMap::new();
    for &(origin, op) in ops {
        let place = *places.entry(Call::new(origin, source_lines)).or_insert_with_key(|call| {
            calls.push(call.clone());
            calls.len() - 1
        });
        let ops = &mut calls[place].ops;
        ops.extend((!ops.contains(&op)).then_some(op));
    }
    calls
}

/// That of its first product, or else one from the scope that has the most ops. In a gradient's kernel, forward ops only serve it.
fn main_origin<'a>(launch: &Launch, ops: &[(&'a Origin, &str)]) -> Option<&'a Origin> {
    if let Some(&(origin, _)) = ops.iter().find(|(_, name)| *name == "matmul") {
        return Some(origin);
    }
    let mut counts = HashMap::new();
    ops.iter().for_each(|(origin, _)| *counts.entry((&origin.scope, origin.pass.backward)).or_insert(0) += 1);
    let weight = |origin: &&Origin| {
        (origin.pass.backward && !launch.reads_latch(), counts[&(&origin.scope, origin.pass.backward)])
    };
    // A forward launch may write its result straight into a concat of the backward pass.
    ops.iter().max_by_key(|&&(origin, name)| (name != "concat", weight(&origin))).map(|&(origin, _)| origin)
}
