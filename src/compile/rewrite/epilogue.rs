//! The `epilogues` pass: moves into a matmul the ops after it that a library's GEMM can do itself.
//!
//! | Rule | Applies when |
//! |---|---|
//! | `epilogue-bias` | Adding the bias is the matmul's only use |
//! | `epilogue-addend` | The add is its only use, and the addend is another matmul or is in memory anyway |
//! | `epilogue-gelu` | On 16-bit tensor cores, whose results are no more exact than the fast `tanh` that it uses |
//! | `epilogue-bias-gradient` | There too, if the weight's gradient reads the same matrix, and that is small |
//!
//! ReLU is left to the fused kernels, since cuBLASLt defines its own as `max(x, 0)`, with no promise to pass NaN on.

use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::shape::Lanes;
use crate::base::{DType, Value};
use crate::compile::ops::strides::{matrix, unreshaped};
use crate::compile::{Gemm, GemmTiling, GpuSpec, Machine, PersistentTiling};
use crate::graph::{Binary, Coarse, Dag, Epilogue, EpiloguePart, GELU_TANH, NodeId, Op, Reduce, Trace, Unary, View};

/// The largest matrix whose rows a GEMM sums on the side. That saves launches, but the GEMMs that can do it are
/// slower than others, which costs a large one more than a pass over the matrix.
const MAX_SUMMED_ELEMENTS: usize = 1 << 20;

/// The op that takes a node's place, but for a reshape. The ids are those of the old DAG.
#[derive(Clone)]
struct Replacement {
    op: Epilogue,
    matmul: NodeId,
    operands: SmallVec<[NodeId; 4]>,
}

pub(in crate::compile) fn epilogues(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let mut finder = EpilogueFinder { dag: &trace.dag, roots: trace.roots().collect(), found: HashMap::new() };
    trace.dag.ids().for_each(|id| finder.visit(id, machine));
    let found = finder.found;
    let replace = |rewriter: &mut Rewriter<'_>, id| Some(replace(rewriter, id, found.get(&id)?));
    (!found.is_empty()).then(|| Rewriter::new(trace, machine, log).rebuild(trace, replace))
}

fn replace(rewriter: &mut Rewriter<'_>, id: NodeId, Replacement { op, matmul, operands }: &Replacement) -> NodeId {
    let old = rewriter.old;
    let node = &old[id];
    let rules = [
        ("epilogue-bias", op.part == EpiloguePart::Sum && op.bias),
        ("epilogue-addend", op.part == EpiloguePart::Sum && op.addend),
        ("epilogue-gelu", op.part == EpiloguePart::Gelu),
        ("epilogue-bias-gradient", op.part == EpiloguePart::RowSums),
    ];
    rules.into_iter().filter(|&(_, applies)| applies).for_each(|(rule, _)| rewriter.log.fired(rule, node));

    // A bias's gradient may be recorded before the views that the matmul takes, so those are made early.
    let operands = operands.iter().map(|&operand| {
        let mut views: Vec<_> = std::iter::successors(Some(operand), |&x| (x > id).then(|| old.operand(x))).collect();
        let source = rewriter.new_id(views.pop().expect("it starts with the operand"));
        views.into_iter().rev().fold(source, |inner, view| rewriter.add(old[view].clone(), &[inner]))
    });
    let operands: Vec<_> = operands.collect();
    let result = rewriter.apply(if op.part == EpiloguePart::Sum { &old[*matmul] } else { node }, *op, &operands);
    rewriter.reshape(node, &node.shape, result)
}

struct EpilogueFinder<'a> {
    dag: &'a Dag,
    roots: HashSet<NodeId>,
    found: HashMap<NodeId, Replacement>,
}

