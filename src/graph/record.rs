//! `Graph`: the recording, and the one function through which every node enters it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::io::Write;
use std::panic::Location;

use smallvec::SmallVec;

use super::blocks::BlockContext;
use super::grad::CustomRule;
use super::recompute::RecomputeLog;
use super::variable::{Binding, is_reserved, refuse_reserved};
use super::{
    CheckKind, Misfit, Mistake, Node, NodeId, Op, Operand, Origin, Port, Recorded, RecordedCheck, Role, Tensor,
    TensorType, Term, Trace, View, taken_flag,
};
use crate::base::{DType, Element, Error, HostTensor, IntoShape, Label, Result, Shape, Site, Value, shape};

/// The most checks that one graph may hold. The latch reserves one more number for a failure on another rank.
pub(crate) const MAX_CHECKS: usize = (1 << (64 - shape::POSITION_BITS)) - 1;

/// What a recording call does. Hundreds of ops pass one, and the box lets them share one compiled copy of the code around it.
type BoxedBody<'a, T> = Box<dyn FnOnce() -> Recorded<T> + 'a>;

/// A recording of one step. It needs no device; [`Engine::capture`](crate::Engine::capture) builds it.
///
/// Recording calls return no `Result`. The first mistake is kept with the caller's line, ops on its
/// result do nothing, and [`check`](Self::check) or `capture` reports it.
#[derive(Default)]
pub struct Graph {
    pub(super) state: RefCell<GraphState>,
}

