//! Reverse-mode differentiation. Gradients are ordinary ops, so they can be differentiated again.

mod by_variable;
mod custom;
mod rules;
mod sum;

use std::collections::{BTreeMap, HashMap, HashSet};

pub use by_variable::Grads;
pub(super) use custom::CustomRule;

use self::sum::{Contribution, GradAccumulator};
use super::recompute::Recomputation;
use super::{Graph, LoopMarker, Mistake, Node, NodeId, Op, Origin, Phase, Recorded, Tensor, Var, View};

/// What a gradient can be taken for: a [`Tensor`], or a [`Var`], whose gradient sums over its reads.
pub trait Wrt<'g>: sealed::IntoSource<'g> {}

impl<'g, T: sealed::IntoSource<'g>> Wrt<'g> for T {}

mod sealed {
    use crate::graph::{Tensor, Var};

    pub trait IntoSource<'g> {
        fn source(self) -> (Tensor<'g>, Option<Var<'g>>);
    }

    impl<'g> IntoSource<'g> for Tensor<'g> {
        fn source(self) -> (Self, Option<Var<'g>>) {
            (self, None)
        }
    }

    impl<'g> IntoSource<'g> for Var<'g> {
        fn source(self) -> (Tensor<'g>, Option<Self>) {
            (self.get(), Some(self))
        }
    }
}

/// A tensor or a variable that a gradient is taken with respect to.
struct GradTarget<'g> {
    value: Tensor<'g>,
    variable: Option<Var<'g>>,
    /// The tensor's node, or the variable's first read.
    first: NodeId,
}

impl<'g> GradTarget<'g> {
    fn new(graph: &Graph, wrt: impl Wrt<'g>) -> Recorded<Self> {
        let (value, variable) = wrt.source();
        let id = graph.own(value)?.expect_float()?.id()?;
        Ok(Self { value, variable, first: variable.map_or(Ok(id), Var::first_read)? })
    }
}

pub(super) fn carries_gradient(node: &Node) -> bool {
    node.dtype.is_float() && node.op != Op::Detach
}

impl<'g> Tensor<'g> {
    /// The gradient of this single number with respect to `wrt`.
    ///
    /// It is a mistake if this tensor does not depend on `wrt`. A dependence only through
    /// comparisons or integers gives zeros.
    #[track_caller]
    pub fn grad(self, wrt: impl Wrt<'g>) -> Self {
        self.graph().call("grad", || Ok(self.differentiate(&[GradTarget::new(self.graph(), wrt)?])?[0]))
    }

    /// The gradients of this single number for several variables, from one backward pass.
    #[track_caller]
    pub fn grads<V: std::borrow::Borrow<Var<'g>>>(self, variables: impl IntoIterator<Item = V>) -> Grads<'g> {
        let graph = self.graph();
        let listed: Vec<Var<'g>> = variables.into_iter().map(|variable| *variable.borrow()).collect();
        let pairs = graph.attempt("grads", || {
            let mut seen = HashSet::new();
            let mut targets =
                listed.iter().map(|&variable| GradTarget::new(graph, variable)).collect::<Recorded<Vec<_>>>()?;
            targets.retain(|target| seen.insert(target.first));
            if targets.is_empty() {
                return Err(Mistake::no_variables());
            }
            let gradients = self.differentiate(&targets)?;
            Ok(targets.iter().filter_map(|target| target.variable).zip(gradients).collect())
        });
        Grads::new(graph, pairs.unwrap_or_default())
    }