impl EpilogueFinder<'_> {
    fn visit(&mut self, matmul: NodeId, machine: Machine) {
        let dag = self.dag;
        let (Op::Coarse(Coarse::Matmul(op)), &[(2..), (2..)]) = (&dag[matmul].op, &dag[matmul].shape[..]) else {
            return;
        };
        let dtype = dag[matmul].dtype;
        // The CPU widens 16-bit matmuls, and cuBLASLt has no epilogues in `f64`.
        if dtype == DType::F64 || (machine == Machine::Cpu && dtype != DType::F32) {
            return;
        }
        let gemm = Gemm::of(dag, matmul, machine);
        // A persistent GEMM fuses all of these by itself.
        let is_persistent = PersistentTiling::choose(&gemm, machine).is_some();
        if gemm.dtype != dtype || is_persistent || machine.gpu().and_then(|gpu| gpu.split_depth(&gemm)).is_some() {
            return;
        }
        let op = Epilogue { part: EpiloguePart::Sum, precision: op.precision, bias: false, addend: false };
        let (end, sum) = self.with_terms(Replacement { op, matmul, operands: dag.operands(matmul)[..].into() });

        let on_tensor_cores =
            machine.gpu().is_some_and(GpuSpec::has_mma) && dtype != DType::F32 && is_aligned(dag, matmul);
        let second = if on_tensor_cores && !sum.op.addend { self.second_part(end, &sum) } else { None };
        // A generated GEMM fuses any activation by itself.
        let second =
            second.filter(|&(_, part)| part != EpiloguePart::Gelu || GemmTiling::choose(&gemm, machine).is_none());
        if let Some((id, part)) = second {
            self.found.insert(id, Replacement { op: Epilogue { part, ..sum.op }, ..sum.clone() });
        }
        if end != matmul || second.is_some() {
            self.found.insert(end, sum);
        }
    }

    fn only_user(&self, id: NodeId) -> Option<NodeId> {
        self.dag.only_user(id).filter(|&user| !self.roots.contains(&id) && self.dag[id].round == self.dag[user].round)
    }

    /// The last node of the sum that starts with the matmul, and the matmul with that sum's bias and addend.
    fn with_terms(&self, mut sum: Replacement) -> (NodeId, Replacement) {
        let dag = self.dag;
        let columns = dag[sum.matmul].shape[1];
        let is_row = |id: NodeId| dag[id].count() == columns && dag[id].shape.last() == Some(&columns);
        let mut end = sum.matmul;
        let mut current = sum.matmul;
        while let Some(user) = self.only_user(current) {
            if dag[user].op == Op::Binary(Binary::Add) {
                let term = dag.operands(user).into_iter().find(|&term| term != current).expect("it is used once");
                if !sum.op.bias && dag[term].op == Op::View(View::Broadcast) && is_row(dag.operand(term)) {
                    sum.op.bias = true;
                    sum.operands.insert(2, dag.operand(term));
                } else if !sum.op.addend && self.is_in_memory(unreshaped(dag, term), sum.matmul) {
                    sum.op.addend = true;
                    sum.operands.push(term);
                } else {
                    break;
                }
                end = user;
            } else if dag[user].op != Op::View(View::Reshape) {
                break;
            }
            current = user;
        }
        (end, sum)
    }

    /// Whether a node is in memory whatever becomes of `matmul`. Of two matmuls, the later takes the earlier as its addend.
    fn is_in_memory(&self, id: NodeId, matmul: NodeId) -> bool {
        match self.dag[id].op {
            Op::Input(_) | Op::Read(_) => true,
            Op::Coarse(Coarse::Matmul(_)) => id < matmul,
            _ => self.found.get(&id).is_some_and(|other| other.op.part != EpiloguePart::RowSums),
        }
    }

    /// The users of `id`, or of a reshape of it, whose op is `wanted`.
    fn users(&self, id: NodeId, wanted: impl Fn(&Op) -> bool) -> Vec<NodeId> {
        let dag = self.dag;
        let reshapes = dag.users(id).filter(|&user| dag[user].op == Op::View(View::Reshape));
        [id].into_iter().chain(reshapes).flat_map(|id| dag.users(id)).filter(|&user| wanted(&dag[user].op)).collect()
    }

    /// A node that the GEMM of `sum`, which ends at `end`, can give as well. Both are computed in `f32` and then rounded.
    fn second_part(&self, end: NodeId, sum: &Replacement) -> Option<(NodeId, EpiloguePart)> {
        let dag = self.dag;
        let left = sum.operands[0];
        let casts = |id: NodeId, dtype: DType| {
            self.users(id, |op| *op == Op::Cast).into_iter().filter(move |&cast| dag[cast].dtype == dtype)
        };
        let rounded = |wide: NodeId| {
            let mut casts = casts(wide, dag[left].dtype);
            casts.find(|&id| !self.found.contains_key(&id) && dag[id].round == dag[sum.matmul].round)
        };
        let gelu =
            casts(end, DType::F32).find_map(|x| dag.users(x).filter(|&user| is_gelu(dag, user, x)).find_map(rounded));
        if let Some(gelu) = gelu {
            return Some((gelu, EpiloguePart::Gelu));
        }

        // In a weight's gradient the left operand is the transposed output gradient, whose column sums are the bias's.
        let is_transposed = matches!(dag[left].op, Op::View(View::Permute(_)));
        if sum.op.bias || !is_transposed || dag[left].count() > MAX_SUMMED_ELEMENTS {
            return None;
        }
        let columns = Lanes { outer: 1, len: dag[left].shape[1], inner: dag[left].shape[0] };
        let sums_columns = |&id: &NodeId| match &dag[id].op {
            Op::Reduce { kind: Reduce::Sum, axes } => {
                Lanes::across(&dag[dag.operand(id)].shape, axes.clone()) == columns
            }
            _ => false,
        };
        let sums = casts(unreshaped(dag, dag.operand(left)), DType::F32)
            .flat_map(|wide| self.users(wide, |op| matches!(op, Op::Reduce { .. })))
            .filter(sums_columns)
            .find_map(rounded)?;
        let exists_by_then = |&operand: &NodeId| dag.through_views(operand).any(|id| id < sums);
        sum.operands.iter().all(exists_by_then).then_some((sums, EpiloguePart::RowSums))
    }
}

