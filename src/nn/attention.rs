use crate::graph::{Attending, Operand, Tensor, Term};

/// Scaled dot-product attention: `softmax(q kᵀ / sqrt(d) + mask) v`.
///
/// With heads of up to 128 elements it is one fused op, whose memory grows only with the length. It takes the parts
/// of a packed projection where they lie, and its gradient has the same bits in every run. Wider heads, a scale that
/// differs between keys, the gradient of a mask and second derivatives store the scores.
///
/// ```
/// # use refrain::{DType, Graph, nn::Attention};
/// let g = Graph::new();
/// let q = g.input("q", DType::F32, [8, 4, 64, 32]);
/// // Two heads of keys and values, each for two of the four heads of queries.
/// let [k, v] = ["k", "v"].map(|name| g.input(name, DType::F32, [8, 2, 64, 32]));
/// let mixed = Attention::new().causal().apply(q, k, v);
/// assert_eq!(mixed.shape(), [8, 4, 64, 32]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[doc(alias = "scaled_dot_product_attention")]
pub struct Attention<'g>(Attending<'g>);

impl<'g> Attention<'g> {
    /// Attention in which every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` see only the keys up to `i`.
    pub fn causal(self) -> Self {
        Self(Attending { causal: true, ..self.0 })
    }

    /// Sets a mask that broadcasts to `[.., queries, keys]`, such as `[batch, 1, 1, keys]` for padding. A boolean one
    /// is true where a query may look; a float one is added to the scores. A query that sees no key gives zeros.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self(Attending { mask: Some(mask), ..self.0 })
    }

    /// Multiplies the scores by `scale` in place of `1 / sqrt(d)`.
    pub fn scale(self, scale: impl Operand<'g>) -> Self {
        Self(Attending { scale: Some(Term::of(scale)), ..self.0 })
    }

    /// Drops weights as [`Tensor::dropout`] does. The fused op rounds `p`, a single number, to a multiple of 1/8192.
    pub fn dropout(self, p: impl Operand<'g>) -> Self {
        Self(Attending { dropout: Some(Term::of(p)), ..self.0 })
    }

    /// Attends with `query` of shape `[.., heads, queries, d]` to `key` and `value`, of `[.., heads, keys, d]`.
    ///
    /// The leading axes broadcast. Keys and values may have a divisor of the queries' number of heads, and then
    /// neighbouring query heads share one. Values may have another `d`.
    #[track_caller]
    pub fn apply(self, query: Tensor<'g>, key: Tensor<'g>, value: Tensor<'g>) -> Tensor<'g> {
        query.graph().call("attention", || self.0.apply([query, key, value]))
    }
}
