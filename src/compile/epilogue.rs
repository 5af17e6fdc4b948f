//! Finds the ops around a matrix product that a GEMM can do itself.
//!
//! | Epilogue | Taken when |
//! |---|---|
//! | A bias | It is the product's only use |
//! | An addend | It is the only use, and another product or a tensor that is in memory anyway |
//! | `gelu_tanh` | On 16-bit tensor cores, whose results are no more exact than the fast `tanh` that it uses |
//! | A bias's gradient | There too, if the weight's gradient reads the same matrix, and that is small |
//!
//! ReLU is left to the fused kernels, since cuBLASLt defines its own as `max(x, 0)`, with no promise to pass NaN on.

use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

use super::reduction::parts_of_depth;
use super::strides::{matrix, unreshaped};
use super::whole::describe;
use super::{Target, tiles};
use crate::base::shape::Lanes;
use crate::base::{DType, Value};
use crate::graph::{Binary, Dag, Epilogue, EpiloguePart, GELU_TANH, NodeId, Op, Reduce, Trace, Unary, View};

/// The largest matrix whose rows a GEMM sums on the side. That saves launches, but the GEMMs that can do it are
/// slower than others, which costs a large one more than a pass over the matrix.
const SUMMED_ELEMENTS: usize = 1 << 20;

/// What stands for a node, but for its shape.
#[derive(Clone)]
pub(super) struct Absorbed {
    pub op: Epilogue,
    pub product: NodeId,
    pub operands: SmallVec<[NodeId; 4]>,
}

struct Finder<'a> {
    dag: &'a Dag,
    roots: HashSet<NodeId>,
    found: HashMap<NodeId, Absorbed>,
}

pub(super) fn find(trace: &Trace, target: Target) -> HashMap<NodeId, Absorbed> {
    let dag = &trace.dag;
    let mut finder = Finder { dag, roots: trace.roots().collect(), found: HashMap::new() };
    for product in dag.ids() {
        let (Op::Matmul(precision), &[(2..), (2..)]) = (&dag[product].op, &dag[product].shape[..]) else { continue };
        let dtype = dag[product].dtype;
        let operands = dag.operands(product)[..].into();
        // The CPU widens 16-bit products, and cuBLASLt has no epilogues in `f64`.
        if dtype == DType::F64 || (target == Target::Cpu && dtype != DType::F32) {
            continue;
        }
        let described = describe(dag, product, target).0;
        if parts_of_depth(&described, target) > 1 {
            continue;
        }
        let op = Epilogue { part: EpiloguePart::Sum, precision: *precision, bias: false, addend: false };
        let (end, sum) = finder.with_terms(Absorbed { op, product, operands });
        let on_tensor_cores = matches!(target, Target::Sm(80..)) && dtype != DType::F32 && is_aligned(dag, product);
        let side = if on_tensor_cores && !sum.op.addend { finder.second_part(end, &sum) } else { None };
        // A generated product takes in any activation by fusion.
        let side = side.filter(|&(_, part)| part != EpiloguePart::Gelu || tiles::choose(&described, target).is_none());
        if let Some((id, part)) = side {
            finder.found.insert(id, Absorbed { op: Epilogue { part, ..sum.op }, ..sum.clone() });
        }
        if end != product || side.is_some() {
            finder.found.insert(end, sum);
        }
    }
    finder.found
}

/// Whether every row of the operands and of the result starts at a multiple of 16 bytes.
fn is_aligned(dag: &Dag, product: NodeId) -> bool {
    let operands = dag.operands(product).into_iter().flat_map(|operand| {
        let placed = matrix(dag, operand);
        [placed.elements.start, placed.layout.pitch, dag[operand].shape[0], dag[operand].shape[1]]
    });
    operands.into_iter().all(|size| size.is_multiple_of(8))
}

