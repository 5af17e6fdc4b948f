//! Turns nodes into the scalar expressions of one fused kernel.
//!
//! It asks for a node's element at an index. A realized node gives a load, a view changes the index, and any other node
//! gives an expression over its operands' elements.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::random_bits::RandomBits;
use crate::base::shape::{Lanes, POSITION_BITS};
use crate::base::{DType, Value, random};
use crate::compile::ir::own_position;
use crate::compile::{
    Arg, Assignment, Atom, Buffer, ColumnSums, Destination, Effect, Expr, FusedKernel, FusedKernels, Guard, Index,
    KernelSequence, Launch, POINT, Param, Region, VECTOR_BYTES, ValueId, Work,
};
use crate::graph::{Binary, Coarse, Compare, NodeId, Op, Trace};

/// What all kernels of a plan are built from.
#[derive(Clone, Copy)]
pub(in crate::compile) struct KernelContext<'a> {
    pub trace: &'a Trace,
    pub realized: &'a [bool],
    /// Nodes to take from their [`Buffer::Snapshot`].
    snapshots: Option<&'a BTreeMap<NodeId, Guard>>,
}

pub(in crate::compile) struct KernelBuilder<'a> {
    context: KernelContext<'a>,
    kernel: FusedKernel,
    args: Vec<Arg<Buffer>>,
    checks: Vec<usize>,
    guard: Guard,
    results: Vec<(Assignment, Guard)>,
    nodes: BTreeSet<NodeId>,
    /// Every element of a realized node that the kernel takes from memory.
    pub loads: Vec<(NodeId, Index)>,
    pub snapshots_read: Vec<NodeId>,
    /// The matmul whose generated GEMM the kernel starts with.
    gemm: Option<NodeId>,
    /// Caches of the values so far: by node and index, and by expression.
    elements: HashMap<(NodeId, Index), ValueId>,
    exprs: HashMap<(Expr, DType), ValueId>,
}

impl<'a> KernelContext<'a> {
    pub fn new(trace: &'a Trace, realized: &'a [bool]) -> Self {
        Self { trace, realized, snapshots: None }
    }

    pub(super) fn with_snapshots(self, snapshots: &'a BTreeMap<NodeId, Guard>) -> Self {
        Self { snapshots: Some(snapshots), ..self }
    }

    pub fn builder(self, lanes: Lanes, guard: &[NodeId]) -> KernelBuilder<'a> {
        let mut builder = KernelBuilder {
            context: self,
            kernel: FusedKernel::empty(lanes),
            args: Vec::new(),
            checks: Vec::new(),
            guard: guard.into(),
            results: Vec::new(),
            nodes: BTreeSet::new(),
            loads: Vec::new(),
            snapshots_read: Vec::new(),
            gemm: None,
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

    /// A kernel of one assignment, built to find out what that assignment reads.
    pub fn probe(self, assignment: Assignment, lanes: Lanes, guard: &[NodeId]) -> KernelBuilder<'a> {
        let mut builder = self.builder(lanes, guard);
        builder.add(assignment, true);
        builder
    }
}

