//! Dropout on the weights of composed attention, and on their gradient, by the numbers that the fused op would draw.

use super::matcher::Matcher;
use crate::base::random::{self, DIGITS, Packing};
use crate::graph::{Compare, Node, NodeId, Op, Precision};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct WeightDropout {
    pub uniform: NodeId,
    /// How many of every [`DIGITS`] weights are dropped.
    pub threshold: i64,
}

impl WeightDropout {
    /// What `x` is before a dropout, if it has one: a mask and a scale, in either order.
    pub fn beneath(matcher: Matcher<'_>, x: NodeId, scores: &Node) -> (NodeId, Option<Self>) {
        let unscaled = |x: NodeId| matcher.scaled(x).unwrap_or((x, 1.0));
        let found = || {
            let (select, outer) = unscaled(x);
            let [is_kept, kept, zero] = matcher.operands(select, Op::Select)?;
            let [rate, uniform] = matcher.operands(is_kept, Op::Compare(Compare::Le))?;
            let (source, inner) = unscaled(kept);
            let threshold = (matcher.number(rate)? * DIGITS as f64).ceil() as i64;
            let kept_share = 1.0 - threshold as f64 / DIGITS as f64;
            let fits = matches!(matcher.0[uniform].op, Op::Uniform { packing: Packing::Scores, .. })
                && matcher.0[uniform].count() == scores.count()
                && matcher.sides(uniform) == scores.shape.last_chunk().copied()
                && matcher.number(zero) == Some(0.0)
                && (0..DIGITS).contains(&threshold)
                && (inner * outer * kept_share - 1.0).abs() <= rounding_error(scores);
            fits.then_some((source, Some(Self { uniform, threshold })))
        };
        found().unwrap_or((x, None))
    }
}

/// How far a matmul like that of the scores may move an operand. PyTorch scales by the rate that it was given, and the
/// fused op by the rounded one.
fn rounding_error(scores: &Node) -> f64 {
    const TF32_BITS: u32 = 11;
    let bits = random::precision(scores.dtype);
    let is_rounded = scores.dtype.size() == 4 && scores.op.precision() != Some(Precision::Strict);
    0.5_f64.powi(if is_rounded || bits <= TF32_BITS { TF32_BITS } else { bits - 1 } as i32)
}
