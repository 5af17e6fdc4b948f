//! The `rounded-copies` pass: keeps a 16-bit copy of each `f32` parameter that a matmul takes in 16 bits, so that no
//! step has to cast it.
//!
//! A copy is one more variable. A plan that reads it and updates its parameter updates both, in one kernel. After any
//! other write of the parameter, the engine rounds the copy again before its next reader.

use std::collections::HashMap;

use super::RuleLog;
use super::rewriter::without_dead_nodes;
use crate::base::DType;
use crate::compile::Machine;
use crate::graph::{Collective, Dag, Init, Node, NodeId, Op, Port, Role, Trace, Variable};

/// A new variable, and the node that reads it.
struct NewCopy {
    parameter: usize,
    variable: usize,
    read: NodeId,
}

pub(in crate::compile) fn rounded_copies(trace: &Trace, _: Machine, log: &mut RuleLog) -> Option<Trace> {
    let old = &trace.dag;
    let casts: HashMap<_, _> = old.ids().filter_map(|id| Some((id, rounded_parameter(trace, id)?))).collect();
    // Nothing would say when the owner of a borrowed parameter has written it.
    if casts.is_empty() || trace.borrowing.is_some() {
        return None;
    }
    let mut dag = Dag::default();
    let mut new_ids = Vec::<NodeId>::new();
    let mut variables = trace.variables.clone();
    let mut copies = Vec::new();
    let mut reads = HashMap::new();
    for id in old.ids() {
        let node = old[id].clone();
        let Some(&parameter) = casts.get(&id) else {
            new_ids.push(dag.push(node, &Vec::from_iter(old.operands(id).iter().map(|x| new_ids[x.index()]))));
            continue;
        };
        log.fired("read-rounded-copy", &node);
        new_ids.push(*reads.entry((parameter, node.dtype)).or_insert_with(|| {
            let variable = variables.len();
            variables.push(copy_of(&trace.variables[parameter], node.dtype));
            let read = dag.push(Node { op: Op::Read(variable), ..node }.outside_rounds(), &[]);
            copies.push(NewCopy { parameter, variable, read });
            read
        }));
    }
    let updates: HashMap<_, _> = trace.updates.iter().map(|&(number, id)| (number, new_ids[id.index()])).collect();
    let copy_updates = copies.iter().filter_map(|copy| {
        let next = *updates.get(&copy.parameter)?;
        Some((copy.variable, rounded_update(&mut dag, copy, next)))
    });
    let copy_updates: Vec<_> = copy_updates.collect();
    let mut trace = Trace { variables, ..trace.with_dag(dag, |id| new_ids[id.index()]) };
    trace.updates.extend(copy_updates);
    Some(without_dead_nodes(&trace))
}

/// The number of the parameter, if `id` rounds one to 16 bits for a matmul, a convolution or attention.
fn rounded_parameter(trace: &Trace, id: NodeId) -> Option<usize> {
    let dag = &trace.dag;
    if dag[id].op != Op::Cast || !matches!(dag[id].dtype, DType::BF16 | DType::F16) {
        return None;
    }
    let Op::Read(number) = dag[dag.operand(id)].op else { return None };
    let Variable { port, role, .. } = &trace.variables[number];
    if *role != Role::Param || port.dtype != DType::F32 {
        return None;
    }
    let mut pending = vec![id];
    while let Some(id) = pending.pop() {
        if dag.users(id).any(|user| dag[user].op.precision().is_some()) {
            return Some(number);
        }
        let passes_on = |op: &Op| matches!(op, Op::View(_) | Op::Cast) || *op == Collective::AllGather.into();
        pending.extend(dag.users(id).filter(|&user| passes_on(&dag[user].op)));
    }
    None
}

fn copy_of(Variable { port, site, .. }: &Variable, dtype: DType) -> Variable {
    Variable {
        port: Port { name: format!("refrain.{dtype}.{}", port.name), dtype, shape: port.shape.clone() },
        init: Init::CopyOf(port.name.clone()),
        role: Role::Copy,
        site: site.clone(),
        aliases: Default::default(),
        share: None,
    }
}

/// The next value of a copy, given that of its parameter. The gates that may keep the parameter keep the copy too.
fn rounded_update(dag: &mut Dag, copy: &NewCopy, mut next: NodeId) -> NodeId {
    let mut conditions = Vec::new();
    while let (Op::Gate, &[condition, taken, otherwise]) = (&dag[next].op, &dag.operands(next)[..])
        && dag[otherwise].op == Op::Read(copy.parameter)
    {
        conditions.push(condition);
        next = taken;
    }
    let gate = Node { op: Op::Gate, dtype: dag[copy.read].dtype, ..dag[next].clone() };
    let cast = dag.push(Node { op: Op::Cast, ..gate.clone() }, &[next]);
    conditions.into_iter().rev().fold(cast, |inside, condition| dag.push(gate.clone(), &[condition, inside, copy.read]))
}
