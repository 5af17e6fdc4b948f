//! The ops that a softmax over the last axis and its gradient become, from Rust, from ONNX and from PyTorch.

use super::matcher::Matcher;
use crate::graph::{Binary, Compare, NodeId, Op, Reduce, Unary};

/// The weights are `exp * (1 / total)`, where `exp = exp(logits - max)`, or `exp / total` if written by hand. A recomputed block may need no weights.
#[derive(Clone, Copy)]
pub(super) struct Softmax<'d> {
    matcher: Matcher<'d>,
    pub logits: NodeId,
    exp: NodeId,
    total: NodeId,
    /// The division by `total`, and whether that gives the weights.
    quotient: NodeId,
    is_by_hand: bool,
    /// Whether a row of negative infinities gives zeros, as in Rust, and not NaN.
    is_guarded: bool,
}

impl<'d> Softmax<'d> {
    pub fn find(matcher: Matcher<'d>, quotient: NodeId) -> Option<Self> {
        let [dividend, total] = matcher.binary(quotient, Binary::Div)?;
        let guarded_sum = matcher.operands(total, Op::Select).map(|[_, _, sum]| sum);
        let exp = matcher.reduced(guarded_sum.unwrap_or(total), Reduce::Sum)?;
        let [shifted] = matcher.operands(exp, Op::Unary(Unary::Exp))?;
        let is_by_hand = dividend == exp;
        (is_by_hand || matcher.number(dividend) == Some(1.0)).then_some(())?;
        let [logits, max] = matcher.binary(shifted, Binary::Sub)?;
        let softmax = Self { matcher, logits, exp, total, quotient, is_by_hand, is_guarded: guarded_sum.is_some() };
        if softmax.is_guarded {
            let max = softmax.unless_hidden(total, 1.0).and(softmax.unless_hidden(max, 0.0))?;
            return (matcher.reduced(max, Reduce::Max) == Some(logits)).then_some(softmax);
        }
        // Many models subtract the maximum themselves first, which changes nothing.
        let unshifted = |x: NodeId| {
            let [rows, max] = matcher.binary(x, Binary::Sub)?;
            (matcher.reduced(max, Reduce::Max) == Some(rows)).then_some(rows)
        };
        let logits = unshifted(shifted)?;
        Some(Self { logits: unshifted(logits).unwrap_or(logits), ..softmax })
    }

    fn is_weights(self, x: NodeId) -> bool {
        let factor = if self.is_by_hand { Some(self.matcher.core(x)) } else { self.matcher.cofactor(x, self.exp) };
        factor == Some(self.quotient)
    }

    /// The `y` for which `x` is `y`, apart from being `fill` in the rows that see no key.
    fn unless_hidden(self, x: NodeId, fill: f64) -> Option<NodeId> {
        let matcher = self.matcher;
        let [is_hidden, filled, y] = matcher.operands(x, Op::Select)?;
        let [max, bound] = matcher.operands(is_hidden, Op::Compare(Compare::Eq))?;
        let filled = matcher.number(filled)?;
        let fits = (filled == fill || (filled.is_nan() && fill.is_nan()))
            && matcher.number(bound) == Some(f64::NEG_INFINITY)
            && matcher.reduced(max, Reduce::Max) == Some(self.logits);
        fits.then_some(y)
    }

    /// `[y, tested]`, if `x` is `y` with zeros where `tested` is NaN. PyTorch's exporter writes this after attention's softmax.
    fn unless_nan(self, x: NodeId) -> Option<[NodeId; 2]> {
        let [is_nan, zero, y] = self.matcher.operands(x, Op::Select)?;
        let [tested, same] = self.matcher.operands(is_nan, Op::Compare(Compare::Ne))?;
        (tested == same && self.matcher.number(zero) == Some(0.0)).then_some([y, tested])
    }

    /// If `x` is the weights, whether it is NaN in a row that sees no key.
    pub fn gives_nan(self, x: NodeId) -> Option<bool> {
        let x = self.matcher.core(x);
        let cleared = self.unless_nan(x).filter(|[y, tested]| y == tested).map(|[y, _]| y);
        let spoiled = self.unless_hidden(cleared.unwrap_or(x), f64::NAN);
        self.is_weights(spoiled.or(cleared).unwrap_or(x))
            .then_some(cleared.is_none() && (spoiled.is_some() || !self.is_guarded))
    }

    /// If `x` is the gradient of the logits, that of the weights.
    pub fn gradient_of_weights(self, x: NodeId) -> Option<NodeId> {
        let by_the_chain_rule =
            || if self.is_by_hand { self.through_a_division(x) } else { self.through_a_reciprocal(x) };
        let given = self.in_closed_form(x).or_else(by_the_chain_rule)?;
        let given = self.unless_hidden(given, 0.0).unwrap_or(given);
        Some(self.unless_nan(given).filter(|&[_, tested]| self.gives_nan(tested).is_some()).map_or(given, |[y, _]| y))
    }

    /// `weights * (given - sum(given * weights))`, as PyTorch has it.
    fn in_closed_form(self, x: NodeId) -> Option<NodeId> {
        let matcher = self.matcher;
        let [weights, centred] = matcher.binary(x, Binary::Mul).filter(|&[weights, _]| self.is_weights(weights))?;
        let [given, dot] = matcher.binary(centred, Binary::Sub)?;
        (matcher.cofactor(matcher.reduced(dot, Reduce::Sum)?, weights)? == given).then_some(given)
    }

    /// `given * reciprocal * exp + -sum(given * exp) * (reciprocal / total) * exp`, as our own rules give it.
    fn through_a_reciprocal(self, x: NodeId) -> Option<NodeId> {
        let matcher = self.matcher;
        let [direct, by_total] = matcher.binary(x, Binary::Add)?.map(|term| matcher.cofactor(term, self.exp));
        let given = matcher.cofactor(direct?, self.quotient)?;
        let [negated, quotient] = matcher.binary(self.unless_hidden(by_total?, 0.0)?, Binary::Mul)?;
        let [dot] = matcher.operands(negated, Op::Unary(Unary::Neg))?;
        let fits = matcher.binary(quotient, Binary::Div)? == [self.quotient, self.total]
            && matcher.cofactor(matcher.reduced(dot, Reduce::Sum)?, self.exp)? == given;
        fits.then_some(given)
    }

    /// `(given / total + sum(-given * (weights / total))) * exp`, as our rules and PyTorch's give it for a softmax by hand.
    fn through_a_division(self, x: NodeId) -> Option<NodeId> {
        let matcher = self.matcher;
        let [direct, by_total] = matcher.binary(matcher.cofactor(x, self.exp)?, Binary::Add)?;
        let [given, total] = matcher.binary(direct, Binary::Div)?;
        let [negated, quotient] = matcher.binary(matcher.reduced(by_total, Reduce::Sum)?, Binary::Mul)?;
        let fits = total == self.total
            && matcher.binary(quotient, Binary::Div)? == [self.quotient, self.total]
            && matcher.operands(negated, Op::Unary(Unary::Neg))? == [given];
        fits.then_some(given)
    }
}
