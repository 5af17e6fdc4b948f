//! Builds a step from a graph. A build runs nothing, and one that fails leaves no trace.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::ring::{self, Frame, Ring};
use crate::backend::{Bindings, Memory, Place, Span, cuda, nvtx};
use crate::base::{Error, HostTensor, Result, Site, Value, zeroed_bytes};
use crate::compile::{self, Plan, Target};
use crate::graph::{Graph, Init, Port, Role, SEED, Trace, Variable, is_reserved};
use crate::runtime::checkpoint::Held;
use crate::runtime::ranks::Group;
use crate::runtime::variables::Stored;
use crate::runtime::{Engine, Step};

/// How a step's launches reach a GPU. Both ways give the same bits, and the CPU has only the second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Execution {
    /// As one CUDA graph, whose branches overlap.
    #[default]
    Graph,
    /// One by one on a stream, with no capture. It is slower, and easier for debuggers to follow.
    Stream,
}

/// What the builds of one engine share.
#[derive(Default)]
pub(in crate::runtime) struct Builds {
    steps: u64,
    /// The largest workspace that a step still uses. Launches run one after another, so any number
    /// of steps can share it. A step that needs more gets a new one, and the old one lives on.
    pub workspace: Weak<Memory>,
}

impl Engine {
    /// Compiles `graph` into a step, and gives its new variables their first values.
    ///
    /// It fails with the first mistake in the recording. The step does not borrow the graph.
    #[track_caller]
    pub fn capture(&self, graph: &Graph) -> Result<Step> {
        self.capture_with(graph, Execution::Graph)
    }

    /// [`capture`](Self::capture), with a choice of how the step is launched.
    #[track_caller]
    pub fn capture_with(&self, graph: &Graph, execution: Execution) -> Result<Step> {
        self.capture_by(graph, execution, compile::plan)
    }

    #[track_caller]
    pub(crate) fn capture_by(
        &self,
        graph: &Graph,
        execution: Execution,
        plan: fn(&Trace, Target) -> Plan,
    ) -> Result<Step> {
        let trace = graph.trace()?;
        let ranks = self.ranks();
        let recorded = (trace.has_collectives() || trace.is_shared).then(|| trace.clone());
        if recorded.is_some() && ranks.ignores_launcher() {
            let reason =
                "a launcher has started several ranks, but this engine is alone; make it with `Engine::from_env`";
            return Err(Error::argument("capture", reason));
        }
        if ranks.count() > 1 && execution == Execution::Stream && self.device().is_cuda() && trace.has_collectives() {
            return Err(Error::argument(
                "capture_with",
                "NCCL's collectives run only in a graph, where an abort is safe",
            ));
        }
        let trace = trace.for_rank(ranks.rank(), ranks.count())?;
        cross_compile(&trace)?;
        let planning = nvtx::range!("plan");
        let plan = plan(&trace, self.backend().target());
        drop(planning);
        let order: Option<Vec<_>> = (execution == Execution::Stream).then(|| (0..plan.launches.len()).collect());
        match recorded.filter(|_| ranks.count() > 1) {
            Some(recorded) => self.build_together(&recorded, plan, order.as_deref()),
            None => self.build(plan, order.as_deref()),
        }
    }

    #[track_caller]
    pub(crate) fn build(&self, plan: Plan, order: Option<&[usize]>) -> Result<Step> {
        drop(self.queue()?);
        let plan = Arc::new(plan);
        let allocator = &self.0.allocator;
        let compiling = nvtx::stage!("compile");
        let group = self.0.group.as_deref().filter(|_| plan.exchanges().next().is_some());
        group.into_iter().try_for_each(Group::ensure_open)?;
        let program = self.backend().compile(plan.clone(), group.map(Group::link))?;
        drop(compiling);

        let _stage = nvtx::stage!("bind", workspace = plan.workspace_bytes);
        let mut builds = self.0.builds.lock();
        let (known, held) = {
            // Finished launches may be the last owners of memory that this build needs.
            let mut queue = self.queue()?;
            queue.retire_finished()?;
            let known = plan.trace.variables.iter().map(|variable| queue.variables.matching(variable));
            (known.collect::<Result<Vec<_>>>()?, queue.variables.held.clone())
        };
        let new: Vec<_> = plan
            .trace
            .variables
            .iter()
            .zip(&known)
            .filter(|(_, known)| known.is_none())
            .map(|(variable, _)| variable)
            .collect();
        let shared =
            builds.workspace.upgrade().filter(|known| Span::whole(known.clone()).len() >= plan.workspace_bytes);
        let own = [
            if shared.is_some() { 0 } else { plan.workspace_bytes },
            plan.constant_bytes,
            ring::depth(&plan) * plan.frame.device_bytes,
        ];
        let on_device = new.iter().filter(|variable| place_of(variable) == Place::Device);
        allocator
            .device
            .afford(on_device.map(|variable| variable.port.bytes()).chain(own).fold(0, usize::saturating_add))?;

        let workspace = shared.map_or_else(|| allocator.device.block(plan.workspace_bytes).map(Arc::new), Ok)?;
        let constants = allocator.block(Place::Device, plan.constant_bytes)?;
        for (offset, values) in &plan.constants {
            // SAFETY: the memory is new, so no launch knows it.
            unsafe { self.backend().write(&constants.slice(*offset, values.bytes().len()), values.bytes())? };
        }
        let variables = self.variables_of(&plan.trace, known, &held)?;
        let still_held = held.after(&new.iter().filter_map(|variable| wanted(variable)).collect::<Vec<_>>())?;
        let frames = (0..ring::depth(&plan)).map(|_| {
            let bindings = Bindings {
                workspace: Span::whole(workspace.clone()),
                constants: constants.clone(),
                variables: variables.iter().map(|stored| stored.memory.clone()).collect(),
                host: allocator.pinned.zeros(plan.frame.host_bytes)?,
                frame: allocator.block(Place::Device, plan.frame.device_bytes)?,
                latch: self.0.latch.clone(),
                abort_flag: group.map(|group| group.abort_flag().clone()),
            };
            Ok(Frame { executable: program.clone().bind(bindings.clone(), order)?, bindings })
        });
        let frames = frames.collect::<Result<_>>()?;

        let mut queue = self.queue()?;
        for (stored, variable) in variables.into_iter().zip(&plan.trace.variables) {
            match variable.original() {
                Some(original) => queue.variables.copies.insert(stored, original),
                None => queue.variables.insert(stored),
            }
        }
        queue.variables.held = still_held;
        *builds = Builds { steps: builds.steps + 1, workspace: Arc::downgrade(&workspace) };
        queue.add_step(builds.steps);
        let output_numbers = Arc::new(plan.trace.outputs.iter().map(|(port, _)| port.name.clone()).zip(0..).collect());
        let label = format!("step {} on {}, captured at {}", builds.steps, self.device(), Site::caller());
        let label = format!("{label}, with {}", ports(&plan.trace)).into();
        Ok(Step::new(
            self.clone(),
            Ring { step: builds.steps, plan, output_numbers, frames, program, has_collectives: group.is_some(), label },
        ))
    }

