//! Finds linear layers that share their input, and the matmuls and sums of their backward pass.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::{Bias, JoinedMatrix, JoinedResult};
use crate::base::shape::Lanes;
use crate::base::{DType, SharedSort};
use crate::compile::ops::strides::unreshaped;
use crate::compile::{Assignment, Gemm, GemmTiling, GpuSpec, Machine};
use crate::graph::{Binary, Dag, NodeId, Op, Reduce, Trace, View};

const MAX_SIBLINGS: usize = 16;
/// The most nodes that a search from one matmul visits.
const MAX_VISITS: usize = 64;

struct SiblingFinder<'a> {
    dag: &'a Dag,
    roots: HashSet<NodeId>,
    found: HashMap<NodeId, JoinedResult>,
    /// The matmuls that have been joined in a forward pass. Each belongs to one group only.
    layers: HashSet<NodeId>,
}

/// Matmuls of one input with several weights.
struct Siblings {
    matmuls: Vec<NodeId>,
    input: JoinedMatrix,
    weights: JoinedMatrix,
    /// Where each one's outputs start among all.
    starts: Vec<usize>,
}

pub(super) fn replacements(trace: &Trace, gpu: GpuSpec) -> HashMap<NodeId, JoinedResult> {
    let dag = &trace.dag;
    let mut finder =
        SiblingFinder { dag, roots: trace.roots().collect(), found: HashMap::new(), layers: HashSet::new() };
    let mut groups = HashMap::<_, Vec<NodeId>>::new();
    for id in dag.ids().filter(|&id| dag[id].op.is_matmul() && dag[id].shape.len() == 2) {
        let [input, weight] = [0, 1].map(|side| dag.operands(id)[side]);
        if variable_beneath(dag, weight).is_some() {
            groups.entry((input, untransposed(dag, weight).1, &dag[id].op, dag[id].round)).or_default().push(id);
        }
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.order_by(Ord::cmp);
    for matmuls in groups.iter().flat_map(|group| group.chunks(MAX_SIBLINGS)).filter(|group| pays(trace, group, gpu)) {
        if matmuls.iter().any(|id| finder.found.contains_key(id)) {
            continue;
        }
        finder.layers.extend(matmuls);
        let siblings = Siblings::new(dag, matmuls);
        let is_trained = finder.join_backward(&siblings);
        finder.join_forward(&siblings, is_trained);
    }
    finder.found
}

/// The matrix beneath a transpose, and whether there is one.
fn untransposed(dag: &Dag, x: NodeId) -> (NodeId, bool) {
    if matches!(dag[x].op, Op::View(View::Permute(_))) { (dag.operand(x), true) } else { (x, false) }
}

/// The read of the variable that `x` is, but for views and a cast, and whether there is a cast.
fn variable_beneath(dag: &Dag, x: NodeId) -> Option<(NodeId, bool)> {
    let source = dag.through_views(x).last()?;
    let is_cast = dag[source].op == Op::Cast;
    let read = if is_cast { dag.through_views(dag.operand(source)).last()? } else { source };
    matches!(dag[read].op, Op::Read(_)).then_some((read, is_cast))
}

/// Small matmuls are left to horizontal fusion, and those of one row to `gemv`. The concat costs nothing where each step rounds the weights anyway.
fn pays(trace: &Trace, matmuls: &[NodeId], gpu: GpuSpec) -> bool {
    let dag = &trace.dag;
    let machine = Machine::Gpu(gpu);
    let is_large = |&id: &NodeId| {
        let gemm = Gemm::of(dag, id, machine);
        GemmTiling::choose(&gemm, machine).is_none() && !gpu.is_gemv(&gemm)
    };
    let is_rounded_anyway = |(read, is_cast): (NodeId, bool)| {
        is_cast && (trace.borrowing.is_some() || trace.updates.iter().any(|&(own, _)| dag[read].op == Op::Read(own)))
    };
    let weights = matmuls.iter().map(|&id| dag.operands(id)[1]);
    let copied = weights.filter(|&weight| !variable_beneath(dag, weight).is_some_and(is_rounded_anyway));
    let is_cheap =
        || 4 * copied.map(|weight| dag[weight].bytes()).sum::<usize>() <= (matmuls.len() - 1) * gpu.negligible_bytes();
    matmuls.len() > 1 && matmuls.iter().any(is_large) && is_cheap()
}

impl Siblings {
    fn new(dag: &Dag, matmuls: &[NodeId]) -> Self {
        let weight = |&id: &NodeId| untransposed(dag, dag.operands(id)[1]);
        let is_transposed = weight(&matmuls[0]).1;
        let parts = matmuls.iter().map(|id| weight(id).0).collect();
        let ends = matmuls.iter().scan(0, |end, &id| Some(std::mem::replace(end, *end + dag[id].shape[1])));
        Self {
            matmuls: matmuls.to_vec(),
            input: JoinedMatrix { parts: [dag.operand(matmuls[0])].into(), axis: 0, is_transposed: false },
            weights: JoinedMatrix { parts, axis: usize::from(!is_transposed), is_transposed },
            starts: ends.collect(),
        }
    }
}

impl SiblingFinder<'_> {
    fn only_user(&self, id: NodeId) -> Option<NodeId> {
        self.dag.only_user(id).filter(|_| !self.roots.contains(&id))
    }

    /// The nodes that `id` leads to by ops that it `passes`, and the first ones after those.
    fn reached(&self, id: NodeId, passes: &dyn Fn(&Op) -> bool) -> Vec<NodeId> {
        let mut reached = Vec::from_iter(self.dag.users(id).take(MAX_VISITS));
        let mut next = 0;
        while let Some(&id) = reached.get(next).filter(|_| reached.len() < MAX_VISITS) {
            for user in self.dag.users(id).take(MAX_VISITS).filter(|_| passes(&self.dag[id].op)) {
                reached.extend((!reached.contains(&user)).then_some(user));
            }
            next += 1;
        }
        reached
    }

    fn join_forward(&mut self, siblings: &Siblings, is_trained: bool) {
        let dag = self.dag;
        let Siblings { matmuls, starts, .. } = siblings;
        let operands = || [siblings.input.clone(), siblings.weights.clone()];
        let is_map = |op: &Op| op.is_elementwise() || *op == Op::View(View::Reshape);
        let maps = matmuls.iter().flat_map(|&id| self.reached(id, &is_map)).filter(|&id| is_map(&dag[id].op));
        let mut seen = HashSet::new();
        if !Vec::from_iter(maps).into_iter().all(|id| seen.insert(id)) {
            let apart = matmuls.iter().zip(starts).filter(|_| is_trained);
            return self
                .found
                .extend(apart.map(|(&id, &start)| (id, JoinedResult::Apart { operands: operands(), start })));
        }
        let ends = Vec::from_iter(matmuls.iter().map(|&id| self.with_bias(id)));
        let biases: Rc<[Bias]> = ends.iter().zip(matmuls).map(|(&(_, bias), &id)| (bias, dag[id].shape[1])).collect();
        // A coarse op's operand is kept for the backward pass. Rotary embeddings, say, leave no need for theirs.
        let is_view = |op: &Op| matches!(op, Op::View(_));
        let is_kept = |id: NodeId| self.reached(id, &is_view).iter().any(|&user| dag[user].op.coarse().is_some());
        let kept = Vec::from_iter(ends.iter().map(|&(end, _)| is_kept(end)));
        for (number, &matmul) in matmuls.iter().enumerate() {
            let is_copied = is_trained && kept[number] && kept.contains(&false);
            let output = JoinedResult::Output {
                matmul,
                operands: operands(),
                biases: biases.clone(),
                start: starts[number],
                is_copied,
            };
            self.found.insert(ends[number].0, output);
        }
    }

    /// The last node of a layer, and its bias.
    fn with_bias(&self, matmul: NodeId) -> (NodeId, Option<NodeId>) {
        let dag = self.dag;
        let columns = dag[matmul].shape[1];
        let mut users = std::iter::successors(self.only_user(matmul), |&id| self.only_user(id));
        let add =
            users.find(|&id| dag[id].op != Op::View(View::Reshape)).filter(|&id| dag[id].op == Op::Binary(Binary::Add));
        let broadcast =
            add.into_iter().flat_map(|add| dag.operands(add)).find(|&x| dag[x].op == Op::View(View::Broadcast));
        let is_row = |&x: &NodeId| dag[x].count() == columns && dag[x].shape.last() == Some(&columns);
        let bias = broadcast.map(|x| dag.operand(x)).filter(|x| is_row(x) && variable_beneath(dag, *x).is_some());
        (bias.and(add).unwrap_or(matmul), bias)
    }

    /// The matmuls that have `x` as this operand, with or without a transpose.
    fn matmuls_of(&self, x: NodeId, is_transposed: bool, side: usize) -> Vec<NodeId> {
        let dag = self.dag;
        let users = self.reached(x, &|op| matches!(op, Op::View(View::Permute(_)))).into_iter();
        let takes_it = |id: NodeId| untransposed(dag, dag.operands(id)[side]) == (x, is_transposed);
        let is_free = |id: NodeId| !self.found.contains_key(&id) && !self.layers.contains(&id);
        users.filter(|&id| dag[id].op.is_matmul() && takes_it(id) && is_free(id)).collect()
    }

    /// The last node of the sum that `id` is a term of, and that alone uses it.
    fn sum_of(&self, id: NodeId) -> NodeId {
        let dag = self.dag;
        let is_linear = |&user: &NodeId| match dag[user].op {
            // A sum in `f16` could overflow where the wider one does not.
            Op::Cast => dag[user].dtype.is_float() && dag[id].dtype != DType::F16,
            Op::Binary(Binary::Add) => dag.operands(user)[0] != dag.operands(user)[1],
            ref op => *op == Op::View(View::Reshape),
        };
        let path = std::iter::successors(Some(id), |&x| self.only_user(x).filter(is_linear));
        path.take(MAX_VISITS).last().expect("it starts with the term")
    }

    /// Says whether there is a backward pass. It is known by the gradient of the input.
    fn join_backward(&mut self, siblings: &Siblings) -> bool {
        let dag = self.dag;
        let Siblings { matmuls, input, weights, starts } = siblings;
        let candidates = |&weight: &NodeId| self.matmuls_of(weight, !weights.is_transposed, 1);
        let candidates = Vec::from_iter(weights.parts.iter().map(candidates));
        let with_first = |&first: &NodeId| {
            let key = |id: NodeId| (&dag[id].op, &dag[id].shape, dag[id].round, self.sum_of(id));
            let terms = candidates.iter().map(|own| own.iter().copied().find(|&id| key(id) == key(first)));
            terms.collect::<Option<Vec<_>>>().filter(|terms| HashSet::<_>::from_iter(terms).len() == terms.len())
        };
        let Some(terms) = candidates[0].iter().find_map(with_first) else { return false };
        let gradients =
            JoinedMatrix { parts: terms.iter().map(|&id| dag.operand(id)).collect(), axis: 1, is_transposed: false };
        let transposed =
            |matrix: &JoinedMatrix| JoinedMatrix { is_transposed: !matrix.is_transposed, ..matrix.clone() };
        for (number, &term) in terms.iter().enumerate() {
            let operands = (number == 0).then(|| [gradients.clone(), transposed(weights)]);
            self.found.insert(term, JoinedResult::InputGradient(operands));
        }

        for ((&gradient, &start), &forward) in gradients.parts.iter().zip(starts).zip(matmuls) {
            for side in 0..2 {
                let operands = if side == 0 {
                    [transposed(&gradients), input.clone()]
                } else {
                    [transposed(input), gradients.clone()]
                };
                for id in self.matmuls_of(gradient, side == 0, side) {
                    if untransposed(dag, dag.operands(id)[1 - side]) == (input.parts[0], side == 1) {
                        self.found
                            .insert(id, JoinedResult::WeightGradient { operands: operands.clone(), axis: side, start });
                    }
                }
            }
            let columns = Lanes { outer: 1, len: dag[gradient].shape[0], inner: dag[forward].shape[1] };
            for id in self.reached(unreshaped(dag, gradient), &|op| matches!(op, Op::Cast | Op::View(View::Reshape))) {
                let is_sum = matches!(dag[id].op, Op::Reduce { kind: Reduce::Sum, .. })
                    && Assignment::realized(id).lanes(dag) == columns;
                if is_sum && is_widened(dag, dag.operand(id), gradient) {
                    self.found.insert(id, JoinedResult::BiasGradient { gradients: gradients.clone(), start });
                }
            }
        }
        true
    }
}

/// Whether `terms` is `x` in its wide type, but for reshapes.
fn is_widened(dag: &Dag, terms: NodeId, x: NodeId) -> bool {
    let terms = unreshaped(dag, terms);
    let source = if dag[x].dtype != dag[terms].dtype && dag[terms].op == Op::Cast { dag.operand(terms) } else { terms };
    dag[terms].dtype == dag[x].dtype.wide() && unreshaped(dag, source) == unreshaped(dag, x)
}
