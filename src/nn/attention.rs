use crate::base::DType;
use crate::graph::{AttentionOptions, Mistake, Operand, Recorded, Tensor, Term};

/// Scaled dot-product attention: `softmax(q kᵀ / sqrt(d) + mask) v`.
///
/// With heads of up to 128 elements, or 256 in 16 bits, this is one fused op, whose memory is linear in the sequence
/// length. It reads slices of a packed QKV projection in place, and its gradient is deterministic. Wider heads, a scale
/// that differs between keys, and second derivatives all materialize the score matrix.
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
pub struct Attention<'g> {
    options: AttentionOptions<'g>,
    window: Option<usize>,
    documents: Option<Documents<'g>>,
}

/// Where the documents of a packed row lie.
#[derive(Clone, Copy, Debug)]
enum Documents<'g> {
    Segments(Tensor<'g>),
    Offsets(Tensor<'g>),
}

impl<'g> Attention<'g> {
    /// Attention in which every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` see only the keys up to `i`.
    pub fn causal(self) -> Self {
        Self { options: AttentionOptions { causal: true, ..self.options }, ..self }
    }

    /// Lets query `i` see key `j` only if they are less than `size` apart. A causal query then sees `size` keys, its own included.
    /// Queries count from 0, so over a cache, give the window as a [`mask`](Self::mask).
    #[doc(alias = "sliding_window")]
    pub fn window(self, size: usize) -> Self {
        Self { window: Some(size), ..self }
    }

    /// Keeps the documents of a packed row apart. `ids` are integers of `[.., length]`, with the axes that lie before the heads.
    /// Neighbouring positions with equal ids are one document. [`Packed`](super::Packed) makes such rows.
    pub fn segments(self, ids: Tensor<'g>) -> Self {
        Self { documents: Some(Documents::Segments(ids)), ..self }
    }

    /// Like [`segments`](Self::segments), from integers of `[.., count]` in ascending order. A new document starts at each, and
    /// equal ones leave a document empty. An offset beyond the length fails the launch with
    /// [`Error::CapacityExceeded`](crate::Error::CapacityExceeded).
    #[doc(alias("cu_seqlens", "varlen"))]
    pub fn offsets(self, offsets: Tensor<'g>) -> Self {
        Self { documents: Some(Documents::Offsets(offsets)), ..self }
    }

    /// Sets a mask that broadcasts to `[.., queries, keys]`, such as `[batch, 1, 1, keys]` for padding. A boolean mask
    /// is true where a query may attend, and a float mask is added to the scores. A query that sees no key gives zeros.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self { options: AttentionOptions { mask: Some(mask), ..self.options }, ..self }
    }

    /// Multiplies the scores by `scale` in place of `1 / sqrt(d)`.
    pub fn scale(self, scale: impl Operand<'g>) -> Self {
        Self { options: AttentionOptions { scale: Some(Term::of(scale)), ..self.options }, ..self }
    }

    /// Applies [`Tensor::dropout`] to the attention weights. The fused op rounds `p`, a single number, to a multiple of
    /// 1/8192.
    pub fn dropout(self, p: impl Operand<'g>) -> Self {
        Self { options: AttentionOptions { dropout: Some(Term::of(p)), ..self.options }, ..self }
    }

    /// Attends with `query` of shape `[.., heads, queries, d]` to `key` and `value`, of `[.., heads, keys, d]`.
    ///
    /// The leading axes broadcast. The number of key/value heads may be any divisor of the number of query heads, and
    /// adjacent query heads then share one (grouped-query attention). Values may have another `d`.
    #[track_caller]
    pub fn apply(self, query: Tensor<'g>, key: Tensor<'g>, value: Tensor<'g>) -> Tensor<'g> {
        query.graph().call("attention", || {
            let mask = match (self.visible(query, key)?, self.options.mask) {
                (Some(visible), Some(mask)) if mask.dtype() == DType::Bool => Some(visible & mask),
                (Some(visible), Some(bias)) => Some(visible.if_else(bias.expect_float()?, f64::NEG_INFINITY)),
                (visible, mask) => visible.or(mask),
            };
            AttentionOptions { mask, ..self.options }.apply([query, key, value])
        })
    }

    /// The mask of the window and the documents. The compiler turns it into a span for each row, and never stores it.
    fn visible(self, query: Tensor<'g>, key: Tensor<'g>) -> Recorded<Option<Tensor<'g>>> {
        if self.window.is_none() && self.documents.is_none() {
            return Ok(None);
        }
        let graph = query.graph();
        let queries = query.dims()?[query.axis(-2)?];
        let keys = graph.own(key)?.dims()?[key.axis(-2)?];
        let is_near = self.window.map(|size| {
            let distance = graph.arange(queries).unsqueeze(1) - graph.arange(keys);
            let size = size.min(queries.max(keys)) as i64;
            distance.lt(size) & distance.gt(-size)
        });
        let Some(documents) = self.documents else { return Ok(is_near) };
        if keys != queries {
            return Err(Mistake::shape(format!("a key for each of the {queries} packed queries"), &key.dims()?));
        }
        let numbers = documents.starts(queries)?.cast(DType::I64).cumsum(-1);
        let is_same = numbers.unsqueeze(-1).eq(numbers.unsqueeze(-2));
        let is_same = if numbers.ndim() > 1 { is_same.unsqueeze(-3) } else { is_same };
        Ok(Some(is_near.map_or(is_same, |is_near| is_near & is_same)))
    }
}

impl<'g> Documents<'g> {
    /// Whether a document starts at each position of `[.., length]`.
    fn starts(self, length: usize) -> Recorded<Tensor<'g>> {
        let ids = match self {
            Self::Segments(ids) => ids.as_indices()?,
            Self::Offsets(offsets) => {
                let offsets = offsets.checked_offsets(length)?;
                let shape = [&offsets.dims()?[..offsets.ndim() - 1], &[length]].concat();
                offsets.searchsorted(offsets.graph().arange(length).expand_to(&shape)?, true)
            }
        };
        let dims = ids.dims()?;
        if dims.last() != Some(&length) {
            return Err(Mistake::shape(format!("an id for each of the {length} positions"), &dims));
        }
        let previous = (ids.graph().arange(length) - 1).clamp_min(0);
        Ok(ids.ne(ids.index_select(-1, previous)))
    }
}