    /// The memory of each variable of `trace`. New ones are not yet registered, and are initialised unless they are
    /// rounded copies, which start stale.
    fn variables_of(&self, trace: &Trace, known: Vec<Option<Stored>>, held: &Held) -> Result<Vec<Stored>> {
        let mut variables: Vec<Stored> = Vec::new();
        let mut seed: Option<u64> = None;
        let numbers: HashMap<_, usize> = trace.variables.iter().map(|variable| &variable.port.name).zip(0..).collect();
        for (variable, known) in trace.variables.iter().zip(known) {
            if let Some(stored) = known {
                variables.push(stored);
                continue;
            }
            // The device is asked first: if it has no room, the host should not fill up in vain.
            let port = variable.port.clone();
            let memory = self.0.allocator.block(place_of(variable), variable.port.bytes())?;
            if variable.role == Role::Copy {
                variables.push(Stored { port, role: variable.role, memory });
                continue;
            }
            let generated;
            let first = if let Some(loaded) = wanted(variable).map_or(Ok(None), |wanted| held.value_of(wanted))? {
                loaded
            } else if let Init::CopyOf(name) = &variable.init {
                let source = &variables[numbers[name]];
                let bytes = self.fetch(&mut *self.queue()?, source)?;
                let dtype = source.port.dtype;
                generated = HostTensor::collect(
                    port.dtype,
                    bytes.chunks_exact(dtype.size()).map(|bytes| Value::read(dtype, bytes)),
                );
                generated.bytes().into()
            } else if variable.init == Init::Zeros {
                zeroed_bytes(port.bytes())?.into()
            } else {
                let seed = match seed {
                    Some(seed) => seed,
                    None => *seed.insert(self.fetch_integer(&mut *self.queue()?, SEED)? as u64),
                };
                generated = variable.init.generate(&port, seed).expect("only a copy has no values of its own");
                generated.bytes().into()
            };
            // SAFETY: the memory is new, so no launch knows it, and every source above fills the port.
            unsafe { self.backend().write(&memory, &first)? };
            variables.push(Stored { port, role: variable.role, memory });
        }
        Ok(variables)
    }
}

fn place_of(variable: &Variable) -> Place {
    if variable.role == Role::Table { Place::Pinned } else { Place::Device }
}

/// The first few inputs and outputs, by which people know a graph.
fn ports(trace: &Trace) -> String {
    let inputs: Vec<_> = trace.inputs.iter().map(Port::name).take(4).collect();
    let outputs: Vec<_> =
        trace.outputs.iter().map(|(port, _)| port.name()).filter(|name| !is_reserved(name)).take(4).collect();
    format!("inputs {inputs:?} and outputs {outputs:?}")
}

/// What a variable asks of a checkpoint, if it belongs in one.
fn wanted(variable: &Variable) -> Option<(&Port, bool)> {
    matches!(variable.role, Role::Param | Role::State | Role::Table)
        .then_some((&variable.port, variable.role == Role::Param))
}

/// Compiles the kernels for each GPU that `REFRAIN_CROSS_COMPILE` lists, such as `sm_80,sm_90`.
#[track_caller]
fn cross_compile(trace: &Trace) -> Result<()> {
    const VARIABLE: &str = "REFRAIN_CROSS_COMPILE";
    let listed = std::env::var_os(VARIABLE).unwrap_or_default();
    for name in listed.to_string_lossy().split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let Some(Ok(capability)) = name.strip_prefix("sm_").map(str::parse) else {
            let reason = format!("{name:?} is not a GPU target such as sm_90");
            return Err(Error::argument(VARIABLE, reason));
        };
        cuda::cross_compile(&compile::plan(trace, Target::Sm(capability)), capability)?;
    }
    Ok(())
}
