//! What ranks settle when they capture a graph with collectives: that it is one graph, and that its variables are rank 0's.
//!
//! Both are small steps themselves, so they have the timeout and the verdict of any other.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::base::{DType, Error, Result};
use crate::compile::{self, Buffer, Plan};
use crate::graph::{Graph, Init, Role, Trace, Variable};
use crate::runtime::{Engine, Step};

/// The most bytes of variables that one launch hands out, unless a single one has more. They pass through the workspace.
const SHARED_AT_ONCE: usize = 256 << 20;

/// What each word of a fingerprint covers.
const ASPECTS: [&str; 3] = ["variables", "ops", "plans, as GPUs of two models can"];

/// What an engine's ranks have settled so far.
#[derive(Default)]
pub(in crate::runtime) struct Agreements {
    steps: u64,
    shared: HashSet<String>,
}

/// It leaves out first values and source lines, which may differ.
fn fingerprint(recorded: &Trace, plan: &Plan) -> [i64; ASPECTS.len()] {
    let mut hashers = ASPECTS.map(|_| DefaultHasher::new());
    let [of_variables, of_ops, of_plan] = &mut hashers;
    let dag = &recorded.dag;
    for Variable { port, role, .. } in &recorded.variables {
        (&port.name, port.dtype, &port.shape, role.name()).hash(of_variables);
    }
    dag.ids().for_each(|id| (&dag[id].op, dag[id].dtype, &dag[id].shape, dag.operands(id)).hash(of_ops));
    (recorded.roots().collect::<Vec<_>>(), &recorded.updates).hash(of_ops);
    // Equal sizes would hide two collectives that have changed places.
    let launches = plan.launches.iter().filter(|launch| launch.work.exchange().is_some());
    let results = launches.clone().flat_map(|launch| launch.buffers.iter().skip(1).step_by(2));
    let nodes: Vec<_> =
        results.filter_map(|buffer| if let Buffer::Node(id) = buffer { Some(*id) } else { None }).collect();
    let mut order = Vec::from_iter(0..nodes.len());
    order.sort_by_key(|&place| nodes[place]);
    (launches.map(|launch| &launch.work).collect::<Vec<_>>(), order).hash(of_plan);
    hashers.map(|hasher| hasher.finish() as i64)
}

impl Engine {
    /// Builds a plan with collectives, together with the other ranks.
    #[track_caller]
    pub(in crate::runtime) fn build_together(
        &self,
        recorded: &Trace,
        mut plan: Plan,
        order: Option<&[usize]>,
    ) -> Result<Step> {
        let mut agreements = self.0.agreements.lock();
        self.sync()?;
        self.expect_same(fingerprint(recorded, &plan))?;
        agreements.steps += 1;
        plan.set_number(agreements.steps);
        let step = self.build(plan, order)?;

        let is_new = |variable: &&Variable| {
            matches!(variable.role, Role::Param | Role::State) && !agreements.shared.contains(&variable.port.name)
        };
        let mut new: Vec<_> = recorded.variables.iter().filter(is_new).collect();
        while !new.is_empty() {
            let ends =
                new.iter().scan(0, |bytes, variable| Some(std::mem::replace(bytes, *bytes + variable.port.bytes())));
            let some: Vec<_> = new.drain(..ends.take_while(|&start| start < SHARED_AT_ONCE).count()).collect();
            self.share(&some)?;
            agreements.shared.extend(some.iter().map(|variable| variable.port.name.clone()));
        }
        Ok(step)
    }

    /// A step of our own. It must not take the place of the workspace that users' steps share.
    fn build_aside(&self, graph: &Graph) -> Result<Step> {
        let workspace = self.0.builds.lock().workspace.clone();
        let step = self.build(compile::plan(&graph.trace()?, self.backend().target()), None);
        self.0.builds.lock().workspace = workspace;
        step
    }

    fn expect_same(&self, own: [i64; ASPECTS.len()]) -> Result<()> {
        let g = Graph::new();
        g.output("all", g.input("own", DType::I64, [own.len()]).all_gather(self.ranks().count()));
        let mut step = self.build_aside(&g)?;
        step.feed("own", &own)?;
        let all = step.replay()?.vec::<i64>("all")?;
        let Some(place) = (0..all.len()).find(|&place| all[place] != all[place % own.len()]) else { return Ok(()) };
        let rank = place / own.len();
        let aspect = ASPECTS[place % own.len()];
        Err(Error::RankMismatch { reason: format!("the graphs of rank 0 and rank {rank} have different {aspect}") })
    }

    fn share(&self, variables: &[&Variable]) -> Result<()> {
        let g = Graph::new();
        g.attempt("starting values", || {
            variables.iter().try_for_each(|Variable { port, role, .. }| {
                g.variable(port.clone(), Init::Zeros, *role)
                    .map(|variable| variable.set(variable.get().broadcast_from(0)))
            })
        });
        self.build_aside(&g)?.replay()?.wait()
    }
}
