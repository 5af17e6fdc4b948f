//! Decides which variables are sharded, and which nodes are computed as shares.

use std::collections::HashMap;

use super::{MIN_ELEMENTS, Sharding};
use crate::base::{Error, Result};
use crate::graph::{Coarse, Collective, Dag, Init, NodeId, Op, Role, Trace, Variable, View};

/// State may follow from state, as an average of a weight does. Any that is further away stays whole.
const MAX_STEPS_BETWEEN_VARIABLES: usize = 4;

pub(super) struct ShareAnalysis {
    /// For each variable.
    pub is_sharded: Vec<bool>,
    /// For each node.
    pub is_share: Vec<bool>,
}

/// The operands whose elements a node takes one by one, if that is all it does with its large ones.
pub(super) fn elementwise_operands(dag: &Dag, id: NodeId) -> Option<Vec<NodeId>> {
    let operands = dag.operands(id);
    match &dag[id].op {
        Op::View(View::Reshape) | Op::WithGrad => Some(vec![operands[0]]),
        Op::Gate => Some(operands[1..].to_vec()),
        op => op.is_elementwise().then(|| operands.to_vec()),
    }
}

impl ShareAnalysis {
    pub fn new(trace: &Trace, sharding: Sharding, existing: &dyn Fn(&str) -> Option<bool>) -> Result<Self> {
        let variables = &trace.variables;
        let existing = Vec::from_iter(variables.iter().map(|variable| existing(&variable.port.name)));
        let is_open = |number: usize| existing[number].is_none() && variables[number].port.count() >= MIN_ELEMENTS;
        let is_weight = |number: usize| sharding == Sharding::Weights && variables[number].role == Role::Param;
        let is_sharded =
            (0..variables.len()).map(|number| existing[number].unwrap_or(is_open(number) && is_weight(number)));
        let mut analysis = Self { is_sharded: is_sharded.collect(), is_share: Vec::new() };
        let differs = differing_nodes(trace);
        let numbers = HashMap::<_, _>::from_iter(variables.iter().map(|variable| &variable.port.name).zip(0..));
        for _ in 0..MAX_STEPS_BETWEEN_VARIABLES {
            analysis.find_shares(&trace.dag, &differs);
            for &(number, next) in &trace.updates {
                analysis.is_sharded[number] |=
                    is_open(number) && variables[number].role == Role::State && analysis.is_share[next.index()];
            }
            // A rank could not make a whole copy. The source of a copy is declared before it.
            for (number, variable) in variables.iter().enumerate().filter(|&(number, _)| existing[number].is_none()) {
                if let Init::CopyOf(source) = &variable.init {
                    analysis.is_sharded[number] |= analysis.is_sharded[numbers[source]];
                }
            }
        }
        analysis.find_shares(&trace.dag, &differs);

        match trace.updates.iter().find(|&&(number, next)| analysis.is_sharded[number] && differs[next.index()]) {
            None => Ok(analysis),
            Some(&(number, next)) => Err(Error::InvalidArgument {
                what: format!("the sharded variable {:?}", variables[number].port.name),
                reason: "its next value may differ between the ranks; `all_reduce` its gradient, outside any loop"
                    .to_owned(),
                at: trace.dag[next].origin.site.clone(),
            }),
        }
    }

    fn find_shares(&mut self, dag: &Dag, differs: &[bool]) {
        self.is_share.clear();
        for id in dag.ids() {
            self.is_share.push(match dag[id].op {
                Op::Read(number) => self.is_sharded[number],
                Op::Coarse(Coarse::Collective(Collective::AllReduce(_))) => dag[id].count() >= MIN_ELEMENTS,
                _ if differs[id.index()] => false,
                _ => elementwise_operands(dag, id).into_iter().flatten().any(|x| self.is_share[x.index()]),
            });
        }
    }
}

/// For each node, whether it may differ between the ranks. Scalars are taken to be equal, as hyperparameters are.
fn differing_nodes(trace: &Trace) -> Vec<bool> {
    let dag = &trace.dag;
    let is_local = |Variable { role, .. }: &Variable| matches!(role, Role::Data | Role::Table);
    let mut updated = HashMap::<_, Vec<_>>::new();
    trace.updates.iter().for_each(|&(number, next)| updated.entry(next).or_default().push(number));
    let mut reads = HashMap::<_, Vec<_>>::new();
    let mut pending = Vec::new();
    for id in dag.ids() {
        match &dag[id].op {
            &Op::Read(number) if !is_local(&trace.variables[number]) => reads.entry(number).or_default().push(id),
            Op::Read(_)
            | Op::Input(_)
            | Op::Coarse(Coarse::Loop(_) | Coarse::Collective(Collective::ReduceScatter(_))) => {
                pending.push(id);
            }
            op => pending.extend(op.stream().map(|_| id)),
        }
    }
    let mut differs = vec![false; dag.len()];
    while let Some(id) = pending.pop() {
        if !std::mem::replace(&mut differs[id.index()], true) {
            pending.extend(dag.users(id).filter(|&user| !dag[user].op.is_collective()));
            pending.extend(updated.get(&id).into_iter().flatten().filter_map(|number| reads.get(number)).flatten());
        }
    }
    differs
}
