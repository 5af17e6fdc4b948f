//! Matmuls. On a GPU one goes to cuBLASLt, unless a generated kernel, which fuses with its users, is as fast.

use super::lowering::{LoweredOp, within};
use super::strides::matrix;
use super::{GemmTiling, OpKernel, OpNode, PersistentTiling, flags, grouped_gemm, precision_name};
use crate::base::{DType, shape};
use crate::compile::cost::partial_sum_bytes;
use crate::compile::ir::ALIGNMENT;
use crate::compile::{
    Arg, ArgList, Buffer, GemmMethod, GeneratedGemm, GeneratedGemmArgs, KernelSequence, Launch, Machine, VECTOR_BYTES,
    Work, kernel_args,
};
use crate::graph::{Coarse, Cost, Dag, Epilogue, EpiloguePart, Grouped, NodeId, Op};

/// `batch` matmuls of an `m` by `k` and a `k` by `n` matrix, into a row-major result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gemm {
    pub dtype: DType,
    /// That of the right operand in memory. On the CPU it may have 16 bits where `dtype` is `f32`.
    pub right_dtype: DType,
    /// On a GPU it may be `f32` where `dtype` has 16 bits.
    pub result_dtype: DType,
    pub tf32: bool,
    pub batch: usize,
    /// If it is set, the batch is of groups, which share out `m` or `k` among themselves.
    pub grouped: Option<Grouped>,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub left: MatrixLayout,
    pub right: MatrixLayout,
    /// Whether the address of each operand is a multiple of 16.
    pub aligned: [bool; 2],
    pub bias: bool,
    pub addend: bool,
    pub outputs: GemmOutputs,
}

kernel_args! {
    struct GemmArgs for Gemm {
        left: In,
        right: In,
        /// Where each group ends.
        ends: OptionalIn,
        /// The first of the [`GemmOutputs`].
        result: Out,
        /// cuBLASLt's workspace.
        scratch: OptionalOut,
        bias: OptionalIn,
        addend: OptionalIn,
        second_result: OptionalOut,
    }
}

/// The [parts](EpiloguePart) that a GEMM stores, in order. Only 16-bit ones on a GPU have any but the sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GemmOutputs {
    Sum,
    Gelu,
    GeluAndSum,
    SumAndRowSums,
}

/// The memory layout of a GEMM operand, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatrixLayout {
    pub column_major: bool,
    /// The distance between rows, or between columns if it is column-major.
    pub leading_dim: usize,
    pub batch_stride: usize,
}

impl Gemm {
    /// The GEMM that gives the sum of a matmul, with or without an epilogue.
    pub(in crate::compile) fn of(dag: &Dag, id: NodeId, machine: Machine) -> Self {
        Self::with_operands(dag, &dag[id].op, [0, 1].map(|side| dag.operands(id)[side]), machine).0
    }

    /// The GEMM of `op` on these matrices, and the two that it reads. TF32 holds any 16-bit float, so a GPU takes two
    /// operands that have been widened from one such type as they were.
    pub(in crate::compile) fn with_operands(
        dag: &Dag,
        op: &Op,
        operands: [NodeId; 2],
        machine: Machine,
    ) -> (Self, [NodeId; 2]) {
        let result_dtype = dag[operands[0]].dtype;
        let sources = operands.map(|x| if dag[x].op == Op::Cast { dag.operand(x) } else { x });
        let is_widened = matches!(sources.map(|x| dag[x].dtype), [DType::BF16, DType::BF16] | [DType::F16, DType::F16]);
        let takes_sources = is_widened && op.is_matmul() && machine.uses_tf32(op.precision(), result_dtype);
        let operands = if takes_sources { sources } else { operands };
        let dtype = dag[operands[0]].dtype;
        let [batch @ .., m, k] = &dag[operands[0]].shape[..] else { unreachable!("the node was admitted") };
        let [left, right] = operands.map(|operand| matrix(dag, operand));
        let epilogue = epilogue(op);
        let gemm = Self {
            dtype,
            right_dtype: dtype,
            result_dtype,
            tf32: machine.uses_tf32(op.precision(), dtype),
            batch: shape::count(batch),
            grouped: None,
            m: *m,
            n: dag[operands[1]].shape[batch.len() + 1],
            k: *k,
            left: left.layout,
            right: right.layout,
            aligned: [left, right].map(|operand| (operand.elements.start * dtype.size()).is_multiple_of(VECTOR_BYTES)),
            bias: epilogue.is_some_and(|op| op.bias),
            addend: epilogue.is_some_and(|op| op.addend),
            outputs: GemmOutputs::Sum,
        };
        (gemm, operands)
    }