/// Whether every row of a 16-bit matmul's operands and result starts at a multiple of 16 bytes.
fn is_aligned(dag: &Dag, matmul: NodeId) -> bool {
    dag.operands(matmul).into_iter().all(|operand| {
        let strided = matrix(dag, operand);
        let sizes = [strided.elements.start, strided.layout.leading_dim, dag[operand].shape[0], dag[operand].shape[1]];
        sizes.iter().all(|size| size.is_multiple_of(8))
    })
}

/// Whether `id` is `x * sigmoid(a * (x + b * x^3))`, as `gelu_tanh` records it.
fn is_gelu(dag: &Dag, id: NodeId, x: NodeId) -> bool {
    // If `id` is `op` of a node that `is_known` and another, in either order, that other one.
    let other_operand = |id: NodeId, op: Binary, is_known: &dyn Fn(NodeId) -> bool| match dag.operands(id)[..] {
        [a, b] if dag[id].op == Op::Binary(op) && is_known(a) => Some(b),
        [a, b] if dag[id].op == Op::Binary(op) && is_known(b) => Some(a),
        _ => None,
    };
    let beside_x = |id, op| other_operand(id, op, &|operand| operand == x);
    let unscaled = |id, factor: f64| {
        other_operand(id, Binary::Mul, &|operand| dag[operand].op == Op::Literal(Value::Float(factor).cast(DType::F32)))
    };
    let cubed = || {
        let sigmoid = beside_x(id, Binary::Mul).filter(|&sigmoid| dag[sigmoid].op == Op::Unary(Unary::Sigmoid))?;
        let polynomial = unscaled(dag.operand(sigmoid), GELU_TANH[0])?;
        let cube = unscaled(beside_x(polynomial, Binary::Add)?, GELU_TANH[1])?;
        beside_x(beside_x(cube, Binary::Mul)?, Binary::Mul)
    };
    cubed() == Some(x)
}