impl Finder<'_> {
    fn only_user(&self, id: NodeId) -> Option<NodeId> {
        self.dag.only_user(id).filter(|&user| !self.roots.contains(&id) && self.same_round(id, user))
    }

    fn same_round(&self, a: NodeId, b: NodeId) -> bool {
        self.dag[a].origin.pass.round == self.dag[b].origin.pass.round
    }

    /// The product with what is added to it, and the last node of that sum.
    fn with_terms(&self, mut sum: Absorbed) -> (NodeId, Absorbed) {
        let dag = self.dag;
        let mut end = sum.product;
        let mut cursor = sum.product;
        let columns = dag[sum.product].shape[1];
        while let Some(user) = self.only_user(cursor) {
            if dag[user].op == Op::Binary(Binary::Add) {
                let other = dag.operands(user).into_iter().find(|&other| other != cursor).expect("it is used once");
                let is_row = |id: NodeId| dag[id].count() == columns && dag[id].shape.last() == Some(&columns);
                let stored = unreshaped(dag, other);
                if !sum.op.bias && dag[other].op == Op::View(View::Broadcast) && is_row(dag.operand(other)) {
                    sum.op.bias = true;
                    sum.operands.insert(2, dag.operand(other));
                } else if !sum.op.addend && self.is_stored(stored, sum.product) {
                    sum.op.addend = true;
                    sum.operands.push(other);
                } else {
                    break;
                }
                end = user;
            } else if dag[user].op != Op::View(View::Reshape) {
                break;
            }
            cursor = user;
        }
        (end, sum)
    }

    /// Whether a node is in memory whatever becomes of `product`. Of two products, the later takes the earlier.
    fn is_stored(&self, id: NodeId, product: NodeId) -> bool {
        match self.dag[id].op {
            Op::Input(_) | Op::Read(_) => true,
            Op::Matmul(_) => id < product,
            _ => self.found.get(&id).is_some_and(|other| other.op.part != EpiloguePart::RowSums),
        }
    }

    /// `id`, and the reshapes of it.
    fn reshapes(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        [id].into_iter().chain(self.dag.users(id).filter(|&user| self.dag[user].op == Op::View(View::Reshape)))
    }

    /// The users of `id` or of its reshapes that have a wanted op.
    fn users(&self, id: NodeId, wanted: impl Fn(&Op) -> bool) -> Vec<NodeId> {
        self.reshapes(id).flat_map(|id| self.dag.users(id)).filter(|&user| wanted(&self.dag[user].op)).collect()
    }

    /// A node that the GEMM of `sum`, which ends at `end`, can give as well.
    fn second_part(&self, end: NodeId, sum: &Absorbed) -> Option<(NodeId, EpiloguePart)> {
        let dag = self.dag;
        let left = sum.operands[0];
        let casts = |id: NodeId, dtype: DType| {
            self.users(id, |op| *op == Op::Cast).into_iter().filter(move |&cast| dag[cast].dtype == dtype)
        };
        let rounded = |wide: NodeId| {
            casts(wide, dag[left].dtype).find(|&id| !self.found.contains_key(&id) && self.same_round(id, sum.product))
        };
        let gelu =
            casts(end, DType::F32).find_map(|x| dag.users(x).filter(|&user| is_gelu(dag, user, x)).find_map(rounded));
        if let Some(gelu) = gelu {
            return Some((gelu, EpiloguePart::Gelu));
        }
        if sum.op.bias || !matches!(dag[left].op, Op::View(View::Permute(_))) || dag[left].count() > SUMMED_ELEMENTS {
            return None;
        }
        let columns = Lanes { outer: 1, len: dag[left].shape[1], inner: dag[left].shape[0] };
        let sums_columns = |&id: &NodeId| match &dag[id].op {
            Op::Reduce { kind: Reduce::Sum, axes } => {
                Lanes::across(&dag[dag.operand(id)].shape, axes.clone()) == columns
            }
            _ => false,
        };
        let wide = casts(unreshaped(dag, dag.operand(left)), DType::F32);
        let sums = wide
            .flat_map(|wide| self.users(wide, |op| matches!(op, Op::Reduce { .. })))
            .filter(sums_columns)
            .find_map(rounded)?;
        let is_known = |&operand: &NodeId| dag.through_views(operand).any(|id| id < sums);
        sum.operands.iter().all(is_known).then_some((sums, EpiloguePart::RowSums))
    }
}

/// Whether `id` is `x * sigmoid(a * (x + b * x^3))`, as `gelu_tanh` records it.
fn is_gelu(dag: &Dag, id: NodeId, x: NodeId) -> bool {
    let beside = |id: NodeId, op: Binary, known: &dyn Fn(NodeId) -> bool| match dag.operands(id)[..] {
        [a, b] if dag[id].op == Op::Binary(op) => {
            [(a, b), (b, a)].into_iter().find(|pair| known(pair.0)).map(|pair| pair.1)
        }
        _ => None,
    };
    let with_x = |id, op| beside(id, op, &|other| other == x);
    let scaled = |id, factor: f64| {
        beside(id, Binary::Mul, &|other| dag[other].op == Op::Literal(Value::Float(factor).cast(DType::F32)))
    };
    let base = || {
        let gate = with_x(id, Binary::Mul).filter(|&gate| dag[gate].op == Op::Unary(Unary::Sigmoid))?;
        let cube = scaled(with_x(scaled(dag.operand(gate), GELU_TANH[0])?, Binary::Add)?, GELU_TANH[1])?;
        with_x(with_x(cube, Binary::Mul)?, Binary::Mul)
    };
    base() == Some(x)
}
