//! Lowers a recording of PyTorch's ATen ops to a [`Graph`]. The Python package in `python/` makes the recording.
//!
//! - `program`: the recording, which arrives as JSON
//! - `buffers`, `strided`: PyTorch's storages and views, which become pure values here
//! - `call`, `ops/`: the arguments of one op, and each op as a composition
//! - `loops`: the calls between a `loop` and its `loop_end`, as one scan
//! - `collectives`: those of `torch.distributed`, in a fixed order
//! - `host`: the single numbers that the host computes itself, such as an optimizer's step count
//!
//! The recording has no views and no in-place ops. Each operand and each result is a strided view of a buffer, so aliases
//! behave as in PyTorch by construction.

mod buffers;
mod call;
mod collectives;
mod host;
mod loops;
mod ops;
mod program;
mod strided;

use self::buffers::Buffers;
use self::call::{Call, Recordings};
pub(crate) use self::host::HostProgram;
use self::host::HostValues;
pub use self::ops::lowered_ops;
use self::program::{AtenProgram, RecordedCall};
pub(crate) use self::program::{BufferKind, ResultUse};
use crate::base::{Error, Result};
use crate::graph::{CustomOp, Graph, Mistake, Mode, NodeId, Precision, Recorded, Round, Tensor};

/// The message of the check that a launch takes the branch that was recorded.
pub(crate) const OTHER_BRANCH: &str = "the step takes another branch than the recorded one";

/// A recording as a graph, with what a caller has to know of its ports.
#[derive(Debug)]
pub struct Lowered {
    graph: Graph,
    /// The kind of each input.
    pub(crate) inputs: Vec<BufferKind>,
    pub(crate) host: HostProgram,
    pub(crate) results: Vec<(ResultSource, ResultUse)>,
    /// Whether a launch may turn out to take another branch.
    pub(crate) has_branches: bool,
    skips_branches: bool,
    pub(crate) ranks: usize,
    pub(crate) signature: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ResultSource {
    /// The value with this number among those of the [`HostProgram`].
    Host(usize),
    /// The graph's output with this number.
    Output(usize),
}

/// What the calls of one recording share.
struct Lowering<'g> {
    graph: &'g Graph,
    program: &'g AtenProgram,
    fallbacks: &'g [CustomOp],
    buffers: Buffers<'g>,
    recordings: Recordings<'g>,
    host_values: HostValues,
    /// The conditions that the host checks before a launch.
    assumptions: Vec<NodeId>,
    has_branches: bool,
    /// The element that the last collective has carried for the next.
    token: Option<Tensor<'g>>,
}

impl Lowered {
    /// Lowers the JSON of a recording. `fallbacks` are its calls of PyTorch's own kernels, and `values` has the bytes of
    /// each variable, for a graph that an engine is to own.
    pub fn new(json: &str, fallbacks: &[CustomOp], values: &[&[u8]]) -> Result<Self> {
        let program: AtenProgram =
            serde_json::from_str(json).map_err(|error| Error::argument("a recording", error.to_string()))?;
        let graph = Graph::new();
        graph.borrow_variables(program.inputs().map(|kind| kind == BufferKind::Input).collect());
        let mut lowering = Lowering {
            graph: &graph,
            program: &program,
            fallbacks,
            buffers: Buffers::declare(&graph, &program, values),
            recordings: Recordings::default(),
            host_values: HostValues::default(),
            assumptions: Vec::new(),
            has_branches: false,
            token: None,
        };
        graph.check()?;
        lowering.lower_all(&program.calls);
        graph.check()?;
        let finished = graph.attempt_from(program.origin(0, "return"), || lowering.finish());
        let has_branches = lowering.has_branches && program.ranks == 1;
        let skips_branches = lowering.has_branches && !has_branches;
        graph.check()?;
        let (host, results) = finished.ok_or_else(|| Error::argument("a recording", "its results are malformed"))?;
        let AtenProgram { ranks, signature, .. } = program;
        let inputs = program.inputs().collect();
        Ok(Self { inputs, graph, host, results, has_branches, skips_branches, ranks, signature })
    }

    /// Whether the caller has to check the recording's branches before each launch. A graph with collectives leaves them
    /// out, since a failed launch would end the communicator.
    pub fn skips_branches(&self) -> bool {
        self.skips_branches
    }