    /// Whether every row of the operands and of the result starts at a multiple of 16 bytes.
    pub(in crate::compile) fn is_aligned(&self) -> bool {
        let strides = [self.left, self.right].map(|side| [side.leading_dim, side.batch_stride]);
        let starts_vector = |elements: &usize| (elements * self.dtype.size()).is_multiple_of(VECTOR_BYTES);
        self.aligned == [true; 2] && strides.as_flattened().iter().chain([&self.n]).all(starts_vector)
    }

    /// The bytes of cuBLASLt's workspace. A GEMM with a large `k` and a small result needs room for the partial sums of
    /// split-K. Any other needs next to nothing.
    fn scratch_bytes(&self) -> usize {
        const MIN_BYTES: usize = 4 << 10;
        (MIN_BYTES + partial_sum_bytes(self)).next_multiple_of(ALIGNMENT)
    }
}

fn epilogue(op: &Op) -> Option<Epilogue> {
    if let Op::Coarse(Coarse::Epilogue(op)) = *op { Some(op) } else { None }
}

/// Which part of an epilogue a matmul's node is.
fn part_of(op: &Op) -> EpiloguePart {
    epilogue(op).map_or(EpiloguePart::Sum, |op| op.part)
}

pub(super) fn lower(node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let part = |wanted| node.parts.iter().find(|&&id| part_of(&node.dag[id].op) == wanted).map(|&id| node.written(id));
    let (outputs, result, second_result) =
        match [EpiloguePart::Sum, EpiloguePart::Gelu, EpiloguePart::RowSums].map(part) {
            [sum, None, Some(row_sums)] => (GemmOutputs::SumAndRowSums, sum, Some(row_sums)),
            [Some(sum), Some(gelu), _] => (GemmOutputs::GeluAndSum, Some(gelu), Some(sum)),
            [None, Some(gelu), _] => (GemmOutputs::Gelu, Some(gelu), None),
            [sum, None, None] => (GemmOutputs::Sum, sum, None),
        };
    let matrices = [node.operands[0], node.operands[1]];
    let (gemm, matrices) = Gemm::with_operands(node.dag, &node.result().op, matrices, node.machine);
    let mut gemm = Gemm { outputs, ..gemm };
    let [left, mut right] = matrices.map(|operand| matrix(node.dag, operand));
    if let Some(narrow) = narrow_source(node, &gemm, right.node) {
        right.node = narrow;
        gemm.right_dtype = node.dag[narrow].dtype;
    }
    let scratch_bytes = gemm.scratch_bytes();
    // A diagnosis may need only the row sums, which cuBLASLt does not give without the matmul.
    let unused_result = || node.scratch(scratch_bytes..scratch_bytes + gemm.m * gemm.n * gemm.dtype.size(), true);
    let args = GemmArgs {
        left: node.elements(left.node, &left.elements, false),
        right: node.elements(right.node, &right.elements, false),
        ends: Arg::Absent,
        result: result.unwrap_or_else(unused_result),
        scratch: node.machine.gpu().map(|_| node.scratch(0..scratch_bytes, true)).into(),
        bias: gemm.bias.then(|| node.read(node.operands[2])).into(),
        addend: gemm.addend.then(|| node.read(node.operands[node.operands.len() - 1])).into(),
        second_result: second_result.into(),
    };
    vec![node.launch(gemm, args)]
}

