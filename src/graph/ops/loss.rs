//! Losses. Each gives the mean as a single number, computed in at least `f32`. A literal target
//! stands for that value everywhere.

use crate::base::DType;
use crate::graph::{Mistake, Operand, Recorded, Tensor, Term};

/// The label that `cross_entropy` leaves out, as in PyTorch.
pub(crate) const IGNORED: i64 = -100;

impl<'g> Tensor<'g> {
    /// The mean cross-entropy of these logits, in nats. Labels of -100 are left out.
    ///
    /// Classes lie along the last axis, and `labels` holds an integer for each position of the others.
    /// [`nn::CrossEntropy`](crate::nn::CrossEntropy) adds label smoothing and class weights.
    #[track_caller]
    pub fn cross_entropy(self, labels: Self) -> Self {
        self.cross_entropy_ignoring(labels, IGNORED)
    }

    /// [`cross_entropy`](Self::cross_entropy) over the positions whose label is not `ignored`. If
    /// there are none, the loss is NaN, as in PyTorch, and its gradient is zero.
    #[track_caller]
    pub fn cross_entropy_ignoring(self, labels: Self, ignored: i64) -> Self {
        self.graph().call("cross_entropy", || {
            let (losses, counts) = self.cross_entropies(labels, ignored, None, None)?;
            Ok(losses.sum_all() / counts.sum_all().cast(losses.dtype()))
        })
    }

    /// The loss of each label, and its weight in the mean. Both keep the class axis, with size 1.
    pub(crate) fn cross_entropies(
        self,
        labels: Self,
        ignored: i64,
        smoothing: Option<Term<'g>>,
        weights: Option<Self>,
    ) -> Recorded<(Self, Self)> {
        let graph = self.graph();
        let logits = self.expect_float()?.cast(self.dtype().wide());
        let dims = logits.dims()?;
        let axis = logits.axis(-1)?;
        let labels = logits.checked_labels(labels, ignored)?;
        let (shifted, total) = logits.softmax_terms(axis)?;
        // A masked sum, unlike a gather, stays in the kernel that computes the softmax.
        let at_label = |values: Self| Ok(labels.eq(logits.positions(axis)?).if_else(values, 0).sum_keepdim(axis));
        let mut losses = total.log() - at_label(shifted)?;
        let counted = labels.ne(ignored);
        let mut counts = counted;
        let weights = weights.map(|weights| graph.own(weights)).transpose()?;
        if let Some(weights) = weights {
            if *weights.dims()? != dims[axis..] {
                return Err(Mistake::shape(format!("one weight for each of {} classes", dims[axis]), &weights.dims()?));
            }
            counts = counted.if_else(at_label(weights.cast(logits.dtype()))?, 0);
            losses *= counts;
        }
        if let Some(smoothing) = smoothing {
            let neg_log_probs = total.log() - shifted;
            let neg_log_probs = weights.map_or(neg_log_probs, |weights| neg_log_probs * weights.cast(logits.dtype()));
            // A masked class has a log-probability of negative infinity, which must not give NaN for a smoothing of 0.
            let epsilon = smoothing.to(graph, logits.dtype())?.reshape_to(&[])?;
            losses = (1.0 - epsilon) * losses + epsilon * epsilon.eq(0).if_else(0, neg_log_probs.mean_keepdim(axis));
        }
        Ok((counted.if_else(losses, 0), counts))
    }

    /// The mean squared difference from `target`, which has the same shape.
    #[track_caller]
    pub fn mse_loss(self, target: impl Operand<'g>) -> Self {
        self.graph().call("mse_loss", || self.mean_loss(target, |x, target| (x - target).square()))
    }

    /// The mean absolute difference from `target`, which has the same shape.
    #[track_caller]
    pub fn l1_loss(self, target: impl Operand<'g>) -> Self {
        self.graph().call("l1_loss", || self.mean_loss(target, |x, target| (x - target).abs()))
    }

    /// The mean of half the squared difference from `target` where that is within `delta`. Beyond it, the loss grows with
    /// a slope of `delta`.
    #[track_caller]
    pub fn huber_loss(self, target: impl Operand<'g>, delta: impl Operand<'g>) -> Self {
        self.graph().call("huber_loss", || match Term::of(delta).literal() {
            Some(delta) if delta.is_nan() || delta <= 0.0 => {
                Err(Mistake::argument(format!("delta is {delta}, not positive")))
            }
            _ => self.mean_loss(target, |x, target| (x - target).huber(Term::of(delta))),
        })
    }

    /// [`huber_loss`](Self::huber_loss) divided by `beta`, its delta. With a `beta` of 0 it is [`l1_loss`](Self::l1_loss).
    #[track_caller]
    pub fn smooth_l1_loss(self, target: impl Operand<'g>, beta: f64) -> Self {
        self.graph().call("smooth_l1_loss", || match beta {
            0.0 => Ok(self.l1_loss(target)),
            0.0.. => Ok(self.huber_loss(target, beta) / beta),
            _ => Err(Mistake::argument(format!("beta is {beta}, not 0 or more"))),
        })
    }

    /// The Huber loss of each of these differences.
    pub(crate) fn huber(self, delta: Term<'g>) -> Self {
        let size = self.abs();
        let within = size.clamp_max(delta);
        size.lt(delta).if_else(0.5 * self.square(), (size - 0.5 * within) * delta)
    }