    /// The number of ranks that it is for.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The graph, for dumps and profiles.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }
}

impl<'g> Lowering<'g> {
    /// It stops at the first mistake.
    fn lower_all(&mut self, mut calls: &'g [RecordedCall]) {
        while let Some(first) = calls.first().filter(|_| self.graph.check().is_ok()) {
            let own;
            (own, calls) = calls.split_at(loops::extent(calls));
            match own {
                [start, body @ .., end] => self.lower(end, |lowering| lowering.scan(start, body, end)),
                _ => self.lower(first, |lowering| lowering.results_of(first)),
            }
        }
    }

    fn lower(&mut self, recorded: &RecordedCall, results: impl FnOnce(&mut Self) -> Recorded<Vec<Tensor<'g>>>) {
        let graph = self.graph;
        let place = &self.program.places[recorded.place];
        let origin = self.program.origin(recorded.place, &recorded.label);
        let precision = if place.tf32 { Precision::Tf32 } else { Precision::Strict };
        let lower = || results(self).and_then(|values| self.write_results(recorded, values));
        // Whether a layer trains is settled by the ops that PyTorch has called.
        graph.with_mode(Mode::Train, || {
            graph.with_precision(precision, || {
                graph.with_provenance(origin.clone(), Round(place.round), || graph.attempt_from(origin, lower))
            })
        });
    }

    fn write_results(&mut self, recorded: &RecordedCall, values: Vec<Tensor<'g>>) -> Recorded<()> {
        let mut results = recorded.results.iter().zip(values);
        results.try_for_each(|(view, value)| view.map_or(Ok(()), |view| self.buffers.write(view, value)))
    }

    fn results_of(&mut self, recorded: &'g RecordedCall) -> Recorded<Vec<Tensor<'g>>> {
        let call = Call::new(self.graph, self.program, recorded, &mut self.buffers)?;
        match &*recorded.op {
            "assume" => self.assume(call.tensor("self")?)?,
            "require" => self.graph.require(call.tensor("self")?, call.text("message").unwrap_or_default()),
            "require_finite" => self.graph.require_finite(call.tensor("self")?),
            "fallback" => return self.fall_back(&call),
            "collective" => return self.collective(&call),
            "recorded" => return self.recordings.forward(&call),
            "vjp" => return self.recordings.vjp(&call),
            _ => return call.lower(),
        }
        Ok(Vec::new())
    }

    fn assume(&mut self, condition: Tensor<'g>) -> Recorded<()> {
        if self.host_values.contains(condition)? {
            self.assumptions.push(condition.id()?);
        } else {
            self.has_branches = true;
            if self.program.ranks == 1 {
                self.graph.require(condition, OTHER_BRANCH);
            }
        }
        Ok(())
    }

    /// A kernel of PyTorch's, on flat operands. Its last output says whether it has run without an error.
    fn fall_back(&self, call: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
        let op = self.fallbacks.get(call.size("number")?).ok_or(Mistake::argument("there is no such kernel"))?;
        let operands = Vec::from_iter(call.tensors("operands")?.into_iter().map(|operand| operand.flatten(0)));
        let mut results = self.graph.custom(op, &operands);
        if call.flag("may_fail")? {
            results.pop().into_iter().for_each(|has_run| self.graph.require(has_run, "PyTorch's kernel has failed"));
        }
        Ok(results)
    }

    fn finish(&mut self) -> Recorded<(HostProgram, Vec<(ResultSource, ResultUse)>)> {
        if self.program.commits {
            self.buffers.commit();
        }
        let mut on_host = Vec::new();
        let mut results = Vec::new();
        for (name, view, destination) in &self.program.results {
            let value = self.buffers.read(*view)?;
            let is_number = matches!(destination, ResultUse::Number | ResultUse::Scalar(_));
            let source = if is_number && self.host_values.contains(value)? {
                on_host.push(value.id()?);
                ResultSource::Host(on_host.len() - 1)
            } else {
                self.graph.output(name, value);
                ResultSource::Output(results.len() - on_host.len())
            };
            results.push((source, *destination));
        }
        self.token.into_iter().for_each(|token| self.graph.output("the order of the collectives", token));
        Ok((self.graph.with_dag(|dag| HostProgram::new(dag, &self.assumptions, &on_host)), results))
    }
}