impl KernelBuilder<'_> {
    pub fn kernel(&self) -> &FusedKernel {
        &self.kernel
    }

    /// Adds an assignment. Those that it depends on within the kernel must be there already. A node that is realized
    /// here is written to memory only if `stored`.
    pub fn add(&mut self, Assignment { node, to }: Assignment, stored: bool) {
        if to == Destination::ColumnSums {
            return self.add_column_sums(node);
        }
        let trace = self.context.trace;
        let (position, level) = own_position(self.kernel.lanes, trace.dag[node].count());
        let value =
            if to == Destination::Realized { self.compute(node, &position) } else { self.element(node, &position) };
        self.results
            .extend((stored || to != Destination::Realized).then(|| (Assignment { node, to }, self.guard.clone())));
        let (buffer, container, index) = match to {
            Destination::Realized => {
                self.elements.insert((node, position.clone()), value);
                if !stored {
                    return;
                }
                (Buffer::Node(node), node, position)
            }
            Destination::ColumnSums => unreachable!("they have been added"),
            Destination::Copy(buffer) => (buffer, node, position),
            Destination::ConcatSlice { concat, axis, start } => {
                self.nodes.insert(concat);
                let mut coordinates = position.coordinates(&trace.dag[node].shape);
                coordinates[axis] = coordinates[axis].clone().shifted(start as i64);
                (Buffer::Node(concat), concat, Index::position(&coordinates, &trace.dag[concat].shape))
            }
            Destination::Slice { buffer, scatter } => {
                self.nodes.insert(scatter);
                let mut coordinates = position.coordinates(&trace.dag[node].shape);
                let (axis, start) = self.slice_start(scatter, &coordinates[0]);
                let size = (trace.dag[scatter].shape[axis] - trace.dag[node].shape[axis] + 1) as i64;
                coordinates[axis] = Index::atom(Atom::Value { value: start, size }).plus(&coordinates[axis], 1);
                (buffer, scatter, Index::position(&coordinates, &trace.dag[scatter].shape))
            }
            Destination::Check(number) => {
                let witness = self.element(trace.checks[number].witness, &position);
                let key = self.offset_position((number as u64) << POSITION_BITS, position);
                self.checks.push(number);
                return self.kernel.effects.push(Effect::Check { failed: value, key, witness, level });
            }
        };
        let (param, index) = self.access(buffer, container, index, true);
        self.kernel.effects.push(Effect::Store { param, index, value, level });
    }

    fn add_column_sums(&mut self, sums: NodeId) {
        let dag = &self.context.trace.dag;
        let Lanes { len: rows, inner: columns, .. } = Assignment::realized(sums).lanes(dag);
        let (index, level) = own_position(self.kernel.lanes, self.kernel.lanes.elements());
        let value = self.element(dag.operand(sums), &index);
        let (param, _) = self.access(Buffer::Node(sums), sums, Index::axis(POINT, dag[sums].count()), true);
        self.kernel.column_sums.get_or_insert(ColumnSums { rows, columns, params: Vec::new() }).params.push(param);
        self.kernel.effects.push(Effect::Store { param, index, value, level });
        self.nodes.insert(sums);
        self.results.push((Assignment { node: sums, to: Destination::ColumnSums }, self.guard.clone()));
    }

    pub fn finish(self, commits: bool) -> Launch<Buffer> {
        // No pass packs a sequence with other kernels, as it would a plain row kernel.
        let work = if self.kernel.column_sums.is_some() && self.kernel.accumulator.is_none() {
            Work::Sequences(vec![KernelSequence { gemm: None, stages: vec![self.kernel.into()], rows: None }])
        } else {
            Work::Fused(FusedKernels { commits, ..FusedKernels::single(self.kernel) })
        };
        let nodes = self.nodes.into_iter().collect();
        Launch { checks: self.checks, results: self.results, nodes, ..Launch::new(work, self.args) }
    }

    /// The element of `node` at a row-major position.
    fn element(&mut self, node: NodeId, index: &Index) -> ValueId {
        let key = (node, index.clone());
        if let Some(&value) = self.elements.get(&key) {
            return value;
        }
        let KernelContext { trace, realized, snapshots } = self.context;
        let value = if snapshots.is_some_and(|snapshots| snapshots.contains_key(&node)) {
            self.snapshots_read.push(node);
            self.load(Buffer::Snapshot(node), node, index)
        } else if realized[node.index()] && self.gemm != Some(node) {
            self.loads.push(key.clone());
            self.load(Buffer::of(trace, node), node, index)
        } else {
            self.compute(node, index)
        };
        self.elements.insert(key, value);
        value
    }

    /// The same element, computed here even if the node is realized.
    fn compute(&mut self, id: NodeId, index: &Index) -> ValueId {
        let dag = &self.context.trace.dag;
        let node = &dag[id];
        let operands = dag.operands(id);
        self.nodes.insert(id);
        let mut at = |position: usize| self.element(operands[position], index);
        let expr = match &node.op {
            Op::Literal(value) => Expr::Literal(*value),
            Op::Iota => Expr::Position(index.clone()),
            Op::Detach | Op::Materialize | Op::WithGrad => return at(0),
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
            Op::Uniform { stream, packing } => {
                let RandomBits { place, shift, precision } = RandomBits::of(node, *packing, index);
                Expr::Uniform {
                    seed: self.element(operands[0], &Index::default()),
                    counter: self.element(operands[1], &Index::default()),
                    position: self.offset_position(random::first_place(*stream), place),
                    precision,
                    shift: shift.map(|shift| self.push(Expr::Position(shift), DType::I64)),
                }
            }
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
                let mut coordinates = index.coordinates(&node.shape);
                let (axis, start) = self.slice_start(id, &coordinates[0]);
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
            Op::Coarse(Coarse::Matmul(_) | Coarse::GroupedMatmul(_) | Coarse::Epilogue(_)) => {
                let sum = self.gemm_sum(id, index);
                return self.narrowed(sum, node.dtype);
            }
            Op::Concat { .. } | Op::Coarse(_) => unreachable!("it is never fused"),
        };
        let rounds = matches!(expr, Expr::Convert(_) | Expr::Unary(..) | Expr::Binary(..));
        let value = self.push(expr, node.dtype.wide());
        if rounds { self.narrowed(value, node.dtype) } else { value }
    }

    /// The accumulator of a generated GEMM, plus the bias and the addend.
    fn gemm_sum(&mut self, id: NodeId, position: &Index) -> ValueId {
        let dag = &self.context.trace.dag;
        let param = *self.kernel.accumulator.get_or_insert(self.args.len());
        if self.gemm.replace(id).is_none() {
            self.args.push(Arg::Absent);
            self.kernel.params.push(Param::Buffer { dtype: DType::F32, written: false, aligned: true });
        }
        let sum = self.push(Expr::Load { param, index: position.clone() }, DType::F32);
        let terms = dag.operands(id).into_iter().skip(2).filter(|&term| dag[term].dtype.is_float());
        terms.fold(sum, |sum, term| {
            let term = self.element(term, &position.div_rem(dag[term].count()).1);
            self.push(Expr::Binary(Binary::Add, sum, term), DType::F32)
        })
    }

    /// `value` clamped to `0..=max`.
    fn clamped(&mut self, value: ValueId, max: i64) -> ValueId {
        [(Binary::Max, 0), (Binary::Min, max)].into_iter().fold(value, |value, (op, bound)| {
            let bound = self.push(Expr::Literal(Value::Int(bound)), DType::I64);
            self.push(Expr::Binary(op, value, bound), DType::I64)
        })
    }

    /// The axis of an [`Op::SliceScatter`], and its clamped start for this index of axis 0.
    fn slice_start(&mut self, id: NodeId, row: &Index) -> (usize, ValueId) {
        let dag = &self.context.trace.dag;
        let (&Op::SliceScatter { axis }, operands) = (&dag[id].op, dag.operands(id)) else { unreachable!("it is one") };
        let start = self.element(operands[2], &row.div_rem(dag[operands[2]].count()).1);
        (axis, self.clamped(start, (dag[id].shape[axis] - dag[operands[1]].shape[axis]) as i64))
    }

    /// Every op rounds to its own type, so that fusing it changes no bits.
    fn narrowed(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if dtype == dtype.wide() { value } else { self.push(Expr::Narrow(dtype, value), dtype.wide()) }
    }

    /// `number + position`. The number is an argument, so that kernels which differ only in it share their code.
    fn offset_position(&mut self, number: u64, position: Index) -> ValueId {
        let param = self.args.len();
        self.args.push(Arg::Number(number));
        self.kernel.params.push(Param::Number);
        let [number, position] =
            [Expr::Number(param), Expr::Position(position)].map(|expr| self.push(expr, DType::I64));
        self.push(Expr::Binary(Binary::Add, number, position), DType::I64)
    }

    fn load(&mut self, buffer: Buffer, node: NodeId, index: &Index) -> ValueId {
        let (param, index) = self.access(buffer, node, index.clone(), false);
        self.push(Expr::Load { param, index }, self.context.trace.dag[node].dtype.wide())
    }

    /// The parameter for the elements that `index` reaches in the buffer of `node`, and the index
    /// from its start. Slices at different offsets thus share a kernel, and have exact byte ranges.
    fn access(&mut self, buffer: Buffer, node: NodeId, index: Index, written: bool) -> (usize, Index) {
        let node = &self.context.trace.dag[node];
        let first = index.lower_bound().max(0);
        let last = index.upper_bound().min(node.count() as i64 - 1);
        let bytes = first as usize * node.dtype.size()..(last as usize + 1) * node.dtype.size();
        let same =
            |arg: &Arg<Buffer>| matches!(arg, Arg::Memory(region) if region.space == buffer && region.bytes == bytes);
        let param = self.args.iter().position(same).unwrap_or(self.args.len());
        // Every buffer but a scalar starts at a multiple of `VECTOR_BYTES`.
        let aligned = bytes.len() >= VECTOR_BYTES && bytes.start.is_multiple_of(VECTOR_BYTES);
        let arg = Arg::Memory(Region { space: buffer, bytes, written });
        let kind = Param::Buffer { dtype: node.dtype, written, aligned };
        if param == self.args.len() {
            self.args.push(arg);
            self.kernel.params.push(kind);
        } else if written {
            self.args[param] = arg;
            self.kernel.params[param] = kind;
        }
        (param, index.shifted(-first))
    }

    /// The value of `expr`, which is added unless the kernel has it already.
    fn push(&mut self, expr: Expr, dtype: DType) -> ValueId {
        *self.exprs.entry((expr, dtype)).or_insert_with_key(|(expr, _)| self.kernel.push(expr.clone(), dtype))
    }
}
