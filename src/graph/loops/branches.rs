//! `cond`: two `when` blocks whose values leave through gates.
//!
//! The device skips the branch that is not taken, and leaves any bytes in its buffers. So its gradient has to be gated where
//! it leaves the branch, and it is not enough that zeros enter.

use std::collections::HashMap;

use super::record::expect_same_types;
use super::tensors::{Tensors, flatten, unflatten};
use crate::graph::{Dag, Graph, LoopMarker, NodeId, Op, Operand, Origin, Recorded, Tensor, Term};

impl Graph {
    /// The values of `taken` if `condition`, a single boolean, holds, and else those of `otherwise`, in the same types and shapes.
    ///
    /// Each branch is a [`when`](Self::when) block, so the device skips the other's work, `set`s and checks. Unlike with
    /// `if_else`, no NaN of that branch reaches a gradient.
    ///
    /// ```
    /// # use refrain::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, []);
    /// let y = g.cond(x.gt(0), || x.sqrt(), || -x);
    /// g.output("slope", y.grad(x));
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn cond<'g, T: Tensors<'g>>(
        &'g self,
        condition: impl Operand<'g>,
        taken: impl FnOnce() -> T,
        otherwise: impl FnOnce() -> T,
    ) -> T {
        let origin = self.origin_in_scope("", "cond");
        let condition = Term::of(condition);
        let conditions = self.attempt_from(origin.clone(), || self.single_mask(condition).map(|holds| [holds, !holds]));
        let [holds, fails] = conditions.unwrap_or([Tensor::invalid(self); 2]);
        let (like, first) = self.branch(&origin, holds, taken);
        let (_, second) = self.branch(&origin, fails, otherwise);
        let chosen = self.attempt_from(origin, || {
            let [first, second] = [first?, second?];
            expect_same_types("result", &first, &second)?;
            let choose = |(a, b): (_, Tensor<'g>)| {
                self.apply(Op::Gate, &[holds, a, self.apply(Op::Gate, &[fails, b, b.zeros_like()])?])
            };
            first.into_iter().zip(second).map(choose).collect()
        });
        unflatten(&like, chosen.unwrap_or_default())
    }

    /// What `body` gives, and the same values as nodes outside its block.
    #[track_caller]
    fn branch<'g, T: Tensors<'g>>(
        &'g self,
        origin: &Origin,
        condition: Tensor<'g>,
        body: impl FnOnce() -> T,
    ) -> (T, Recorded<Vec<Tensor<'g>>>) {
        let first = NodeId::new(self.node_count());
        let (nest, results) = self.when(condition, || {
            let nest = body();
            let results = flatten(&nest).into_iter().map(|x| self.own(x)?.id()).collect::<Recorded<Vec<_>>>();
            (nest, results)
        });
        (
            nest,
            results
                .and_then(|results| self.with_origin(origin.clone(), || self.gated_copy(first, &results, condition))),
        )
    }

    /// Records `results` again from `first` on, with a gate for each gradient that leaves them.
    fn gated_copy<'g>(&'g self, first: NodeId, results: &[NodeId], condition: Tensor<'g>) -> Recorded<Vec<Tensor<'g>>> {
        let mut copies = HashMap::new();
        let value = |copies: &mut HashMap<NodeId, NodeId>, id: NodeId| {
            let outer = Tensor::new(self, id);
            if !copies.contains_key(&id) && outer.dtype().is_float() {
                let entry = outer.with_rule(&[outer], &[condition], true, |gradient, given, _| {
                    let graph = gradient.graph();
                    vec![graph.call("cond", || graph.apply(Op::Gate, &[given[1], gradient, gradient.zeros_like()]))]
                });
                copies.insert(id, entry?.id()?);
            }
            Ok(copies.get(&id).copied().unwrap_or(id))
        };
        for id in self.with_dag(|dag| own_nodes(dag, first, results)) {
            let (operands, origin) = self.with_dag(|dag| (dag.operands(id), dag[id].origin.clone()));
            let operands = operands.into_iter().map(|x| value(&mut copies, x)).collect::<Recorded<Vec<_>>>()?;
            copies.insert(id, self.copy_node(id, &operands, origin)?);
        }
        results.iter().map(|&id| Ok(Tensor::new(self, value(&mut copies, id)?))).collect()
    }
}

/// The nodes from `first` on that `results` need, without those that belong to the whole graph or to an earlier loop.
fn own_nodes(dag: &Dag, first: NodeId, results: &[NodeId]) -> Vec<NodeId> {
    let mut nodes = dag.ancestors_from(first, results, |_| true);
    nodes.retain(|&id| {
        let is_of_earlier_loop =
            LoopMarker::of(&dag[id]).is_some() && dag.operands(id).first().is_some_and(|&x| x < first);
        !is_of_earlier_loop && !matches!(dag[id].op, Op::Input(_) | Op::Scalar(_) | Op::Read(_))
    });
    nodes
}
