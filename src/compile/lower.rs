//! Turns nodes into the scalar expressions of one kernel.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::guards::Guard;
use super::kernel::{Computed, map_lanes, own_position};
use super::{Arg, Atom, Effect, Expr, Index, Kernel, Launch, POINT, Param, Reach, Region, VECTOR_BYTES, ValueId, Work};
use crate::base::shape::{Lanes, POSITION_BITS};
use crate::base::{DType, Value, random};
use crate::graph::{Binary, Compare, NodeId, Op, Trace};

/// Memory that has no address yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Buffer {
    /// The value of a realized node.
    Node(NodeId),
    /// The value of a node, set aside before any variable changes.
    Snapshot(NodeId),
    /// What a library may use while it computes this node, or what the passes of a sort hand on.
    Scratch(NodeId),
    Output(usize),
    /// A space that is laid out already.
    Fixed(super::Space),
}

impl Buffer {
    pub fn of(trace: &Trace, id: NodeId) -> Self {
        match trace.dag[id].op {
            Op::Read(variable) => Self::Fixed(super::Space::Variable(variable)),
            _ => Self::Node(id),
        }
    }
}

/// One value that a kernel computes, and where it goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unit {
    pub node: NodeId,
    pub sink: Sink,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sink {
    /// The node is realized here.
    Own,
    /// Straight into its part of a concat.
    Piece {
        concat: NodeId,
        axis: usize,
        start: usize,
    },
    Copy(Buffer),
    /// Into the stretch of a variable that this [`Op::SliceScatter`] of it replaces.
    Stretch {
        variable: usize,
        scatter: NodeId,
    },
    Check(usize),
}

impl Unit {
    /// The loops that it needs if it is alone.
    pub fn lanes(self, trace: &Trace) -> Lanes {
        let dag = &trace.dag;
        match (&dag[self.node].op, self.sink) {
            (Op::Reduce { axes, .. }, Sink::Own) => Lanes::across(&dag[dag.operand(self.node)].shape, axes.clone()),
            _ => map_lanes(dag[self.node].count()),
        }
    }
}

/// What all kernels of a plan are built from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub trace: &'a Trace,
    pub realized: &'a [bool],
    /// Nodes to take from their [`Buffer::Snapshot`].
    pub snapshots: Option<&'a BTreeMap<NodeId, Guard>>,
}

pub(super) struct Builder<'a> {
    source: Source<'a>,
    kernel: Kernel,
    args: Vec<Arg<Buffer>>,
    checks: Vec<usize>,
    guard: Guard,
    results: Vec<(Unit, Guard)>,
    nodes: BTreeSet<NodeId>,
    /// Every element of a realized node that the kernel takes from memory.
    pub loads: Vec<(NodeId, Index)>,
    pub snapshots_read: Vec<NodeId>,
    elements: HashMap<(NodeId, Index), ValueId>,
    exprs: HashMap<(Expr, DType), ValueId>,
}

impl<'a> Source<'a> {
    pub fn builder(self, lanes: Lanes, guard: &[NodeId]) -> Builder<'a> {
        let mut builder = Builder {
            source: self,
            kernel: Kernel {
                lanes,
                params: Vec::new(),
                guard: Vec::new(),
                values: Vec::new(),
                effects: Vec::new(),
                overwritten: Vec::new(),
                product: None,
                settled: Vec::new(),
            },
            args: Vec::new(),
            checks: Vec::new(),
            guard: guard.into(),
            results: Vec::new(),
            nodes: BTreeSet::new(),
            loads: Vec::new(),
            snapshots_read: Vec::new(),
            elements: HashMap::new(),
            exprs: HashMap::new(),
        };
        for &condition in guard {
            let value = builder.element(condition, &Index::default());
            let Expr::Load { param, .. } = builder.kernel.values[value].expr else {
                unreachable!("a condition is realized")
            };
            builder.kernel.guard.push(param);
        }
        builder
    }

    /// A kernel of one unit, to see what that reads.
    pub fn probe(self, unit: Unit, lanes: Lanes, guard: &[NodeId]) -> Builder<'a> {
        let mut builder = self.builder(lanes, guard);
        builder.add(unit, true);
        builder
    }
}