    /// The mean of `target * (log(target) - x)`, for log-probabilities `x` and probabilities `target`. A target of 0 adds
    /// nothing. As in PyTorch, the mean is over all elements; the KL divergence itself is
    /// [`kl_div_batchmean`](Self::kl_div_batchmean).
    #[track_caller]
    pub fn kl_div(self, target: impl Operand<'g>) -> Self {
        self.graph().call("kl_div", || {
            self.mean_loss(target, |x, target| target.xlogy(target) - target * (target.eq(0) & x.isinf()).if_else(0, x))
        })
    }

    /// The terms of [`kl_div`](Self::kl_div), summed and divided by the size of the first axis.
    #[track_caller]
    pub fn kl_div_batchmean(self, target: impl Operand<'g>) -> Self {
        self.graph().call("kl_div", || Ok(self.kl_div(target) * self.dims()?.iter().skip(1).product::<usize>() as f64))
    }

    /// The mean of minus these log-probabilities at `labels`. Shapes and labels of -100 are as for
    /// [`cross_entropy`](Self::cross_entropy), which is this loss of a [`log_softmax`](Self::log_softmax).
    #[track_caller]
    pub fn nll_loss(self, labels: Self) -> Self {
        self.graph().call("nll_loss", || {
            let log_probs = self.expect_float()?.cast(self.dtype().wide());
            let labels = log_probs.checked_labels(labels, IGNORED)?;
            let losses = labels.eq(log_probs.positions(self.axis(-1)?)?).if_else(-log_probs, 0).sum(-1);
            Ok(losses.sum_all() / labels.ne(IGNORED).sum_all().cast(losses.dtype()))
        })
    }

    /// The labels for these scores of classes, with a class axis of size 1.
    fn checked_labels(self, labels: Self, ignored: i64) -> Recorded<Self> {
        let dims = self.dims()?;
        let axis = self.axis(-1)?;
        let found = self.graph().own(labels)?.dims()?;
        if *found != dims[..axis] {
            let mistake = Mistake::shape(format!("labels of shape {:?} for logits {dims:?}", &dims[..axis]), &found);
            return Err(mistake.advise("put the classes on the last axis, and give one integer for each row"));
        }
        Ok(labels.checked_index(dims[axis], Some(ignored))?.unsqueeze(-1))
    }

    /// The mean cross-entropy of these probabilities against `target`. As in PyTorch, each
    /// logarithm is at least -100, and the gradient divides by at least 1e-12, so that 0 and 1 give finite results.
    /// In `f16` it divides by at least 2^-14. A probability outside `0..=1` gives NaN.
    #[track_caller]
    pub fn binary_cross_entropy(self, target: impl Operand<'g>) -> Self {
        let least = if self.dtype() == DType::F16 { half::f16::MIN_POSITIVE.into() } else { f64::from(1e-12_f32) };
        self.graph().call("binary_cross_entropy", || {
            self.mean_loss(target, |p, target| {
                let [log_p, log_complement] = clamped_logs(p);
                let losses = (target - 1) * log_complement - target * log_p;
                losses.with_grad([p, target], move |gradient, [p, target], _| {
                    let [log_p, log_complement] = clamped_logs(p);
                    let variance = p * (1.0 - p);
                    let divisor = variance.lt(0).if_else(f64::NAN, variance.clamp_min(least));
                    [gradient * (p - target) / divisor, gradient * (log_complement - log_p)]
                })
            })
        })
    }

    /// [`binary_cross_entropy`](Self::binary_cross_entropy) of the sigmoid of these logits, without
    /// its loss of precision.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(self, target: impl Operand<'g>) -> Self {
        self.graph().call("binary_cross_entropy_with_logits", || {
            self.mean_loss(target, |x, target| (1.0 - target) * x.softplus() + target * (-x).softplus())
        })
    }

    /// Shapes must be equal: broadcasting `[n, 1]` against `[n]` would give a plausible, wrong loss.
    fn mean_loss(self, target: impl Operand<'g>, each: impl FnOnce(Self, Self) -> Self) -> Recorded<Self> {
        let dims = self.expect_float()?.dims()?;
        let dtype = self.dtype().wide();
        let target = Term::of(target);
        let target = if target.literal().is_some() {
            self.graph().full(dtype, &dims[..], target)
        } else {
            target.to(self.graph(), dtype)?
        };
        let found = target.dims()?;
        if found != dims {
            return Err(Mistake::shape(format!("a target of shape {dims:?}"), &found)
                .advise("a loss does not broadcast, so `reshape` or `squeeze` one of the two"));
        }
        Ok(each(self.cast(dtype), target).mean_all())
    }
}

/// `log(p)` and `log(1 - p)`, each at least -100. Replacing a zero before the logarithm keeps their gradients finite.
fn clamped_logs(p: Tensor<'_>) -> [Tensor<'_>; 2] {
    let is_zero = p.eq(0);
    let is_one = p.eq(1);
    let logs = [(is_zero, is_zero.if_else(1, p).log()), (is_one, (-is_one.if_else(0, p)).log1p())];
    logs.map(|(is_infinite, log)| is_infinite.if_else(-100, log).clamp_min(-100))
}
