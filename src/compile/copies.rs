//! Gives the `f32` parameters that products take in 16 bits a rounded copy, so that no step casts them.
//!
//! A copy is one more variable. A plan that reads it and updates its parameter updates both, in one kernel.
//! After any other write of the parameter, the engine recasts the copy before its next reader.

use std::collections::HashMap;

use crate::base::DType;
use crate::graph::{Dag, Init, Node, NodeId, Op, Port, Role, Trace, Variable};

/// The number of the parameter, if `id` rounds one to 16 bits for a product.
fn rounded_parameter(trace: &Trace, id: NodeId) -> Option<usize> {
    let dag = &trace.dag;
    if dag[id].op != Op::Cast || !matches!(dag[id].dtype, DType::BF16 | DType::F16) {
        return None;
    }
    let Op::Read(number) = dag[dag.operand(id)].op else { return None };
    let mut pending = vec![id];
    let Variable { port, role, .. } = &trace.variables[number];
    while let Some(id) = pending.pop().filter(|_| *role == Role::Param && port.dtype == DType::F32) {
        if dag.users(id).any(|user| dag[user].op.precision().is_some()) {
            return Some(number);
        }
        pending.extend(dag.users(id).filter(|&user| matches!(dag[user].op, Op::View(_) | Op::Cast)));
    }
    None
}

pub(super) fn add(trace: Trace) -> Trace {
    let old = &trace.dag;
    let casts: HashMap<_, _> = old.ids().filter_map(|id| Some((id, rounded_parameter(&trace, id)?))).collect();
    if casts.is_empty() {
        return trace;
    }
    let mut dag = Dag::default();
    let mut renumbered = Vec::<NodeId>::new();
    let mut variables = trace.variables.clone();
    // Each copy's parameter, its own number, and its read.
    let mut copies = Vec::new();
    let mut reads = HashMap::new();
    for id in old.ids() {
        let node = old[id].clone();
        renumbered.push(match casts.get(&id) {
            None => dag.push(node, &old.operands(id).iter().map(|x| renumbered[x.index()]).collect::<Vec<_>>()),
            Some(&parameter) => *reads.entry((parameter, node.dtype)).or_insert_with(|| {
                let Variable { port, site, .. } = trace.variables[parameter].clone();
                let dtype = node.dtype;
                let mut read = Node { op: Op::Read(variables.len()), ..node };
                read.origin.pass.round = 0;
                let read = dag.push(read, &[]);
                let name = format!("refrain.{dtype}.{}", port.name);
                copies.push((parameter, variables.len(), read));
                let init = Init::CopyOf(port.name);
                variables.push(Variable {
                    port: Port { name, dtype, shape: port.shape },
                    init,
                    role: Role::Copy,
                    site,
                });
                read
            }),
        });
    }
    let updates: HashMap<_, _> = trace.updates.iter().map(|&(number, id)| (number, renumbered[id.index()])).collect();
    let more = copies.into_iter().filter_map(|(parameter, number, read)| {
        Some((number, rounded_update(&mut dag, parameter, *updates.get(&parameter)?, read)))
    });
    let more: Vec<_> = more.collect();
    let mut trace = Trace { variables, ..trace.with_dag(dag, |id| renumbered[id.index()]) };
    trace.updates.extend(more);
    super::simplify::swept(&trace)
}

/// The next value of the copy that `read` reads. The gates that may keep the parameter keep the copy too.
fn rounded_update(dag: &mut Dag, parameter: usize, mut next: NodeId, read: NodeId) -> NodeId {
    let dtype = dag[read].dtype;
    let mut conditions = Vec::new();
    while let (Op::Gate, &[condition, taken, otherwise]) = (&dag[next].op, &dag.operands(next)[..])
        && dag[otherwise].op == Op::Read(parameter)
    {
        conditions.push(condition);
        next = taken;
    }
    let like = Node { op: Op::Gate, dtype, ..dag[next].clone() };
    let cast = dag.push(Node { op: Op::Cast, ..like.clone() }, &[next]);
    conditions.into_iter().rev().fold(cast, |inside, condition| dag.push(like.clone(), &[condition, inside, read]))
}
