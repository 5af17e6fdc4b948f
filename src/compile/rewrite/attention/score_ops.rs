//! The scales, biases and masks between a matmul and the softmax, or between the softmax's gradient and a matmul.

use std::collections::BTreeSet;

use super::matcher::{Matcher, split_axes};
use crate::graph::{Binary, Dag, NodeId, Op};

/// A score that is replaced by this or less has no weight, unless all of its row are.
pub(super) const HIDING_SCORE: f64 = -1e8;

/// A mask, which lets a score through where it equals `keeps_if`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Mask {
    pub node: NodeId,
    pub keeps_if: bool,
}

#[derive(Default)]
pub(super) struct ScoreOps {
    pub scale: f64,
    /// A product with, or a division by, a tensor of one element. The queries take it in place of the scores.
    pub tensor_scale: Option<(Binary, NodeId)>,
    /// How many of the biases and masks come after that, and so are not scaled by it.
    unscaled_addends: usize,
    /// Each with its own scale.
    pub biases: Vec<(NodeId, f64)>,
    pub masks: Vec<Mask>,
    /// What all masks put in place of a score.
    pub fill: Option<f64>,
}

impl ScoreOps {
    /// Takes them off `x`, until `is_source` or another op, and gives that node too. `of_scores` are the nodes that depend on the scores.
    pub fn beneath(
        matcher: Matcher<'_>,
        of_scores: &BTreeSet<NodeId>,
        x: NodeId,
        is_source: impl Fn(NodeId) -> bool,
    ) -> Option<(NodeId, Self)> {
        let dag = matcher.0;
        let mut ops = Self { scale: 1.0, ..Self::default() };
        let mut x = matcher.core(x);
        while !is_source(x) {
            let operands = dag.operands(x);
            let inside = Vec::from_iter(operands.iter().map(|operand| of_scores.contains(operand)));
            let inner = match (&dag[x].op, &inside[..]) {
                _ if let Some((inner, factor)) = matcher.scaled(x) => {
                    ops.scale *= factor;
                    (ops.scale.is_normal() && ops.scale > 0.0).then_some(inner)?
                }
                (&Op::Binary(op), &[is_first, is_second]) if is_first != is_second => {
                    let other = operands[usize::from(is_first)];
                    match (op, is_first) {
                        (Binary::Add, _) if matcher.number(other) == Some(0.0) => {}
                        (Binary::Add, _) => ops.biases.push((other, ops.scale)),
                        (Binary::Sub, true) => ops.biases.push((other, -ops.scale)),
                        (Binary::Mul, _) | (Binary::Div, true) if ops.tensor_scale.is_none() => {
                            ops.tensor_scale = Some((op, matcher.single_element(other)?));
                            ops.unscaled_addends = ops.addends().count();
                        }
                        _ => break,
                    }
                    operands[usize::from(is_second)]
                }
                (Op::Select, &[false, keeps_if, drops_if]) if keeps_if != drops_if => {
                    let fill = matcher.number(operands[1 + usize::from(keeps_if)])? * ops.scale;
                    ops.fill.replace(fill).is_none_or(|other| other == fill).then_some(())?;
                    ops.masks.push(Mask { node: operands[0], keeps_if });
                    operands[1 + usize::from(drops_if)]
                }
                _ => break,
            };
            x = matcher.core(inner);
        }
        Some((x, ops))
    }

    /// Whether the fused op's one mask can stand for the biases and the masks.
    pub fn are_one_mask(&self, dag: &Dag) -> bool {
        let hides = |fill| fill == f64::NEG_INFINITY || (fill <= HIDING_SCORE && self.biases.is_empty());
        let fits = |finest| self.addends().all(|x| split_axes(&dag[x].shape, &dag[x].shape, finest).is_some());
        let scales_addends = self.tensor_scale.is_some() && self.addends().count() > self.unscaled_addends;
        !scales_addends && self.fill.is_none_or(hides) && self.finest_shape(dag).is_none_or(fits)
    }

    /// The shape of the scores where a bias or a mask sees the most axes. Swin splits the batch into windows for its mask.
    pub fn finest_shape<'d>(&self, dag: &'d Dag) -> Option<&'d [usize]> {
        self.addends().map(|x| &dag[x].shape[..]).max_by_key(|shape| shape.len())
    }

    /// The biases and the masks.
    pub fn addends(&self) -> impl Iterator<Item = NodeId> {
        self.biases.iter().map(|&(bias, _)| bias).chain(self.masks.iter().map(|mask| mask.node))
    }

    /// Whether these lead from the logits' gradient to that of the scores, but for a constant scale.
    pub fn give_scores_gradient(&self, forward: &Self) -> bool {
        self.only_hide(forward)
            && self.tensor_scale == forward.tensor_scale
            && self.masks.iter().rev().eq(&forward.masks)
    }

    /// The same for the gradient of a bias. A score that is hidden has no gradient anyway, so any of the masks may be missing.
    pub fn give_bias_gradient(&self, forward: &Self) -> bool {
        self.only_hide(forward) && self.tensor_scale.is_none() && !forward.biases.is_empty()
    }

    fn only_hide(&self, forward: &Self) -> bool {
        self.biases.is_empty()
            && self.fill.is_none_or(|fill| fill == 0.0)
            && self.masks.iter().all(|mask| forward.masks.contains(mask))
    }

    /// What `x` is before the scores' only mask puts zeros in it, and whether it does. Models clear their weights this way, for
    /// the sake of queries that see no key.
    pub fn before_clearing(&self, matcher: Matcher<'_>, x: NodeId) -> (NodeId, bool) {
        if let (&[Mask { node, keeps_if }], []) = (&self.masks[..], &self.biases[..])
            && let Some([mask, if_true, if_false]) = matcher.operands(x, Op::Select)
            && let [kept, fill] = if keeps_if { [if_true, if_false] } else { [if_false, if_true] }
            && mask == matcher.core(node)
            && matcher.number(fill) == Some(0.0)
        {
            return (kept, true);
        }
        (x, false)
    }
}
