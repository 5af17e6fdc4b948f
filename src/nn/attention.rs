use crate::base::DType;
use crate::graph::{Mistake, Operand, Tensor, Term};

/// Scaled dot-product attention: `softmax(q kᵀ / sqrt(d) + mask) v`.
///
/// ```
/// # use refrain::{DType, Graph, nn::Attention};
/// let g = Graph::new();
/// let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, DType::F32, [8, 4, 64, 32]));
/// let mixed = Attention::new().causal().apply(q, k, v);
/// assert_eq!(mixed.shape(), [8, 4, 64, 32]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    causal: bool,
    mask: Option<Tensor<'g>>,
    scale: Option<Term<'g>>,
    dropout: Option<Term<'g>>,
}

impl<'g> Attention<'g> {
    /// Attention in which every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` see only the keys up to `i`.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Sets a mask that broadcasts to `[.., queries, keys]`. A boolean one is true where a query may
    /// look; a float one is added to the scores. A query that sees no key gives zeros.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Multiplies the scores by `scale` in place of `1 / sqrt(d)`.
    pub fn scale(self, scale: impl Operand<'g>) -> Self {
        Self { scale: Some(Term::of(scale)), ..self }
    }

    /// Applies [`Tensor::dropout`] to the weights.
    pub fn dropout(self, p: impl Operand<'g>) -> Self {
        Self { dropout: Some(Term::of(p)), ..self }
    }

    /// Attends with `query` of shape `[.., queries, d]` to `key` and `value`, of `[.., keys, d]`.
    #[track_caller]
    pub fn apply(self, query: Tensor<'g>, key: Tensor<'g>, value: Tensor<'g>) -> Tensor<'g> {
        let graph = query.graph();
        graph.call("attention", || {
            for operand in [query, key, value] {
                if graph.own(operand)?.expect_float()?.ndim() < 2 {
                    return Err(Mistake::shape("at least two axes", &operand.dims()?));
                }
            }
            let scale = self.scale.unwrap_or(Term::of(1.0 / (query.size(-1) as f64).sqrt()));
            let mut scores = query.matmul(key.t()) * scale;
            if self.causal {
                let future = graph.ones(DType::Bool, [query.size(-2), key.size(-2)]).triu(1);
                scores = scores.masked_fill(future, f64::NEG_INFINITY);
            }
            if let Some(mask) = self.mask {
                scores = match graph.own(mask)?.dtype() {
                    DType::Bool => scores.masked_fill(!mask, f64::NEG_INFINITY),
                    _ => scores + mask.expect_float()?.cast(scores.dtype()).expand_to(&scores.dims()?)?,
                };
            }
            let weights = scores.softmax(-1);
            Ok(self.dropout.map_or(weights, |p| weights.dropout(p)).matmul(value))
        })
    }
}
