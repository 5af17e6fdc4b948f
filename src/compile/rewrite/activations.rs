//! The `activations` pass: on a GPU, the kernel of an activation's gradient also gives the activation again.
//!
//! That kernel has read the operands and done nearly all of the arithmetic, so this costs only a store. The result of the forward
//! pass then need not wait for the next weight's gradient. The pass saves as many bytes as the step keeps in variables that it only
//! writes, such as PyTorch's `.grad`: PyTorch frees those during the forward pass, and a graph cannot.

use std::collections::{HashMap, HashSet};

use super::RuleLog;
use super::rewriter::{order_with, without_dead_nodes};
use crate::compile::Machine;
use crate::compile::memory::LARGE_BYTES;
use crate::graph::{Dag, Node, NodeId, Op, Round, Trace, View};

/// The most ops that are repeated, and the most that lead from their operands to the gradient.
const MAX_REPEATED: usize = 6;
const MAX_GRADIENT_OPS: usize = 48;

struct Repetition {
    /// The activation's last ops, and then the views up to the matmul, in order.
    nodes: Vec<NodeId>,
    activation: NodeId,
    /// The last node of the activation's gradient.
    gradient: NodeId,
}

pub(in crate::compile) fn activations(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let old = &trace.dag;
    machine.gpu().filter(|_| trace.buffer_owners.is_empty())?;
    let read = HashSet::<_>::from_iter(old.ids().map(|id| &old[id].op).filter(|op| matches!(op, Op::Read(_))));
    let only_written = trace.updates.iter().filter(|&&(variable, _)| !read.contains(&Op::Read(variable)));
    let mut wanted: usize = only_written.map(|&(_, id)| old[id].bytes()).sum();
    let roots = HashSet::from_iter(trace.roots());
    // By the matmul that reads it. The first layers go first, since they keep theirs the longest.
    let mut found = HashMap::new();
    for id in old.ids() {
        if wanted > 0
            && let Some((matmul, repetition)) = find(old, &roots, id).filter(|(matmul, _)| !found.contains_key(matmul))
        {
            wanted = wanted.saturating_sub(old[id].bytes());
            found.insert(matmul, repetition);
        }
    }
    let after = |id| Vec::from_iter(found.get(&id).map(|repetition: &Repetition| repetition.gradient));
    let order = (!found.is_empty()).then(|| order_with(old, &after))??;

    // No rewriter adds the copies, since it would take them for the originals.
    let mut dag = Dag::default();
    let mut new_ids = vec![NodeId::end(); old.len()];
    for id in order {
        let mut copies = HashMap::new();
        let push = |dag: &mut Dag, copies: &HashMap<NodeId, NodeId>, id: NodeId| {
            let operands = old.operands(id).into_iter().map(|x| copies.get(&x).copied().unwrap_or(new_ids[x.index()]));
            dag.push(old[id].clone(), &Vec::from_iter(operands))
        };
        if let Some(Repetition { nodes, activation, .. }) = found.get(&id) {
            log.fired("activation-again", &old[*activation]);
            for &node in nodes {
                let mut copy = push(&mut dag, &copies, node);
                if node == *activation {
                    copy = dag.push(Node { op: Op::Materialize, ..old[node].clone() }, &[copy]);
                }
                copies.insert(node, copy);
            }
        }
        new_ids[id.index()] = push(&mut dag, &copies, id);
    }
    Some(without_dead_nodes(&trace.with_dag(dag, |id| new_ids[id.index()])))
}

fn is_map(dag: &Dag, id: NodeId) -> bool {
    dag[id].op.is_elementwise() || dag[id].op == Op::View(View::Reshape)
}

/// If `activation` is read by a layer and then only by its weight's gradient, that matmul and what to repeat for it.
fn find(dag: &Dag, roots: &HashSet<NodeId>, activation: NodeId) -> Option<(NodeId, Repetition)> {
    let node = &dag[activation];
    (node.op.is_elementwise() && node.bytes() >= LARGE_BYTES && node.round == Round::NONE).then_some(())?;
    let mut readers = Vec::new();
    let mut pending = vec![activation];
    while let Some(x) = pending.pop().filter(|x| !roots.contains(x)) {
        for user in dag.users(x) {
            if matches!(dag[user].op, Op::View(_)) { &mut pending } else { &mut readers }.push(user);
        }
    }
    readers.sort_unstable();
    let &[layer, matmul] = &readers[..] else { return None };
    let operand = dag.operands(matmul).into_iter().find(|&x| dag.through_views(x).any(|x| x == activation));
    let operand = operand.filter(|_| dag[matmul].op.is_matmul() && !roots.contains(&activation))?;

    // Going back from the activation, each path has to end at a value that a map of the backward pass reads.
    let mut nodes = Vec::from_iter(dag.through_views(operand));
    let mut ends = Vec::new();
    let mut pending = dag.operands(activation).to_vec();
    while let Some(x) = pending.pop() {
        let late_users = Vec::from_iter(dag.users(x).filter(|&user| user > layer && is_map(dag, user)));
        if matches!(dag[x].op, Op::Literal(_) | Op::View(View::Broadcast)) || nodes.contains(&x) {
            continue;
        }
        if !late_users.is_empty() {
            ends.extend(late_users);
        } else if is_map(dag, x) && nodes.len() < dag.through_views(operand).count() + MAX_REPEATED {
            nodes.push(x);
            pending.extend(dag.operands(x));
        } else {
            return None;
        }
    }
    nodes.sort_unstable();

    // The gradient ends where its maps do, or in a concat. A norm's goes on into sums of rows, and would need them first.
    let mut next = 0;
    while let Some(&x) = ends.get(next).filter(|_| ends.len() <= MAX_GRADIENT_OPS) {
        for user in dag
            .users(x)
            .filter(|&user| is_map(dag, x) && (is_map(dag, user) || matches!(dag[user].op, Op::Concat { .. })))
        {
            ends.extend((!ends.contains(&user)).then_some(user));
        }
        next += 1;
    }
    let gradient = ends.iter().copied().max().filter(|_| ends.len() <= MAX_GRADIENT_OPS)?;
    Some((matmul, Repetition { nodes, activation, gradient }))
}
