//! Which updates can bypass the commit.
//!
//! The commit copies a finished result into its variable, so that a failed replay changes nothing. That moves the result
//! twice more. A replay that cannot fail, and has none in front of it that can, needs no such copy: the runtime binds the
//! result's buffer to the variable itself, and leaves the copy out. This needs a variable that the step does not read.

use std::collections::HashSet;

use super::KernelContext;
use super::realize::is_fusible;
use crate::compile::ops::strides::unreshaped;
use crate::compile::{Assignment, Buffer, Destination, Guard, Space};
use crate::graph::{Coarse, NodeId, Op};

/// A smaller result is copied in less time than a launch takes, so it bypasses only a commit that may go altogether.
const MIN_BYTES: usize = 1 << 20;

/// Where the result of an update is before the commit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bypass {
    /// In the buffer of a realized node.
    Realized,
    /// In a snapshot, which the kernel of a reduction can write while it has the operands at hand.
    Snapshot,
}

pub(super) fn choose(context: KernelContext<'_>, updates: &[(Assignment, Guard)]) -> Vec<Option<Bypass>> {
    let trace = context.trace;
    let dag = &trace.dag;
    let is_users_op = |id| matches!(dag[id].op, Op::Coarse(Coarse::Custom(_) | Coarse::Loop(_)));
    // A borrowed step can be cancelled, and another rank or a user's op can fail, also one in a loop.
    if !trace.checks.is_empty() || trace.borrowing.is_some() || trace.has_collectives() || dag.ids().any(is_users_op) {
        return vec![None; updates.len()];
    }
    let read: HashSet<_> =
        dag.ids().filter_map(|id| if let Op::Read(variable) = dag[id].op { Some(variable) } else { None }).collect();
    let only_writes = |(update, guard): &(Assignment, Guard)| match update.to {
        Destination::Copy(Buffer::Fixed(Space::Variable(variable))) => guard.is_empty() && !read.contains(&variable),
        _ => false,
    };
    let min_bytes = if updates.iter().all(only_writes) { 0 } else { MIN_BYTES };
    let reductions = dag.ids().filter(|&id| matches!(dag[id].op, Op::Reduce { .. }));
    let reductions: HashSet<_> = reductions.map(|id| [dag.operand(id), id].map(|node| dag[node].count())).collect();
    let mut taken = HashSet::new();
    let bypasses = updates.iter().map(|update @ &(assignment, _)| {
        let source = unreshaped(dag, assignment.node);
        if !only_writes(update) || dag[source].bytes() < min_bytes || !taken.insert(source) {
            return None;
        }
        if context.realized[source.index()] {
            return (!dag.is_leaf(source) && !trace.buffer_owners.contains_key(&source)).then_some(Bypass::Realized);
        }
        let has_same_loops = |node: NodeId| {
            !dag.is_leaf(node)
                && is_fusible(&dag[node].op)
                && reductions.contains(&[dag[source].count(), dag[node].count()])
        };
        let loads = context.probe(assignment, assignment.lanes(dag), &[]).loads;
        loads.iter().any(|&(node, _)| has_same_loops(node)).then_some(Bypass::Snapshot)
    });
    bypasses.collect()
}
