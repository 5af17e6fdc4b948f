use crate::graph::{AttentionOptions, Operand, Tensor, Term};

/// Scaled dot-product attention: `softmax(q kᵀ / sqrt(d) + mask) v`.
///
/// With heads of up to 128 elements, or 256 in 16 bits, this is one fused op, whose memory is linear in the sequence
/// length. It reads slices of a packed QKV projection in place, and its gradient is deterministic. Wider heads, a scale
/// that differs between keys, the gradient of a mask and second derivatives all materialize the score matrix.
///
/// ```
/// # use refrain::{DType, Graph, nn::Attention};
/// let g = Graph::new();
/// let q = g.input("q", DType::F32, [8, 4, 64, 32]);
/// // Grouped-query attention: each of two key/value heads serves two of the four query heads.
/// let [k, v] = ["k", "v"].map(|name| g.input(name, DType::F32, [8, 2, 64, 32]));
/// let attended = Attention::new().causal().apply(q, k, v);
/// assert_eq!(attended.shape(), [8, 4, 64, 32]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[doc(alias = "scaled_dot_product_attention")]
pub struct Attention<'g>(AttentionOptions<'g>);

impl<'g> Attention<'g> {
    /// Attention in which every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` see only the keys up to `i`.
    pub fn causal(self) -> Self {
        Self(AttentionOptions { causal: true, ..self.0 })
    }

    /// Sets a mask that broadcasts to `[.., queries, keys]`, such as `[batch, 1, 1, keys]` for padding. A boolean mask
    /// is true where a query may attend, and a float mask is added to the scores. A query that sees no key gives zeros.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self(AttentionOptions { mask: Some(mask), ..self.0 })
    }

    /// Multiplies the scores by `scale` in place of `1 / sqrt(d)`.
    pub fn scale(self, scale: impl Operand<'g>) -> Self {
        Self(AttentionOptions { scale: Some(Term::of(scale)), ..self.0 })
    }

    /// Applies [`Tensor::dropout`] to the attention weights. The fused op rounds `p`, a single number, to a multiple of
    /// 1/8192.
    pub fn dropout(self, p: impl Operand<'g>) -> Self {
        Self(AttentionOptions { dropout: Some(Term::of(p)), ..self.0 })
    }

    /// Attends with `query` of shape `[.., heads, queries, d]` to `key` and `value`, of `[.., heads, keys, d]`.
    ///
    /// The leading axes broadcast. The number of key/value heads may be any divisor of the number of query heads, and
    /// adjacent query heads then share one (grouped-query attention). Values may have another `d`.
    #[track_caller]
    pub fn apply(self, query: Tensor<'g>, key: Tensor<'g>, value: Tensor<'g>) -> Tensor<'g> {
        query.graph().call("attention", || self.0.apply([query, key, value]))
    }
}
