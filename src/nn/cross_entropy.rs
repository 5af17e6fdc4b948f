use crate::graph::{IGNORED, Mistake, Operand, Recorded, Tensor, Term};

/// [`Tensor::cross_entropy`] with the options of PyTorch's `CrossEntropyLoss`.
///
/// ```
/// # use refrain::{DType, Graph, nn::CrossEntropy};
/// # let g = Graph::new();
/// let logits = g.input("logits", DType::F32, [8, 16, 100]);
/// let labels = g.input("labels", DType::I64, [8, 16]);
/// let loss = CrossEntropy::new().ignore(0).smoothing(0.1).mean(logits, labels);
/// # g.check().unwrap();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CrossEntropy<'g> {
    ignored: i64,
    smoothing: Option<Term<'g>>,
    weights: Option<Tensor<'g>>,
}

impl Default for CrossEntropy<'_> {
    fn default() -> Self {
        Self { ignored: IGNORED, smoothing: None, weights: None }
    }
}

impl<'g> CrossEntropy<'g> {
    /// The plain loss, which ignores labels of -100.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ignores this label, such as padding, in place of -100.
    #[doc(alias = "ignore_index")]
    pub fn ignore(self, label: i64) -> Self {
        Self { ignored: label, ..self }
    }

    /// Sets the label smoothing: the fraction of each target that is spread evenly over all classes.
    #[doc(alias = "label_smoothing")]
    pub fn smoothing(self, amount: impl Operand<'g>) -> Self {
        Self { smoothing: Some(Term::of(amount)), ..self }
    }

    /// Gives each class a weight. The mean then divides by the sum of the labels' weights.
    pub fn weights(self, weights: Tensor<'g>) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// The mean loss over the labels that are not ignored.
    #[track_caller]
    pub fn mean(self, logits: Tensor<'g>, labels: Tensor<'g>) -> Tensor<'g> {
        logits.graph().call("cross_entropy", || {
            let (losses, weights) = self.losses_and_weights(logits, labels)?;
            Ok(losses.sum_all() / weights.sum_all().cast(losses.dtype()))
        })
    }

    /// The unreduced loss of each label, which is 0 for an ignored label.
    #[track_caller]
    pub fn each(self, logits: Tensor<'g>, labels: Tensor<'g>) -> Tensor<'g> {
        logits.graph().call("cross_entropy", || Ok(self.losses_and_weights(logits, labels)?.0.squeeze(-1)))
    }

    fn losses_and_weights(self, logits: Tensor<'g>, labels: Tensor<'g>) -> Recorded<(Tensor<'g>, Tensor<'g>)> {
        match self.smoothing {
            Some(Term::Literal(amount)) if !(0.0..=1.0).contains(&amount.float()) => {
                return Err(Mistake::argument(format!("the smoothing {amount} is outside 0..=1")));
            }
            Some(Term::Tensor(amount)) if amount.numel() != 1 => {
                return Err(Mistake::shape("a single number for the smoothing", &amount.dims()?));
            }
            Some(Term::Tensor(amount)) => {
                logits.graph().require(amount.ge(0) & amount.le(1), "the smoothing is outside 0..=1")
            }
            _ => {}
        }
        logits.cross_entropies(labels, self.ignored, self.smoothing, self.weights)
    }
}
