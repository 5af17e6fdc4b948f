//! The CTC loss, as a scan over the frames.

use crate::base::DType;
use crate::graph::{Mistake, Recorded, Tensor};

/// Stands for the logarithm of zero. With a real infinity, a state that no path reaches would make the gradient NaN.
const IMPOSSIBLE: f64 = -1e30;

impl<'g> Tensor<'g> {
    /// The connectionist temporal classification loss of each sequence, as PyTorch's `ctc_loss` with no reduction.
    ///
    /// This tensor holds log-probabilities as `[frames, batch, classes]`, and class 0 is the blank. `targets` is
    /// `[batch, longest]`, with anything past each length. Both lengths are `[batch]`, and may change between launches. A target
    /// that does not fit into its frames has an infinite loss, and a gradient of zero.
    #[track_caller]
    pub fn ctc_loss(self, targets: Self, frame_counts: Self, target_lengths: Self) -> Self {
        self.graph().call("ctc_loss", || {
            let g = self.graph();
            let x = self.expect_float()?.cast(self.dtype().wide());
            let [frames, batch, _] = x.dims()?[..] else {
                return Err(Mistake::shape("`[frames, batch, classes]`", &x.dims()?));
            };
            let longest = match targets.dims()?[..] {
                [rows, longest] if rows == batch => longest,
                ref found => return Err(Mistake::shape(format!("targets of `[{batch}, longest]`"), found)),
            };
            let frame_counts = lengths("frame", frame_counts, batch, frames)?;
            let target_lengths = lengths("target", target_lengths, batch, longest)?;

            // A state for each label, and one for a blank before, between and after them.
            let states = 2 * longest + 1;
            let labels = g.arange(longest).lt(target_lengths).if_else(targets, 0);
            let classes = g.stack(&[labels.zeros_like(), labels], 2).flatten(1).pad(1, 0, 1, 0);
            let shifted = |x: Self, by: usize, fill: f64| x.pad(1, by, 0, fill).narrow(1, 0, states);
            let may_skip = classes.ne(classes.pad(1, 2, 0, 0).narrow(1, 0, states));
            let is_frame = g.arange(frames).reshape_to(&[frames, 1, 1])?.lt(frame_counts);
            let emitted = x.gather(2, classes.expand_to(&[frames, batch, states])?);
            let emitted = is_frame.if_else(emitted, 0).clamp_min(IMPOSSIBLE);

            let first = shifted(g.full(x.dtype(), [batch, states], IMPOSSIBLE), 1, 0.0);
            let (last, ()) = g.scan(first, (emitted, is_frame), |paths, (emitted, is_frame)| {
                let skipping = may_skip.if_else(shifted(paths, 2, IMPOSSIBLE), IMPOSSIBLE);
                (is_frame.if_else(log_sum(&[paths, shifted(paths, 1, IMPOSSIBLE), skipping]) + emitted, paths), ())
            });
            let ends = [last, shifted(last, 1, IMPOSSIBLE)].map(|paths| paths.gather(1, target_lengths * 2));
            let total = log_sum(&ends).squeeze(1);
            Ok(total.lt(IMPOSSIBLE / 2.0).if_else(f64::INFINITY, -total))
        })
    }
}

/// Checked lengths as `[batch, 1]`.
fn lengths<'g>(of: &str, lengths: Tensor<'g>, batch: usize, most: usize) -> Recorded<Tensor<'g>> {
    if *lengths.dims()? != [batch] {
        return Err(Mistake::shape(format!("one {of} count for each of {batch} sequences"), &lengths.dims()?));
    }
    if !lengths.dtype().is_integer() {
        return Err(Mistake::dtype("lengths of an integer type", lengths.dtype()));
    }
    let lengths = lengths.cast(DType::I64);
    lengths
        .graph()
        .require((lengths.ge(0) & lengths.le(most as i64)).all_all(), format!("a {of} count is outside 0..={most}"));
    Ok(lengths.unsqueeze(1))
}

fn log_sum<'g>(terms: &[Tensor<'g>]) -> Tensor<'g> {
    let largest = terms[1..].iter().fold(terms[0], |largest, &term| largest.maximum(term)).detach();
    let sum = terms[1..].iter().fold((terms[0] - largest).exp(), |sum, &term| sum + (term - largest).exp());
    largest + sum.log()
}