/// If `right` is widened from 16 bits, and the CPU's GEMM does better to widen it itself, the 16-bit node.
fn narrow_source(node: &OpNode<'_>, gemm: &Gemm, right: NodeId) -> Option<NodeId> {
    /// With more rows, the GEMM is bound by arithmetic and splits its work by rows.
    const MAX_ROWS: usize = 64;
    /// Sixteen widened columns of this depth fill a thread's scratch memory.
    const MAX_DEPTH: usize = 1 << 14;
    let is_thin = gemm.batch == 1 && gemm.m <= MAX_ROWS && gemm.k <= MAX_DEPTH && gemm.dtype == DType::F32;
    let source =
        (node.machine == Machine::Cpu && is_thin && node.dag[right].op == Op::Cast).then(|| node.dag.operand(right))?;
    [DType::BF16, DType::F16].contains(&node.dag[source].dtype).then_some(source)
}

/// The generated kernel for a node, if it is a matmul that is faster with one.
pub(super) fn generated(node: &OpNode<'_>) -> Option<GeneratedGemm> {
    let op = &node.result().op;
    if let Op::Coarse(Coarse::GroupedMatmul(op)) = op {
        let (gemm, _) = grouped_gemm::describe(op, node);
        let method = GemmMethod::Persistent(PersistentTiling::choose(&gemm, node.machine)?);
        return Some(GeneratedGemm { gemm, method, prefetchable: [false; 2] });
    }
    let gives_only_sum = node.parts.len() == 1 && part_of(op) == EpiloguePart::Sum;
    if !gives_only_sum || !(op.is_matmul() || epilogue(op).is_some()) {
        return None;
    }
    let gemm = Gemm { bias: false, addend: false, ..Gemm::of(node.dag, node.id, node.machine) };
    // A persistent GEMM rounds its results before any bias could be added.
    let persistent = || PersistentTiling::choose(&gemm, node.machine).filter(|_| op.is_matmul());
    let small = GemmTiling::choose(&gemm, node.machine).map(GemmMethod::Small);
    let method = small.or_else(|| persistent().map(GemmMethod::Persistent))?;
    Some(GeneratedGemm { gemm, method, prefetchable: [false; 2] })
}

impl LoweredOp {
    /// Puts this generated GEMM in front of the launch of the fused kernel that is its epilogue.
    pub fn with_epilogue(&self, dag: &Dag, mut launch: Launch<Buffer>) -> Launch<Buffer> {
        let Work::Fused(epilogue) = launch.work else { unreachable!("an epilogue is a fused kernel") };
        launch.work =
            Work::Sequences(vec![KernelSequence { gemm: self.generated, stages: epilogue.members, rows: None }]);
        let GemmArgs { left, right, ends, .. } = GemmArgs::from_list(&self.launches[0].args);
        let args = GeneratedGemmArgs { left, right, ends }.into_list();
        // The epilogue's own cost has its bias, its addend and its stores.
        let reading = Cost::of_moving(&dag.nodes(&dag.operands(self.parts[0])[..2]), &[]);
        launch.op_cost = within(reading, &args).with_flops(self.launches[0].op_cost.flops);
        launch.args.splice(..0, args);
        launch
    }
}

impl OpKernel for Gemm {
    fn kind(&self) -> &'static str {
        self.grouped.map_or("matmul", Grouped::name)
    }

    fn details(&self) -> String {
        let Self { dtype, tf32, batch, m, n, k, bias, addend, outputs, .. } = *self;
        let batch = match self.grouped {
            Some(_) => format!("{batch} groups in "),
            None if batch > 1 => format!("{batch} of "),
            None => String::new(),
        };
        let gelu = matches!(outputs, GemmOutputs::Gelu | GemmOutputs::GeluAndSum);
        let row_sums = outputs == GemmOutputs::SumAndRowSums;
        let epilogue = flags([
            (bias, "bias"),
            (addend, "addend"),
            (gelu, "gelu"),
            (row_sums, "row sums"),
            (self.result_dtype != dtype, "into f32"),
        ]);
        format!("{} {batch}{m} x {k} x {n}{epilogue}", precision_name(dtype, tf32))
    }

    fn why_unfused(&self) -> &'static str {
        match self.grouped {
            Some(_) => "this grouped matmul has a kernel of its own",
            None => "a matmul is a library call, which takes and gives whole buffers",
        }
    }

    fn is_library_call(&self) -> bool {
        self.grouped.is_none()
    }

    fn matmul_type(&self) -> Option<(DType, bool)> {
        Some((self.dtype, self.tf32))
    }
}
