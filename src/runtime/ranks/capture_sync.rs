//! What ranks do together when they capture a graph with collectives: check that they all have the same graph, and
//! broadcast rank 0's variables, as PyTorch's DDP does when it is constructed.
//!
//! Both jobs run as small steps, so they have the same timeout and commit vote as any other step.

use std::collections::HashSet;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};

use crate::base::{DType, Error, Result, SharedSort};
use crate::compile::{self, Bucket, Buffer, Plan};
use crate::graph::{Graph, Init, Role, SEED, Trace, Variable};
use crate::runtime::checkpoint::LoadTarget;
use crate::runtime::{Engine, Step};

/// A broadcast takes variables until it has reached this many bytes. They pass through the workspace, so this bounds
/// its size.
const MAX_BROADCAST_BYTES: usize = 256 << 20;

/// What each word of a fingerprint covers.
const ASPECTS: [&str; 4] = [
    "variables",
    "ops",
    "plans, as GPUs of two models or two kinds of sharding can",
    "initial values, seeds or loads, from which each rank makes its part of the sharded variables",
];

/// The number of steps that the ranks have captured together, and the variables that they have broadcast.
#[derive(Default)]
pub(in crate::runtime) struct CaptureSync {
    step_count: u64,
    broadcast_names: HashSet<String>,
    run_id: Option<u64>,
}

/// A hash for each of [`ASPECTS`]. It leaves out initial values and source lines, which may differ between ranks.
fn fingerprint(recorded: &Trace, plan: &Plan, first_values: impl Hash) -> [i64; ASPECTS.len()] {
    let mut hashers = ASPECTS.map(|_| DefaultHasher::new());
    let [variables_hasher, ops_hasher, plan_hasher, values_hasher] = &mut hashers;
    first_values.hash(values_hasher);
    let dag = &recorded.dag;
    for Variable { port, role, .. } in &recorded.variables {
        (&port.name, port.dtype, &port.shape, role.name()).hash(variables_hasher);
    }
    dag.ids().for_each(|id| (&dag[id].op, dag[id].dtype, &dag[id].shape, dag.operands(id)).hash(ops_hasher));
    (recorded.roots().collect::<Vec<_>>(), &recorded.updates).hash(ops_hasher);
    // Hash the order of the collectives' results too, or swapping two collectives of equal size would go unnoticed.
    let launches = plan.launches.iter().filter(|launch| launch.work.bucket().is_some());
    let results = launches.clone().flat_map(|launch| Bucket::args(&launch.buffers).map(|args| args.result));
    let nodes: Vec<_> =
        results.filter_map(|buffer| if let Buffer::Node(id) = buffer { Some(id) } else { None }).collect();
    let mut order = Vec::from_iter(0..nodes.len());
    order.order_by_key(|&index| nodes[index]);
    (launches.map(|launch| &launch.work).collect::<Vec<_>>(), order).hash(plan_hasher);
    hashers.map(|hasher| hasher.finish() as i64)
}

impl Engine {
    /// Builds a plan with collectives, together with the other ranks.
    #[track_caller]
    pub(in crate::runtime) fn build_with_ranks(
        &self,
        recorded: &Trace,
        mut plan: Plan,
        order: Option<&[usize]>,
    ) -> Result<Step> {
        let mut capture_sync = self.0.capture_sync.lock();
        self.sync()?;
        let first_values = self.sources_of_new_shares(&plan, &capture_sync.broadcast_names)?;
        self.expect_same_fingerprint(fingerprint(recorded, &plan, first_values))?;
        let sharded = plan.trace.variables.iter().filter(|variable| variable.share.is_some());
        capture_sync.broadcast_names.extend(sharded.map(|variable| variable.port.name.clone()));
        self.agree_on_run_id(&mut capture_sync)?;
        capture_sync.step_count += 1;
        plan.set_step_number(capture_sync.step_count);
        let step = self.build_together(plan, order)?;

        let is_new = |variable: &&Variable| {
            matches!(variable.role, Role::Param | Role::State)
                && !capture_sync.broadcast_names.contains(&variable.port.name)
        };
        let mut unsent: Vec<_> = recorded.variables.iter().filter(is_new).collect();
        while !unsent.is_empty() {
            let mut batch_len = 0;
            let mut batch_bytes = 0;
            while batch_len < unsent.len() && batch_bytes < MAX_BROADCAST_BYTES {
                batch_bytes += unsent[batch_len].port.bytes();
                batch_len += 1;
            }
            let batch: Vec<_> = unsent.drain(..batch_len).collect();
            self.broadcast_variables(&batch)?;
            capture_sync.broadcast_names.extend(batch.iter().map(|variable| variable.port.name.clone()));
        }
        Ok(step)
    }

