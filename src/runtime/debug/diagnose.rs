//! Finds the op that made a NaN or an infinity.
//!
//! The failed launch changed nothing, and its scalars and inputs are kept, so it can run again. The second run updates
//! nothing, and probes the result of every op that leads to the failed check. Fusion changes no op's bits, so the
//! probes see the same values as the failed launch did.

use std::fmt;
use std::sync::Arc;

use crate::base::{DType, Error, Result, Shape, Site, Value};
use crate::compile::{self, Plan};
use crate::graph::{Compare, Dag, Node, NodeId, Op, Origin, Phase, Port, Reduce, Trace, Unary, View};
use crate::runtime::Engine;
use crate::runtime::replay::SavedFeeds;

const PROBES: &str = "probes";
/// A probe's finding is one of these, or 0 if all elements are finite.
const INFINITE: u8 = 1;
const NAN: u8 = 2;

/// A launch that failed `require_finite`.
pub(in crate::runtime) struct NonFiniteLaunch {
    pub launch: u64,
    pub plan: Arc<Plan>,
    pub check: usize,
    pub feeds: SavedFeeds,
    /// The variables, if the engine does not own them.
    pub borrowed: Option<Vec<crate::backend::Span>>,
}

/// The first op of a launch that made a NaN or an infinity; see [`Engine::diagnose`].
#[derive(Clone, Debug)]
pub struct Diagnosis {
    launch: u64,
    op: &'static str,
    /// The name of an input, scalar or variable that brought the value in.
    name: Option<String>,
    is_nan: bool,
    origin: Origin,
}

impl Diagnosis {
    /// The launch's number.
    pub fn launch(&self) -> u64 {
        self.launch
    }

    /// The op, such as `log` or `div`. It is `input`, `scalar` or `read` if the value came from outside.
    pub fn op(&self) -> &str {
        self.op
    }

    /// The method that recorded the op, such as `layer_norm`.
    pub fn call(&self) -> &str {
        &self.origin.call
    }

    /// The scopes around that call, joined by `/`.
    pub fn scope(&self) -> &str {
        &self.origin.scope
    }

    /// The line of that call.
    pub fn site(&self) -> &Site {
        &self.origin.site
    }

    /// Whether the op belongs to the call's gradient.
    pub fn is_backward(&self) -> bool {
        self.origin.phase == Phase::Backward
    }

    /// Whether it made a NaN, and not only infinities.
    pub fn is_nan(&self) -> bool {
        self.is_nan
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launch = self.launch;
        let value = if self.is_nan { "NaN" } else { "an infinity" };
        match &self.name {
            Some(name) => write!(f, "launch {launch} started with {value} in {name:?} ({})", self.origin),
            None => write!(f, "in launch {launch}, `{}` made {value} in {}", self.op, self.origin),
        }
    }
}

impl Engine {
    /// After an [`Error::NotFinite`], runs that launch again op by op, and names the first op that
    /// made a NaN or infinity which reached the check. Infinities that come from constants, such as
    /// attention masks, are passed over.
    ///
    /// It changes nothing. It has to be called before any variable changes again.
    #[track_caller]
    pub fn diagnose(&self) -> Result<Diagnosis> {
        let at = Site::caller();
        let failed_launch = || {
            let reason = "no launch has failed `require_finite` since the variables last changed".to_owned();
            let queue = match self.drained_queue() {
                Err(Error::NotFinite { .. }) => self.queue(),
                other => other,
            };
            queue?.non_finite_launch.clone().ok_or(Error::InvalidArgument {
                what: "diagnose".to_owned(),
                reason,
                at: at.clone(),
            })
        };
        let failure = failed_launch()?;
        let trace = &zero_unchosen_branches(&failure.plan.trace);
        let dag = &trace.dag;
        let failed = trace.checks[failure.check].failed;
        let reaches_check = dag.ancestors([failed], |_| true);
        let probed: Vec<_> = dag.ids().filter(|&id| reaches_check[id.index()] && dag[id].dtype.is_float()).collect();

        let mut findings = vec![0; dag.len()];
        if !probed.is_empty() {
            let plan = compile::plan(&with_probes(trace, &probed), self.backend().machine());
            let mut step = self.build_on(plan, None, failure.borrowed.clone())?;
            step.restore_feeds(&failure.feeds)?;
            probed
                .iter()
                .zip(step.replay()?.vec::<u8>(PROBES)?)
                .for_each(|(id, finding)| findings[id.index()] = finding);
        }
        // Another thread may have changed the variables meanwhile.
        failed_launch()?;

        let culprit = find_culprit(dag, failed, &findings);
        let name = match dag[culprit].op {
            Op::Input(number) => Some(&*trace.inputs[number].name),
            Op::Scalar(number) => Some(&*trace.scalars[number].name),
            Op::Read(number) => trace.variables[number].original().or(Some(&trace.variables[number].port.name)),
            _ => None,
        };
        let Node { op, origin, .. } = dag[culprit].clone();
        Ok(Diagnosis {
            launch: failure.launch,
            op: op.name(),
            name: name.map(str::to_owned),
            is_nan: findings[culprit.index()] == NAN,
            origin,
        })
    }
}

