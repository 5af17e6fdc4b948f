//! `Attention`. It is Refrain's fused op, unless it caps its scores or gives them as an output.

use super::Slot::{Data, Setting};
use super::elementwise::named_type;
use super::{Call, Operator, Outputs, op};
use crate::base::DType;
use crate::graph::{Attending, Mistake, Recorded, Tensor, Term, for_each_head, scores};
use crate::onnx::call::absent;

const SETTINGS: &[&str] = &[
    "is_causal",
    "kv_num_heads",
    "left_window_size",
    "q_num_heads",
    "qk_matmul_output_mode",
    "right_window_size",
    "scale",
    "softcap",
    "softmax_precision",
];

pub(super) const OPERATORS: &[Operator] =
    &[op("Attention", &[Data, Data, Data, Data, Data, Data, Setting], SETTINGS, attention)];

/// An input as `[batch, heads, positions, size]`.
fn by_head<'g>(c: &Call<'_, 'g>, place: usize, heads: &str) -> Recorded<Tensor<'g>> {
    let x = c.floats(place)?;
    match x.ndim() {
        4 => Ok(x),
        3 => Ok(x
            .unflatten(2, (c.int(heads)?.filter(|&heads| heads > 0).ok_or_else(|| absent(heads))?, -1))
            .transpose(1, 2)),
        _ => Err(Mistake::shape("three or four axes", &x.dims()?)),
    }
}

fn attention<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let graph = c.graph;
    let q = by_head(c, 0, "q_num_heads")?;
    let with_past = |place| {
        let new = by_head(c, place, "kv_num_heads")?;
        Ok(c.optional_like(place + 3, new)?.map_or(new, |past| graph.concat(&[past.cast(new.dtype()), new], 2)))
    };
    let k = with_past(1)?;
    let v = with_past(2)?;
    let heads = q.dims()?[1];
    if k.dims()?[..3] != v.dims()?[..3] || k.size(0) != q.size(0) || k.size(1) == 0 || !heads.is_multiple_of(k.size(1))
    {
        return Err(Mistake::shape(
            format!("keys that fit queries {:?} and values {:?}", q.shape(), v.shape()),
            &k.dims()?,
        ));
    }
    let (causal, mask) = masks(c, &[q.size(0), heads, q.size(2), k.size(2)])?;
    let scale = Term::of(c.float("scale")?.unwrap_or(1.0 / (q.size(3).max(1) as f64).sqrt()));
    let cap = c.number("softcap", 0.0)?;
    let is_exact = named_type(c, "softmax_precision")? == Some(DType::F64);
    let (mixed, shown) = if cap <= 0.0 && !is_exact && !c.node.gives(3) {
        let dtype =
            if graph.precision().narrow().is_some() || v.dtype() == q.dtype() { q.product_dtype() } else { DType::F32 };
        let operands = [q, k, v].map(|operand| operand.cast(dtype));
        (Attending { causal, mask, scale: Some(scale), dropout: None }.apply(operands)?.cast(q.product_dtype()), None)
    } else {
        let wide = if is_exact { DType::F64 } else { q.dtype().wide() };
        let raw = scores(q.cast(wide), k.cast(wide), scale, false, None)?;
        let mut masked = if cap > 0.0 { (raw / cap).tanh() * cap } else { raw };
        let future = causal.then(|| graph.ones(DType::Bool, [q.size(2), k.size(2)]).tril(0));
        for mask in mask.into_iter().chain(future) {
            masked = restricted(masked, mask);
        }
        let weights = masked.softmax(-1);
        let shown = if c.int("qk_matmul_output_mode")? == Some(3) { weights } else { raw };
        (weights.matmul(for_each_head(v.cast(wide), heads)?).cast(q.product_dtype()), Some(shown.cast(q.dtype())))
    };
    let result = if c.kind(0)?.1.len() == 3 { mixed.transpose(1, 2).flatten(2) } else { mixed };
    Ok([result, k, v].into_iter().chain(shown).collect())
}

/// Scores or a mask, under one more mask. A float one is added.
fn restricted<'g>(x: Tensor<'g>, mask: Tensor<'g>) -> Tensor<'g> {
    match (x.dtype(), mask.dtype()) {
        (DType::Bool, DType::Bool) => x & mask,
        (_, DType::Bool) => mask.if_else(x, f64::NEG_INFINITY),
        (dtype, _) => x + mask.cast(dtype),
    }
}

/// Whether the fused op's own causal mask applies, and all other masks as one.
fn masks<'g>(c: &Call<'_, 'g>, shape: &[usize; 4]) -> Recorded<(bool, Option<Tensor<'g>>)> {
    let graph = c.graph;
    let &[batch, _, queries, keys] = shape;
    let given = c.optional(3)?.map(|mask| {
        // The keys that a short mask does not reach are masked.
        let lacking = mask.shape().last().map_or(0, |&reached| keys.saturating_sub(reached));
        let mask = if mask.dtype().is_integer() { mask.cast(DType::F32) } else { mask };
        let fill = if mask.dtype() == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
        if lacking > 0 { mask.pad(-1, 0, lacking, fill) } else { mask }.expand_to(shape)
    });
    let lengths = c.optional(6)?.map(|lengths| lengths.as_indices()?.reshape_to(&[batch, 1, 1, 1])).transpose()?;
    // The queries follow the past keys, or are the last of the keys that are no padding.
    let past = c.optional(4)?.map_or(0, |past| past.size(2) as i64);
    let own = graph.arange(queries).unsqueeze(1);
    let key = graph.arange(keys);
    let ahead = key - lengths.map_or(own + past, |lengths| own + lengths - queries as i64);
    let is_causal = c.flag("is_causal", false)?;
    let is_shifted = past > 0 || lengths.is_some();
    let reach = |name| Ok(c.int(name)?.filter(|&size| size >= 0));
    let allowed = [
        (is_causal && is_shifted).then(|| ahead.le(0)),
        reach("left_window_size")?.map(|size| ahead.ge(-size)),
        reach("right_window_size")?.map(|size| ahead.le(size)),
        lengths.map(|lengths| key.lt(lengths)),
    ];
    Ok((
        is_causal && !is_shifted,
        given.transpose()?.into_iter().chain(allowed.into_iter().flatten()).reduce(restricted),
    ))
}