    /// The gradients of this single number for every parameter that a gradient reaches.
    #[track_caller]
    #[doc(alias = "backward")]
    pub fn param_grads(self) -> Grads<'g> {
        let graph = self.graph();
        let grads = graph.attempt("param_grads", || {
            let mut targets: Vec<_> =
                graph.params("").into_iter().flat_map(|param| GradTarget::new(graph, param)).collect();
            let mut reached = self.target_nodes(&targets, carries_gradient)?.into_iter();
            targets.retain(|_| reached.next().is_some_and(|nodes| !nodes.is_empty()));
            let params: Vec<_> = targets.iter().filter_map(|target| target.variable).collect();
            if params.is_empty() {
                Err(Mistake::NoGradient("any parameter that is not frozen".to_owned()))
            } else {
                Ok(self.grads(params))
            }
        });
        grads.unwrap_or(Grads::new(graph, Vec::new()))
    }

    fn differentiate(self, targets: &[GradTarget<'g>]) -> Recorded<Vec<Self>> {
        if self.graph().own(self)?.expect_float()?.numel() != 1 {
            return Err(Mistake::shape("a single number", &self.dims()?)
                .advise("reduce it first, with `mean_all` or `sum_all`"));
        }
        targets.iter().filter_map(|target| target.variable).try_for_each(Var::mark_differentiated)?;
        let nodes = self.target_nodes(targets, |node| node.op != Op::Detach)?;
        if let Some((target, _)) = targets.iter().zip(&nodes).find(|(_, nodes)| nodes.is_empty()) {
            let name =
                target.variable.map_or(format!("{:?}", target.value), |variable| format!("{:?}", variable.name()));
            return Err(Mistake::NoGradient(name));
        }
        let found = self.backward(&nodes.iter().flatten().copied().collect())?;
        let total = |(target, nodes): (&GradTarget<'g>, &Vec<NodeId>)| {
            let parts = nodes.iter().filter_map(|id| found.get(id).copied());
            parts.reduce(|a, b| a + b).unwrap_or_else(|| target.value.zeros_like())
        };
        Ok(targets.iter().zip(&nodes).map(total).collect())
    }

    /// For each target, the ancestors of this tensor whose gradients add up to the target's: the tensor or any read of the
    /// variable, and their recomputed copies. `traverse` says which nodes lead on to their operands.
    fn target_nodes(self, targets: &[GradTarget<'g>], traverse: fn(&Node) -> bool) -> Recorded<Vec<Vec<NodeId>>> {
        let state = self.graph().state.borrow();
        let positions: HashMap<_, _> = targets.iter().enumerate().map(|(i, target)| (target.first, i)).collect();
        let mut nodes = vec![Vec::new(); targets.len()];
        let Some(&first) = positions.keys().min() else { return Ok(nodes) };
        for id in state.trace.dag.ancestors_from(first, &[self.id()?], traverse) {
            let position = state.recomputed.with_originals(id).find_map(|original| {
                let of_variable =
                    || positions.get(state.first_reads.get(&original)?).filter(|&&i| targets[i].variable.is_some());
                positions.get(&original).or_else(of_variable)
            });
            position.into_iter().for_each(|&position| nodes[position].push(id));
        }
        Ok(nodes)
    }

    /// Records the backward pass, and returns the gradient of each of `wanted` that it reaches.
    pub(super) fn backward(self, wanted: &HashSet<NodeId>) -> Recorded<HashMap<NodeId, Self>> {
        self.graph().backward(&[(self, self.ones_like())], wanted)
    }

    /// The same value as a new node, whose gradient includes none of this tensor's other uses.
    pub(crate) fn fresh(self) -> Recorded<Self> {
        self.graph().push(Op::View(View::Reshape), self.dtype(), &self.dims()?, &[self])
    }
}

impl Graph {
    /// The gradient of each of `inputs`, or zeros, given some results and the gradient of each.
    pub(crate) fn vjp<'g>(
        &'g self,
        seeds: &[(Tensor<'g>, Tensor<'g>)],
        inputs: &[Tensor<'g>],
    ) -> Recorded<Vec<Tensor<'g>>> {
        let seeds = seeds.iter().filter(|(result, _)| result.dtype().is_float());
        let seeds =
            seeds.map(|&(result, gradient)| Ok((result, gradient.cast(result.dtype()).reshape_to(&result.dims()?)?)));
        let wanted =
            inputs.iter().filter(|input| input.dtype().is_float()).map(|input| input.id()).collect::<Recorded<_>>()?;
        let found = self.backward(&seeds.collect::<Recorded<Vec<_>>>()?, &wanted)?;
        inputs.iter().map(|input| Ok(found.get(&input.id()?).copied().unwrap_or_else(|| input.zeros_like()))).collect()
    }

    /// `seeds` are the results that the pass starts from, each with its gradient.
    fn backward<'g>(
        &'g self,
        seeds: &[(Tensor<'g>, Tensor<'g>)],
        wanted: &HashSet<NodeId>,
    ) -> Recorded<HashMap<NodeId, Tensor<'g>>> {
        let roots = seeds.iter().map(|(result, _)| result.id()).collect::<Recorded<Vec<_>>>()?;
        let between = self.nodes_between(wanted, &roots);
        let leads_to_wanted = |id: NodeId| between.binary_search(&id).is_ok();
        let mut pending: BTreeMap<NodeId, GradAccumulator<'g>> = BTreeMap::new();
        for (&root, &(_, gradient)) in roots.iter().zip(seeds) {
            pending.entry(root).or_default().add(Contribution::Dense(gradient));
        }
        let mut found = HashMap::new();
        // By the end of their loop, which differentiates all of them at once.
        let mut exits = HashMap::<NodeId, Vec<_>>::new();
        let mut recomputation = Recomputation::new(self);
        while let Some((id, contributions)) = pending.pop_last() {
            let node = self.state.borrow().trace.dag[id].clone();
            let operands = self.state.borrow().trace.dag.operands(id);
            let round = recomputation.move_to(id)?.unwrap_or(node.round);
            self.with_provenance(Origin { phase: Phase::Backward, ..node.origin.clone() }, round, || {
                if let Some(exits) = exits.remove(&id) {
                    for (entering, gradient) in self.loop_gradients(id, &exits, &leads_to_wanted)? {
                        pending.entry(entering).or_default().add(Contribution::Dense(gradient));
                    }
                    return Ok(());
                }
                let result = recomputation.value_of(id);
                let gradient = contributions.total(result)?;
                if wanted.contains(&id) {
                    found.insert(id, gradient);
                }
                if LoopMarker::of(&node).is_some_and(LoopMarker::is_exit) {
                    if operands.iter().any(|&operand| leads_to_wanted(operand)) {
                        exits.entry(operands[0]).or_default().push((id, gradient));
                        pending.entry(operands[0]).or_default();
                    }
                    return Ok(());
                }
                let tensors: Vec<_> = operands.iter().map(|&operand| recomputation.value_of(operand)).collect();
                let mut vjp = rules::Vjp::new(&node.op, result, gradient, &tensors);
                if node.op == Op::WithGrad && operands.iter().any(|&operand| leads_to_wanted(operand)) {
                    let is_wanted = |input: usize| leads_to_wanted(operands[1 + input]);
                    vjp.custom = self.apply_custom_rule(id, gradient, &tensors[1..], result, is_wanted)?;
                }
                let mut positions = Vec::from_iter(0..operands.len());
                // A slice of the gradient is read before it is cleared, so that the clearing can be done in place.
                if matches!(node.op, Op::SliceScatter { .. }) {
                    positions.reverse();
                }
                for position in positions {
                    let operand = operands[position];
                    if leads_to_wanted(operand)
                        && let Some(contribution) = vjp.for_operand(position)?
                    {
                        pending.entry(operand).or_default().add(contribution);
                    }
                }
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// The nodes through which a gradient can flow from `roots` to one of `targets`, in order.
    fn nodes_between(&self, targets: &HashSet<NodeId>, roots: &[NodeId]) -> Vec<NodeId> {
        let dag = &self.state.borrow().trace.dag;
        let mut between = Vec::new();
        for id in dag.ancestors_from(targets.iter().copied().min().unwrap_or(NodeId::end()), roots, carries_gradient) {
            let leads_on = || dag.operands(id).iter().any(|operand| between.binary_search(operand).is_ok());
            if targets.contains(&id) || (carries_gradient(&dag[id]) && leads_on()) {
                between.push(id);
            }
        }
        between
    }
}
