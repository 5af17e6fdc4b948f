//! The `fuse` pass: goes through the realized nodes in order, and gives each a place among the groups.

use std::collections::HashMap;

use super::realize::is_fusible;
use super::{Commits, FusionGroups, KernelContext, guards};
use crate::compile::ops::OpLowering;
use crate::compile::{Assignment, Buffer, Destination, Machine};
use crate::graph::{Op, Trace, taken_flag};

pub(in crate::compile) fn fuse<'a>(
    context: KernelContext<'a>,
    ops: &OpLowering,
    commits: &Commits,
    machine: Machine,
) -> FusionGroups<'a> {
    let trace = context.trace;
    let mut groups = FusionGroups::new(context, machine);
    let guards = guards::of_nodes(trace);
    let written_by_ops = ops.written_into_concats().collect();
    for (node, guard) in trace.dag.ids().zip(&guards).filter(|(node, _)| context.realized[node.index()]) {
        match &trace.dag[node].op {
            Op::Input(_) | Op::Scalar(_) | Op::Read(_) | Op::Constant(_) => {}
            Op::Concat { axis } => groups.add_concat(node, *axis, guard, &written_by_ops),
            _ if trace.buffer_owners.contains_key(&node) => groups.add_in_place_scatter(node, guard),
            op if is_fusible(op) => groups.add(Assignment::realized(node), guard),
            _ => {
                let Some(op) = ops.get(node) else { continue };
                let mut guard = guard.clone();
                op.parts.iter().for_each(|part| guards::weaken(&mut guard, &guards[part.index()]));
                // A persistent GEMM cannot return early.
                match op.generated.filter(|generated| guard.is_empty() || generated.persistent().is_none()) {
                    Some(generated) => groups.add_generated_gemm(node, &generated, op.reads().collect(), &guard),
                    None => groups.add_unfused(&op.parts, op.reads().collect(), &guard),
                }
            }
        }
    }
    add_checks_and_outputs(trace, &mut groups);
    for (&node, guard) in &commits.snapshots {
        groups.add(Assignment { node, to: Destination::Copy(Buffer::Snapshot(node)) }, guard);
    }
    groups.move_column_sums();
    groups
}

fn add_checks_and_outputs(trace: &Trace, groups: &mut FusionGroups<'_>) {
    let dag = &trace.dag;
    let is_false = |_, op: &Op| matches!(op, Op::Literal(value) if !value.is_true());
    // A check behind a shut gate cannot fail.
    for (number, check) in trace.checks.iter().enumerate().filter(|(_, check)| dag[check.failed].count() > 0) {
        let (node, guard) = guards::strip_gates(dag, check.failed, usize::MAX, is_false);
        groups.add(Assignment { node, to: Destination::Check(number) }, &guard);
    }
    // Nobody reads an output behind a shut gate, if that gate also clears the output's flag.
    let by_name: HashMap<_, _> = trace.outputs.iter().map(|(port, node)| (&port.name, *node)).collect();
    for (number, (port, node)) in trace.outputs.iter().enumerate().filter(|(_, (port, _))| port.count() > 0) {
        let flag = by_name.get(&taken_flag(&port.name));
        let flag_guard = flag.map(|&flag| guards::strip_gates(dag, flag, usize::MAX, is_false).1).unwrap_or_default();
        let (node, guard) = guards::strip_gates(dag, *node, usize::MAX, |condition, _| flag_guard.contains(&condition));
        groups.add(Assignment { node, to: Destination::Copy(Buffer::Output(number)) }, &guard);
    }
}