    /// A hash of what the new sharded variables start from, which no broadcast replaces: a load, or an initial value and its seed.
    fn sources_of_new_shares(&self, plan: &Plan, broadcast_names: &HashSet<String>) -> Result<u64> {
        let mut queue = self.queue()?;
        let seed = self.read_integer(&mut queue, SEED)?;
        let is_new = |variable: &&Variable| variable.share.is_some() && !queue.variables.contains(&variable.port.name);
        let variables = &plan.trace.variables;
        let mut hasher = DefaultHasher::new();
        let mut pending = Vec::from_iter(variables.iter().filter(is_new));
        while let Some(variable) = pending.pop() {
            let target = LoadTarget { port: &variable.whole(), aliases: &variable.aliases, is_param: true };
            match &variable.init {
                _ if queue.variables.pending.has_value_for(target) => "loaded".hash(&mut hasher),
                Init::CopyOf(source) if broadcast_names.contains(source) => {}
                Init::CopyOf(source) => pending.extend(variables.iter().find(|other| other.port.name == *source)),
                Init::Values(values) => values.bytes().hash(&mut hasher),
                init => (format!("{init:?}"), init.is_random().then_some(seed)).hash(&mut hasher),
            }
        }
        Ok(hasher.finish())
    }

    /// A random number that all ranks have. They agree on it in their first capture, so it outlasts the communicator.
    pub(in crate::runtime) fn run_id(&self) -> Result<u64> {
        self.agree_on_run_id(&mut self.0.capture_sync.lock())
    }

    fn agree_on_run_id(&self, capture_sync: &mut CaptureSync) -> Result<u64> {
        let own = RandomState::new().hash_one(());
        let id = match capture_sync.run_id {
            Some(id) => id,
            None if self.ranks().count() == 1 => own,
            None => self.gather_from_ranks(&[own as i64])?[0] as u64,
        };
        Ok(*capture_sync.run_id.insert(id))
    }

    /// The numbers of each rank in turn.
    fn gather_from_ranks(&self, own: &[i64]) -> Result<Vec<i64>> {
        let g = Graph::new();
        g.output("all", g.input("own", DType::I64, [own.len()]).all_gather(self.ranks().count()));
        let mut step = self.build_internal(&g)?;
        step.feed("own", own)?;
        step.replay()?.vec("all")
    }

    /// A build can wait for the other ranks, while NCCL connects them. A timeout there ends the communicator too.
    #[track_caller]
    fn build_together(&self, plan: Plan, order: Option<&[usize]>) -> Result<Step> {
        let step = self.build(plan, order);
        if let (Err(cause @ Error::CollectiveTimeout { .. }), Some(group)) = (&step, &self.0.group) {
            group.time_out(cause);
        }
        step
    }

    /// Builds an internal step. Its workspace must not replace the one that users' steps share.
    fn build_internal(&self, graph: &Graph) -> Result<Step> {
        let workspace = self.0.builds.lock().workspace.clone();
        let step = self.build_together(compile::plan(&graph.trace()?, self.backend().machine()), None);
        self.0.builds.lock().workspace = workspace;
        step
    }

    fn expect_same_fingerprint(&self, ours: [i64; ASPECTS.len()]) -> Result<()> {
        let all = self.gather_from_ranks(&ours)?;
        let Some(index) = (0..all.len()).find(|&index| all[index] != all[index % ours.len()]) else { return Ok(()) };
        let rank = index / ours.len();
        let aspect = ASPECTS[index % ours.len()];
        Err(Error::RankMismatch { reason: format!("the graphs of rank 0 and rank {rank} have different {aspect}") })
    }

    fn broadcast_variables(&self, variables: &[&Variable]) -> Result<()> {
        let g = Graph::new();
        g.attempt("starting values", || {
            variables.iter().try_for_each(|Variable { port, role, .. }| {
                g.variable(port.clone(), Init::Zeros, *role)
                    .map(|variable| variable.set(variable.get().broadcast_from(0)))
            })
        });
        self.build_internal(&g)?.replay()?.wait()
    }
}
