//! Decides which variables are sharded, and which nodes are computed as shares.

use std::collections::HashMap;

use super::{MIN_ELEMENTS, Sharding};
use crate::base::{Error, Result};
use crate::graph::{Coarse, Collective, Dag, Init, NodeId, Op, Role, Trace, View};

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
        let may_be_sharded =
            |number: usize| analysis.is_sharded[number] || is_open(number) || variables[number].role == Role::Param;
        let differs = differing_nodes(trace, &analysis.is_sharded, may_be_sharded);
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
                reason: "its next value may differ between the ranks; compute it from `all_reduce`d gradients, \
                         with no input and no random number"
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

/// For each node, whether it may differ between the ranks.
///
/// Nothing says whether a scalar or a whole variable does. Those that the updates of sharded variables need have to be equal, as a
/// learning rate is, and no other is taken to be. `may_be_sharded` is true for a variable that is sharded or may become so.
fn differing_nodes(trace: &Trace, is_sharded: &[bool], may_be_sharded: impl Fn(usize) -> bool) -> Vec<bool> {
    let dag = &trace.dag;
    let is_local = |id: NodeId| match &dag[id].op {
        &Op::Read(number) => matches!(trace.variables[number].role, Role::Data | Role::Table),
        Op::Input(_) | Op::Coarse(Coarse::Collective(Collective::ReduceScatter(_))) => true,
        op => draws_random_numbers(op),
    };
    let surely_differs = spread(trace, is_local);
    let equal_updates =
        trace.updates.iter().filter(|&&(number, next)| may_be_sharded(number) && !surely_differs[next.index()]);
    let is_needed = dag.ancestors(equal_updates.clone().map(|&(_, next)| next), |node| !node.op.is_collective());
    let mut is_equal = is_sharded.to_vec();
    equal_updates.for_each(|&(number, _)| is_equal[number] = true);
    for id in dag.ids() {
        if let Op::Read(number) = dag[id].op {
            is_equal[number] |= is_needed[id.index()];
        }
    }
    let is_unknown = |id: NodeId| match dag[id].op {
        Op::Read(number) => !is_equal[number],
        Op::Scalar(_) => !is_needed[id.index()],
        _ => false,
    };
    let may_differ = spread(trace, |id| is_local(id) || is_unknown(id));
    Vec::from_iter((0..dag.len()).map(|number| may_differ[number] && !is_needed[number]))
}

fn draws_random_numbers(op: &Op) -> bool {
    match op {
        Op::Coarse(Coarse::Loop(part)) => {
            let body = &part.body.trace.dag;
            body.ids().any(|id| draws_random_numbers(&body[id].op))
        }
        _ => op.stream().is_some(),
    }
}

/// The sources, and all that follows from them with no collective in between, also through a variable.
fn spread(trace: &Trace, is_source: impl Fn(NodeId) -> bool) -> Vec<bool> {
    let dag = &trace.dag;
    let mut updated = HashMap::<_, Vec<_>>::new();
    trace.updates.iter().for_each(|&(number, next)| updated.entry(next).or_default().push(number));
    let mut reads = HashMap::<_, Vec<_>>::new();
    for id in dag.ids() {
        if let Op::Read(number) = dag[id].op {
            reads.entry(number).or_default().push(id);
        }
    }
    let mut pending = Vec::from_iter(dag.ids().filter(|&id| is_source(id)));
    let mut is_reached = vec![false; dag.len()];
    while let Some(id) = pending.pop() {
        if !std::mem::replace(&mut is_reached[id.index()], true) {
            pending.extend(dag.users(id).filter(|&user| !dag[user].op.is_collective()));
            pending.extend(updated.get(&id).into_iter().flatten().filter_map(|number| reads.get(number)).flatten());
        }
    }
    is_reached
}