/// `trace` with each branch of a select or gate zeroed wherever that branch is not chosen. The results stay the same,
/// but a non-finite value that is never chosen does not appear to flow through the select.
fn zero_unchosen_branches(trace: &Trace) -> Trace {
    let mut dag = Dag::default();
    let mut renumbered = Vec::<NodeId>::new();
    for id in trace.dag.ids() {
        let node = &trace.dag[id];
        let mut operands: Vec<_> = trace.dag.operands(id).iter().map(|operand| renumbered[operand.index()]).collect();
        if let (Op::Select | Op::Gate, true, &[mask, a, b]) = (&node.op, node.dtype.is_float(), &operands[..]) {
            let zero = dag.push(Node { op: Op::Literal(Value::Float(0.0)), ..node.clone() }, &[]);
            operands = vec![mask, dag.push(node.clone(), &[mask, a, zero]), dag.push(node.clone(), &[mask, zero, b])];
        }
        renumbered.push(dag.push(node.clone(), &operands));
    }
    trace.with_dag(dag, |id| renumbered[id.index()])
}

/// `trace` with no effects, and one output that holds a finding for each of `probed`.
fn with_probes(trace: &Trace, probed: &[NodeId]) -> Trace {
    let mut dag = trace.dag.clone();
    let probes: Vec<_> = probed
        .iter()
        .map(|&id| {
            let Node { dtype, round, origin, .. } = dag[id].clone();
            let count = dag[id].count();
            let mut push = |op, dtype, len: usize, operands: &[NodeId]| {
                dag.push(Node { op, dtype, shape: [len][..].into(), round, origin: origin.clone() }, operands)
            };
            let x = push(Op::View(View::Reshape), dtype, count, &[id]);
            let [finite, infinite, nan] =
                [0, INFINITE, NAN].map(|code| push(Op::Literal(Value::Int(code.into())), DType::U8, count, &[]));
            let size = push(Op::Unary(Unary::Abs), dtype, count, &[x]);
            let infinity = push(Op::Literal(Value::Float(f64::INFINITY)), dtype, count, &[]);
            let is_infinite = push(Op::Compare(Compare::Eq), DType::Bool, count, &[size, infinity]);
            let is_nan = push(Op::Compare(Compare::Ne), DType::Bool, count, &[x, x]);
            let unless_nan = push(Op::Select, DType::U8, count, &[is_infinite, infinite, finite]);
            let codes = push(Op::Select, DType::U8, count, &[is_nan, nan, unless_nan]);
            push(Op::Reduce { kind: Reduce::Max, axes: 0..1 }, DType::U8, 1, &[codes])
        })
        .collect();
    let shape = Shape::from_slice(&[probes.len()]);
    let all = dag.push(Node { op: Op::Concat { axis: 0 }, shape: shape.clone(), ..dag[probes[0]].clone() }, &probes);
    let outputs = vec![(Port { name: PROBES.to_owned(), dtype: DType::U8, shape }, all)];
    Trace { outputs, updates: Vec::new(), writes: Vec::new(), checks: Vec::new(), ..trace.with_dag(dag, |id| id) }
}

/// The earliest op from which non-finite values flow to the check, along a path on which every op has some.
fn find_culprit(dag: &Dag, failed: NodeId, findings: &[u8]) -> NodeId {
    // An infinity is deliberate, like an attention mask, if it is a constant or comes only from deliberate ones.
    let mut deliberate = vec![false; dag.len()];
    let mut tainted = vec![false; dag.len()];
    for id in dag.ids().filter(|id| findings[id.index()] != 0) {
        let any = |flags: &[bool]| dag.operands(id).iter().any(|operand| flags[operand.index()]);
        let is_constant = matches!(dag[id].op, Op::Literal(_) | Op::Constant(_));
        deliberate[id.index()] =
            findings[id.index()] == INFINITE && (is_constant || (any(&deliberate) && !any(&tainted)));
        tainted[id.index()] = !deliberate[id.index()];
    }
    let earliest = |is_bad: &dyn Fn(NodeId) -> bool| {
        // Walk back through the check's boolean mask to the checked floats, and from there only through non-finite
        // values.
        let mut seen = vec![false; dag.len()];
        let mut pending = vec![failed];
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut seen[id.index()], true) {
                let in_mask = |operand: NodeId| !dag[id].dtype.is_float() && !dag[operand].dtype.is_float();
                let skipped = usize::from(dag[id].op == Op::Gate);
                // A comparison's second operand is the infinity that the check compares with, which is not a culprit.
                let followed = if matches!(dag[id].op, Op::Compare(_)) { 1 } else { usize::MAX };
                pending.extend(
                    dag.operands(id)
                        .into_iter()
                        .skip(skipped)
                        .take(followed)
                        .filter(|&operand| in_mask(operand) || is_bad(operand)),
                );
            }
        }
        dag.ids().find(|&id| seen[id.index()] && is_bad(id))
    };
    earliest(&|id| tainted[id.index()]).or_else(|| earliest(&|id| findings[id.index()] != 0)).unwrap_or(failed)
}