#[derive(Default)]
pub(super) struct GraphState {
    pub trace: Trace,
    /// The current value of each variable of the trace, at this point of the recording.
    pub bindings: Vec<Binding>,
    pub variable_numbers: HashMap<String, usize>,
    /// For each read of a variable after a `set`, the variable's first read.
    pub first_reads: HashMap<NodeId, NodeId>,
    /// The node of each input and scalar, which share one set of names.
    fed: HashMap<String, NodeId>,
    output_names: HashSet<String>,
    pub context: BlockContext,
    /// The user's call that is being recorded. Calls that it makes in turn keep this origin.
    pub origin: Option<Origin>,
    /// For each node, the `when` block or the loop that it was recorded in.
    pub node_blocks: Vec<u32>,
    /// By the number of a loop and of a variable that its body has used.
    pub variable_carries: BTreeMap<(u32, usize), NodeId>,
    pub block_count: u32,
    pub unfinished_loops: usize,
    /// For each `set` in an open `when` block, the variable and its previous value.
    pub overwritten: Vec<(usize, NodeId)>,
    pub random_streams: u32,
    /// The seed and the counter that random ops take in place of the engine's generator.
    pub generator: Option<[NodeId; 2]>,
    /// The size of the tables of all resizings so far.
    pub tap_count: usize,
    pub recomputed: RecomputeLog,
    /// The rule of each [`Op::WithGrad`].
    pub custom_rules: HashMap<NodeId, CustomRule>,
    pub error: Option<Error>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a tensor that [`Step::feed`](crate::Step::feed) supplies for every launch.
    #[track_caller]
    pub fn input(&self, name: impl AsRef<str>, dtype: DType, shape: impl IntoShape) -> Tensor<'_> {
        let port = Port { name: name.as_ref().to_owned(), dtype, shape: shape.into_shape().into() };
        self.attempt("input", || self.declare(port, Op::Input, |trace| &mut trace.inputs))
            .unwrap_or(Tensor::invalid(self))
    }

    /// Declares a number that [`Step::set`](crate::Step::set) may change before any launch.
    #[track_caller]
    pub fn scalar(&self, name: impl AsRef<str>, dtype: DType) -> Tensor<'_> {
        let port = Port { name: name.as_ref().to_owned(), dtype, shape: Shape::new() };
        self.attempt("scalar", || self.declare(port, Op::Scalar, |trace| &mut trace.scalars))
            .unwrap_or(Tensor::invalid(self))
    }

    /// A tensor of fixed values, in row-major order. They are copied at once.
    #[track_caller]
    pub fn constant<T: Element>(&self, values: &[T], shape: impl IntoShape) -> Tensor<'_> {
        let shape = shape.into_shape();
        self.call("constant", || {
            let count = legal_count(&shape)?;
            if values.len() != count {
                return Err(Mistake::shape(format!("{count} values for shape {shape:?}"), &[values.len()]));
            }
            let copy = HostTensor::new(values, [count]).map_err(|_| Mistake::OutOfMemory(size_of_val(values)))?;
            self.push(Op::Constant(copy), T::DTYPE, &shape, &[])
        })
    }

    /// Names a result that each [`Run`](crate::Run) holds.
    #[track_caller]
    pub fn output<'g>(&'g self, name: impl AsRef<str>, value: impl Operand<'g>) {
        let name = name.as_ref();
        let value = Term::of(value);
        self.attempt("output", || {
            refuse_reserved(name)?;
            self.add_output(name.to_owned(), value.to_tensor(self)?)?;
            if self.state.borrow().context.blocks.is_empty() {
                return Ok(());
            }
            self.add_output(taken_flag(name), self.ones(DType::Bool, []))
        });
    }

    pub(super) fn add_output(&self, name: String, value: Tensor<'_>) -> Recorded<()> {
        self.refuse_in_loop("an output or a print")?;
        let port = Port { name, dtype: value.dtype(), shape: value.dims()? };
        let node = self.if_taken(value)?;
        let mut state = self.state.borrow_mut();
        if !state.output_names.insert(port.name.clone()) {
            return Err(Mistake::name(&port.name, "is already an output; give each output its own name"));
        }
        state.trace.outputs.push((port, node));
        Ok(())
    }

    /// Fails any launch in which `condition`, a single boolean, is false, with
    /// [`Error::RequirementFailed`] and this message. Such a launch changes no variable.
    #[track_caller]
    pub fn require<'g>(&'g self, condition: impl Operand<'g>, message: impl Into<String>) {
        let condition = Term::of(condition);
        let kind = CheckKind::Required { message: message.into() };
        self.attempt("require", || self.fail_where(kind, !self.single_mask(condition)?, None));
    }

    /// Fails any launch in which `value` holds a NaN or an infinity, with [`Error::NotFinite`].
    /// Such a launch changes no variable.
    #[track_caller]
    pub fn require_finite<'g>(&'g self, value: impl Operand<'g>) {
        let value = Term::of(value);
        self.attempt("require_finite", || self.fail_where(CheckKind::Finite, !value.to_tensor(self)?.isfinite(), None));
    }

    /// The inputs, in order of declaration.
    pub fn inputs(&self) -> Vec<Port> {
        self.state.borrow().trace.inputs.clone()
    }

    /// The scalars, in order of declaration.
    pub fn scalars(&self) -> Vec<Port> {
        self.state.borrow().trace.scalars.clone()
    }

    /// The outputs, in order of declaration.
    pub fn outputs(&self) -> Vec<Port> {
        let all = &self.state.borrow().trace.outputs;
        all.iter().map(|(port, _)| port).filter(|port| !is_reserved(&port.name)).cloned().collect()
    }

    /// The variables that a checkpoint holds of this graph, in order of declaration: all but its `data`.
    pub fn variables(&self) -> Vec<Port> {
        let all = &self.state.borrow().trace.variables;
        let saved = all.iter().filter(|own| own.role != Role::Data && !is_reserved(&own.port.name));
        saved.map(|own| own.port.clone()).collect()
    }

    /// Returns the first mistake in the recording, if there is one.
    pub fn check(&self) -> Result<()> {
        self.state.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// Makes all ranks capture the graph together, as if it had a collective.
    pub(crate) fn share(&self) {
        self.state.borrow_mut().trace.is_shared = true;
    }

    /// The recording so far, as the compiler takes it.
    pub(crate) fn trace(&self) -> Result<Trace> {
        self.check()?;
        let state = self.state.borrow();
        if state.unfinished_loops > 0 {
            return Err(Error::argument("the graph", "the body of a loop has not returned".to_owned()));
        }
        let updates = state.bindings.iter().enumerate().filter_map(|(number, binding)| Some((number, binding.next?)));
        Ok(Trace { updates: updates.collect(), ..state.trace.clone() })
    }

    /// Records one call by the user. A mistake in `body` is kept, and gives `None`.
    #[track_caller]
    pub(crate) fn attempt<T>(&self, call: &'static str, body: impl FnOnce() -> Recorded<T>) -> Option<T> {
        self.attempt_in_scope("", call, body)
    }

    /// [`attempt`](Self::attempt) inside one more scope. Unlike a closure passed to `scope`, it
    /// keeps the caller's line.
    #[track_caller]
    pub(crate) fn attempt_in_scope<T>(
        &self,
        name: &str,
        call: &'static str,
        body: impl FnOnce() -> Recorded<T>,
    ) -> Option<T> {
        self.attempt_from(self.origin_in_scope(name, call), body)
    }

    /// [`attempt_in_scope`](Self::attempt_in_scope) for a layer or an optimizer. `made` is the line that constructed
    /// it, which is used if the caller's line is unknown.
    #[track_caller]
    pub(crate) fn attempt_for<T>(
        &self,
        made: &'static Location<'static>,
        name: &str,
        call: &'static str,
        body: impl FnOnce() -> Recorded<T>,
    ) -> Option<T> {
        let mut origin = self.origin_in_scope(name, call);
        if self.state.borrow().origin.is_none() {
            origin.site = Site::users_call().or(self.state.borrow().context.dyn_caller).unwrap_or(made).into();
        }
        self.attempt_from(origin, body)
    }

    pub(crate) fn attempt_from<T>(&self, origin: Origin, body: impl FnOnce() -> Recorded<T>) -> Option<T> {
        let mut value = None;
        self.attempt_boxed(origin, Box::new(|| body().map(|result| value = Some(result))));
        value
    }

    fn attempt_boxed(&self, origin: Origin, body: BoxedBody<'_, ()>) {
        if let Err(mistake) = self.with_origin(origin.clone(), body) {
            self.keep_first_error(mistake.into_error(&origin));
        }
    }

    /// The origin that a call made now would have.
    #[track_caller]
    pub(crate) fn origin_in_scope(&self, name: &str, call: &'static str) -> Origin {
        let state = self.state.borrow();
        let scope = state.context.scope_with(name);
        state.origin.clone().unwrap_or(Origin {
            call: Label::Static(call),
            scope,
            site: Site::caller(),
            phase: state.context.phase,
        })
    }

    /// [`attempt`](Self::attempt) for a call that gives a tensor.
    #[track_caller]
    pub(crate) fn call<'g>(&'g self, call: &'static str, body: impl FnOnce() -> Recorded<Tensor<'g>>) -> Tensor<'g> {
        self.call_boxed(call, Box::new(body))
    }

    #[track_caller]
    fn call_boxed<'g>(&'g self, call: &'static str, body: BoxedBody<'_, Tensor<'g>>) -> Tensor<'g> {
        let first_new_node = self.node_count();
        let is_user_call = self.state.borrow().origin.is_none();
        let result = self.attempt(call, || {
            let result = body()?;
            // A call that is a no-op still gives a new node. Otherwise the gradient with respect to its result would
            // include the other users of its operand, but only for some shapes.
            if is_user_call && result.id()?.index() < first_new_node {
                return self.push(Op::View(View::Reshape), result.dtype(), &result.dims()?, &[result]);
            }
            Ok(result)
        });
        result.unwrap_or(Tensor::invalid(self))
    }

    fn keep_first_error(&self, error: Option<Error>) {
        let mut state = self.state.borrow_mut();
        state.error = state.error.take().or(error);
    }

    pub(super) fn origin(&self) -> Origin {
        self.state.borrow().origin.clone().expect("nodes are made inside `attempt`")
    }

    /// Adds a node whose type and shape follow from its operands.
    pub(crate) fn apply(&self, op: impl Into<Op>, operands: &[Tensor<'_>]) -> Recorded<Tensor<'_>> {
        self.add_node(op.into(), None, &self.own_ids(operands)?)
    }

    /// Adds a node whose operands leave its type or shape open, such as a cast or a reshape.
    pub(super) fn push(
        &self,
        op: impl Into<Op>,
        dtype: DType,
        shape: &[usize],
        operands: &[Tensor<'_>],
    ) -> Recorded<Tensor<'_>> {
        self.add_node(op.into(), Some(&TensorType::new(dtype, shape)), &self.own_ids(operands)?)
    }

    fn own_ids(&self, operands: &[Tensor<'_>]) -> Recorded<SmallVec<[NodeId; 3]>> {
        operands.iter().map(|&operand| self.own(operand)?.id()).collect()
    }

    /// Adds a node, on operands from any `when` block. The methods of `Tensor` check their arguments first, since they
    /// can give better advice than the shape rule.
    pub(super) fn add_node(&self, op: Op, declared: Option<&TensorType>, operands: &[NodeId]) -> Recorded<Tensor<'_>> {
        self.try_add_node(op.clone(), declared, operands)?
            .map_err(|_| Mistake::argument(format!("`{}` {}", op.name(), op.signature())))
    }

    /// Adds a node, or says why the op's shape rule refuses it.
    pub(super) fn try_add_node(
        &self,
        op: Op,
        declared: Option<&TensorType>,
        operands: &[NodeId],
    ) -> Recorded<Result<Tensor<'_>, Misfit>> {
        declared.map(|declared| legal_count(&declared.shape)).transpose()?;
        let origin = self.origin();
        let state = &mut *self.state.borrow_mut();
        let TensorType { dtype, shape } = match state.trace.dag.result_type(&op, operands, declared) {
            Ok(result) => result,
            Err(misfit) => return Ok(Err(misfit)),
        };
        legal_count(&shape)?;
        state.node_blocks.push(state.context.innermost_block());
        let node = Node { op, dtype, shape, round: state.context.round, origin };
        Ok(Ok(Tensor::new(self, state.trace.dag.push(node, operands))))
    }

    pub(crate) fn literal(&self, value: Value, dtype: DType, shape: &[usize]) -> Recorded<Tensor<'_>> {
        self.push(Op::Literal(value.rounded(dtype)), dtype, shape, &[])
    }

    /// Checks that `tensor` is valid, belongs to this graph, and does not come from a `when` block or a loop that has ended.
    pub(crate) fn own<'t>(&self, tensor: Tensor<'t>) -> Recorded<Tensor<'t>> {
        if !std::ptr::eq(self, tensor.graph()) {
            return Err(Mistake::Foreign);
        }
        let state = self.state.borrow();
        let block = state.node_blocks[tensor.id()?.index()];
        if block == 0 || state.context.open_blocks().any(|open| open == block) {
            Ok(tensor)
        } else {
            Err(Mistake::Escaped(state.trace.dag[tensor.id()?].origin.site.clone()))
        }
    }

    /// Adds a check that fails the launch if any element of `failed` is true. The error reports that element of
    /// `witness`.
    pub(super) fn fail_where(&self, kind: CheckKind, failed: Tensor<'_>, witness: Option<Tensor<'_>>) -> Recorded<()> {
        let witness = match witness {
            Some(witness) => witness,
            None => self.literal(Value::Int(0), DType::I64, &failed.dims()?)?,
        };
        let check = RecordedCheck {
            kind,
            failed: self.if_taken(failed)?,
            witness: self.if_taken(witness)?,
            origin: self.origin(),
        };
        let checks = &mut self.state.borrow_mut().trace.checks;
        if checks.len() == MAX_CHECKS {
            return Err(Mistake::argument(format!("a graph holds at most {MAX_CHECKS} checks")));
        }
        checks.push(check);
        Ok(())
    }

    /// Adds an input or a scalar. Declaring the same one again gives the same tensor.
    fn declare(&self, port: Port, op: fn(usize) -> Op, list: fn(&mut Trace) -> &mut Vec<Port>) -> Recorded<Tensor<'_>> {
        let op = op(list(&mut self.state.borrow_mut().trace).len());
        let earlier = self.state.borrow().fed.get(&port.name).copied();
        if let Some(id) = earlier {
            let node = &self.state.borrow().trace.dag[id];
            if node.op.name() == op.name() && node.dtype == port.dtype && node.shape == port.shape {
                return Ok(Tensor::new(self, id));
            }
            let reason =
                format!("is already {} {}{:?}; give one of them another name", node.op.name(), node.dtype, node.shape);
            return Err(Mistake::name(&port.name, reason));
        }
        let tensor = self.unconditionally(|| self.push(op, port.dtype, &port.shape, &[]))?;
        let mut state = self.state.borrow_mut();
        state.fed.insert(port.name.clone(), tensor.id()?);
        list(&mut state.trace).push(port);
        Ok(tensor)
    }
}

/// The number of elements of a shape that came from a user.
pub(super) fn legal_count(dims: &[usize]) -> Recorded<usize> {
    if shape::is_legal(dims) { Ok(shape::count(dims)) } else { Err(Mistake::SizeOverflow(dims.to_vec())) }
}

impl Drop for Graph {
    /// The result of a mistake has no axes and no parts, so indexing them panics before `capture` can
    /// report the cause.
    fn drop(&mut self) {
        if let (true, Some(error)) = (std::thread::panicking(), &self.state.get_mut().error) {
            _ = writeln!(std::io::stderr(), "note: the graph that was being recorded held a mistake: {error}");
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state.borrow();
        f.debug_struct("Graph").field("nodes", &state.trace.dag.len()).field("error", &state.error).finish()
    }
}