impl Builder<'_> {
    pub fn value_count(&self) -> usize {
        self.kernel.values.len()
    }

    /// Adds a unit. Those that it depends on within the kernel must be there already. An `Own` unit
    /// is written to memory only if `stored`.
    pub fn add(&mut self, Unit { node, sink }: Unit, stored: bool) {
        let trace = self.source.trace;
        let (own, reach) = own_position(self.kernel.lanes, trace.dag[node].count());
        let value = if sink == Sink::Own { self.compute(node, &own) } else { self.element(node, &own) };
        self.results.extend((stored || sink != Sink::Own).then(|| (Unit { node, sink }, self.guard.clone())));
        let (buffer, whole, index) = match sink {
            Sink::Own => {
                self.elements.insert((node, own.clone()), value);
                if !stored {
                    return;
                }
                (Buffer::Node(node), node, own)
            }
            Sink::Copy(buffer) => (buffer, node, own),
            Sink::Piece { concat, axis, start } => {
                self.nodes.insert(concat);
                let mut coordinates = own.coordinates(&trace.dag[node].shape);
                coordinates[axis] = coordinates[axis].clone().shifted(start as i64);
                (Buffer::Node(concat), concat, Index::position(&coordinates, &trace.dag[concat].shape))
            }
            Sink::Stretch { variable, scatter } => {
                self.nodes.insert(scatter);
                let (axis, start) = self.stretch(scatter);
                let mut coordinates = own.coordinates(&trace.dag[node].shape);
                let size = (trace.dag[scatter].shape[axis] - trace.dag[node].shape[axis] + 1) as i64;
                coordinates[axis] = Index::atom(Atom::Value { value: start, size }).plus(&coordinates[axis], 1);
                let buffer = Buffer::Fixed(super::Space::Variable(variable));
                (buffer, scatter, Index::position(&coordinates, &trace.dag[scatter].shape))
            }
            Sink::Check(number) => {
                let witness = self.element(trace.checks[number].witness, &own);
                let key = self.numbered((number as u64) << POSITION_BITS, own);
                self.checks.push(number);
                return self.kernel.effects.push(Effect::Check { failed: value, key, witness, reach });
            }
        };
        let (param, index) = self.access(buffer, whole, index, true);
        self.kernel.effects.push(Effect::Store { param, index, value, reach });
    }

    pub fn finish(self, commits: bool) -> Launch<Buffer> {
        let work = Work::Kernels { members: vec![Arc::new(self.kernel)], commits, reports: false };
        Launch {
            checks: self.checks,
            results: self.results,
            ..Launch::new(work, self.args, self.nodes.into_iter().collect())
        }
    }

    /// The element of `node` at a row-major position.
    fn element(&mut self, node: NodeId, index: &Index) -> ValueId {
        let key = (node, index.clone());
        if let Some(&value) = self.elements.get(&key) {
            return value;
        }
        let Source { trace, realized, snapshots } = self.source;
        let value = if snapshots.is_some_and(|snapshots| snapshots.contains_key(&node)) {
            self.snapshots_read.push(node);
            self.load(Buffer::Snapshot(node), node, index)
        } else if realized[node.index()] {
            self.loads.push(key.clone());
            self.load(Buffer::of(trace, node), node, index)
        } else {
            self.compute(node, index)
        };
        self.elements.insert(key, value);
        value
    }

    fn compute(&mut self, id: NodeId, index: &Index) -> ValueId {
        let dag = &self.source.trace.dag;
        let node = &dag[id];
        let operands = dag.operands(id);
        self.nodes.insert(id);
        let mut at = |position: usize| self.element(operands[position], index);
        let expr = match &node.op {
            Op::Literal(value) => Expr::Literal(*value),
            Op::Iota => Expr::Position(index.clone()),
            Op::Detach | Op::WithGrad => return at(0),
            Op::Cast if dag[operands[0]].dtype.wide() == node.dtype.wide() => {
                let value = at(0);
                return self.narrowed(value, node.dtype);
            }
            Op::Cast => Expr::Convert(at(0)),
            Op::Unary(op) => Expr::Unary(*op, at(0)),
            Op::Binary(op) => Expr::Binary(*op, at(0), at(1)),
            Op::Compare(op) => Expr::Compare(*op, at(0), at(1)),
            Op::Select => Expr::Select(at(0), at(1), at(2)),
            Op::Gate => {
                let taken = at(1);
                let otherwise = at(2);
                Expr::Select(self.element(operands[0], &Index::default()), taken, otherwise)
            }
            Op::Uniform { stream } => Expr::Uniform {
                seed: self.element(operands[0], &Index::default()),
                draw: self.element(operands[1], &Index::default()),
                place: self.numbered(random::first_place(*stream), index.clone()),
                precision: random::precision(node.dtype),
            },
            Op::View(view) => {
                return self.element(operands[0], &index.through(view, &node.shape, &dag[operands[0]].shape));
            }
            Op::Gather { axis } => {
                let data = operands[0];
                let indices = operands[1];
                let size = dag[data].shape[*axis] as i64;
                let mut coordinates = index.coordinates(&node.shape);
                let value =
                    self.element(indices, if dag[indices].shape.len() == 1 { &coordinates[*axis] } else { index });
                coordinates[*axis] = Index::atom(Atom::Value { value: self.clamped(value, size - 1), size });
                return self.element(data, &Index::position(&coordinates, &dag[data].shape));
            }
            Op::SliceScatter { .. } => {
                let old = at(0);
                let (axis, start) = self.stretch(id);
                let mut coordinates = index.coordinates(&node.shape);
                let values = &dag[operands[1]].shape;
                let here = self.push(Expr::Position(coordinates[axis].clone()), DType::I64);
                let offset = self.push(Expr::Binary(Binary::Sub, here, start), DType::I64);
                let size = values[axis] as i64;
                let value = self.clamped(offset, size - 1);
                coordinates[axis] = Index::atom(Atom::Value { value, size });
                let new = self.element(operands[1], &Index::position(&coordinates, values));
                Expr::Select(self.push(Expr::Compare(Compare::Eq, value, offset), DType::Bool), new, old)
            }
            Op::Reduce { kind, .. } => {
                let (every, _) = own_position(self.kernel.lanes, self.kernel.lanes.elements());
                Expr::Reduce(*kind, self.element(operands[0], &every))
            }
            Op::Input(_) | Op::Scalar(_) | Op::Read(_) | Op::Constant(_) => unreachable!("it is always in memory"),
            Op::Concat { .. } | Op::Cumsum { .. } | Op::Argsort { .. } | Op::ScatterAdd { .. } => {
                unreachable!("it is never fused")
            }
            Op::Matmul(_) | Op::Epilogue(_) => {
                let sum = self.product(id, index);
                return self.narrowed(sum, node.dtype);
            }
            Op::Attention(_) | Op::Conv(_) | Op::Custom { .. } | Op::Collective(_) => unreachable!("it is never fused"),
        };
        let rounds = matches!(expr, Expr::Convert(_) | Expr::Unary(..) | Expr::Binary(..));
        let value = self.push(expr, node.dtype.wide());
        if rounds { self.narrowed(value, node.dtype) } else { value }
    }

    /// The sum of a generated product at the kernel's own position, with its bias and its addend.
    fn product(&mut self, id: NodeId, own: &Index) -> ValueId {
        let dag = &self.source.trace.dag;
        let param = self.args.len();
        self.args.push(Arg::Number(0));
        self.kernel.params.push(Param::Buffer { dtype: DType::F32, written: false, aligned: true });
        self.kernel.product = Some(param);
        let sum = self.push(Expr::Load { param, index: own.clone() }, DType::F32);
        dag.operands(id)[2..].iter().fold(sum, |sum, &term| {
            let term = self.element(term, &own.div_rem(dag[term].count()).1);
            self.push(Expr::Binary(Binary::Add, sum, term), DType::F32)
        })
    }

    /// `value` within `0..=greatest`.
    fn clamped(&mut self, value: ValueId, greatest: i64) -> ValueId {
        [(Binary::Max, 0), (Binary::Min, greatest)].into_iter().fold(value, |value, (op, bound)| {
            let bound = self.push(Expr::Literal(Value::Int(bound)), DType::I64);
            self.push(Expr::Binary(op, value, bound), DType::I64)
        })
    }

    /// The axis of an [`Op::SliceScatter`], and its clamped start.
    fn stretch(&mut self, id: NodeId) -> (usize, ValueId) {
        let dag = &self.source.trace.dag;
        let (&Op::SliceScatter { axis }, operands) = (&dag[id].op, dag.operands(id)) else { unreachable!("it is one") };
        let start = self.element(operands[2], &Index::default());
        (axis, self.clamped(start, (dag[id].shape[axis] - dag[operands[1]].shape[axis]) as i64))
    }

    /// Every op rounds to its own type, so that fusing it changes no bits.
    fn narrowed(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if dtype == dtype.wide() { value } else { self.push(Expr::Narrow(dtype, value), dtype.wide()) }
    }

    /// `number + position`. The number is an argument, so that it does not make the kernel unique.
    fn numbered(&mut self, number: u64, position: Index) -> ValueId {
        let param = self.args.len();
        self.args.push(Arg::Number(number));
        self.kernel.params.push(Param::Number);
        let [number, position] =
            [Expr::Number(param), Expr::Position(position)].map(|expr| self.push(expr, DType::I64));
        self.push(Expr::Binary(Binary::Add, number, position), DType::I64)
    }

    fn load(&mut self, buffer: Buffer, node: NodeId, index: &Index) -> ValueId {
        let (param, index) = self.access(buffer, node, index.clone(), false);
        self.push(Expr::Load { param, index }, self.source.trace.dag[node].dtype.wide())
    }

    /// The parameter for the elements that `index` reaches in the buffer of `node`, and the index
    /// from its start. Slices at different offsets thus share a kernel, and have exact byte ranges.
    fn access(&mut self, buffer: Buffer, node: NodeId, index: Index, written: bool) -> (usize, Index) {
        let node = &self.source.trace.dag[node];
        let first = index.least().max(0);
        let last = index.greatest().min(node.count() as i64 - 1);
        let bytes = first as usize * node.dtype.size()..(last as usize + 1) * node.dtype.size();
        let same =
            |arg: &Arg<Buffer>| matches!(arg, Arg::Memory(region) if region.space == buffer && region.bytes == bytes);
        let param = self.args.iter().position(same).unwrap_or(self.args.len());
        // Every buffer but a scalar starts at such a multiple.
        let aligned = bytes.len() >= VECTOR_BYTES && bytes.start.is_multiple_of(VECTOR_BYTES);
        let arg = Arg::Memory(Region { space: buffer, bytes, written });
        let kind = Param::Buffer { dtype: node.dtype, written, aligned };
        if param == self.args.len() {
            self.args.push(arg);
            self.kernel.params.push(kind);
        } else if written {
            (self.args[param], self.kernel.params[param]) = (arg, kind);
        }
        (param, index.shifted(-first))
    }

    fn push(&mut self, expr: Expr, dtype: DType) -> ValueId {
        let values = &mut self.kernel.values;
        *self.exprs.entry((expr, dtype)).or_insert_with_key(|(expr, _)| {
            let mut reach =
                expr.operands().iter().map(|&operand| values[operand].reach).max().unwrap_or(Reach::Uniform);
            if let Some(index) = expr.index() {
                index.visit(&mut |atom| {
                    if let Atom::Axis { axis, .. } = atom {
                        reach = reach.max(if *axis == POINT { Reach::Point } else { Reach::Element });
                    }
                });
            }
            let reach = if matches!(expr, Expr::Reduce(..)) { Reach::Point } else { reach };
            values.push(Computed { expr: expr.clone(), dtype, reach });
            values.len() - 1
        })
    }
}
