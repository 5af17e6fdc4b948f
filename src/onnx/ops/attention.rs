//! `Attention`. It becomes Refrain's fused op, unless it soft-caps its scores, outputs them, or takes its softmax in
//! `f64`.

use super::InputUse::{Data, NoGradient};
use super::elementwise::dtype_attribute;
use super::{NodeContext, Operator, Outputs, op};
use crate::base::DType;
use crate::graph::{AttentionOptions, Mistake, Recorded, Tensor, Term, repeat_kv_heads, scores};
use crate::onnx::call::missing_attribute;

const ATTRIBUTES: &[&str] = &[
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
    &[op("Attention", &[Data, Data, Data, Data, Data, Data, NoGradient], ATTRIBUTES, attention).product()];

/// An input as `[batch, heads, positions, size]`.
fn split_heads<'g>(c: &NodeContext<'_, 'g>, index: usize, heads: &str) -> Recorded<Tensor<'g>> {
    let x = c.float_input(index)?;
    match x.ndim() {
        4 => Ok(x),
        3 => Ok(x
            .unflatten(2, (c.int(heads)?.filter(|&heads| heads > 0).ok_or_else(|| missing_attribute(heads))?, -1))
            .transpose(1, 2)),
        _ => Err(Mistake::shape("three or four axes", &x.dims()?)),
    }
}

fn attention<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let graph = c.graph;
    let q = split_heads(c, 0, "q_num_heads")?;
    let with_past = |index| {
        let new = split_heads(c, index, "kv_num_heads")?;
        Ok(c.optional_input_like(index + 3, new)?.map_or(new, |past| graph.concat(&[past.cast(new.dtype()), new], 2)))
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
    let cap = c.float_or("softcap", 0.0)?;
    let is_f64 = dtype_attribute(c, "softmax_precision")? == Some(DType::F64);
    let (attended, qk_output) = if cap <= 0.0 && !is_f64 && !c.node.has_output(3) {
        let dtype = if graph.precision().narrow().is_some() || v.dtype() == q.dtype() {
            q.autocast_dtype()
        } else {
            DType::F32
        };
        let operands = [q, k, v].map(|operand| operand.cast(dtype));
        (
            AttentionOptions { causal, mask, scale: Some(scale), dropout: None }
                .apply(operands)?
                .cast(q.autocast_dtype()),
            None,
        )
    } else {
        let wide = if is_f64 { DType::F64 } else { q.dtype().wide() };
        let raw_scores = scores(q.cast(wide), k.cast(wide), scale, false, None)?;
        let mut masked = if cap > 0.0 { (raw_scores / cap).tanh() * cap } else { raw_scores };
        let causal_mask = causal.then(|| graph.ones(DType::Bool, [q.size(2), k.size(2)]).tril(0));
        for mask in mask.into_iter().chain(causal_mask) {
            masked = apply_mask(masked, mask);
        }
        let weights = masked.softmax(-1);
        let qk_output = if c.int("qk_matmul_output_mode")? == Some(3) { weights } else { raw_scores };
        (
            weights.matmul(repeat_kv_heads(v.cast(wide), heads)?).cast(q.autocast_dtype()),
            Some(qk_output.cast(q.dtype())),
        )
    };
    let result = if c.dtype_and_shape(0)?.1.len() == 3 { attended.transpose(1, 2).flatten(2) } else { attended };
    Ok([result, k, v].into_iter().chain(qk_output).collect())
}

/// Applies `mask` to `x`, which holds scores or another mask. A float mask is added.
fn apply_mask<'g>(x: Tensor<'g>, mask: Tensor<'g>) -> Tensor<'g> {
    match (x.dtype() == DType::Bool, mask.dtype() == DType::Bool) {
        (true, true) => x & mask,
        (false, true) => mask.if_else(x, f64::NEG_INFINITY),
        (_, false) => x + mask.cast(x.dtype()),
    }
}

/// Whether the fused op's built-in causal mask applies, and all other masks combined into one.
fn masks<'g>(c: &NodeContext<'_, 'g>, shape: &[usize; 4]) -> Recorded<(bool, Option<Tensor<'g>>)> {
    let graph = c.graph;
    let &[batch, _, queries, keys] = shape;
    let explicit_mask = c.optional_input(3)?.map(|mask| {
        // A mask may be shorter than the keys, and the keys beyond it are masked out.
        let missing_keys = mask.shape().last().map_or(0, |&mask_keys| keys.saturating_sub(mask_keys));
        let mask = if mask.dtype().is_integer() { mask.cast(DType::F32) } else { mask };
        let fill = if mask.dtype() == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
        if missing_keys > 0 { mask.pad(-1, 0, missing_keys, fill) } else { mask }.expand_to(shape)
    });
    let lengths =
        c.optional_input(6)?.map(|lengths| lengths.as_indices()?.reshape_to(&[batch, 1, 1, 1])).transpose()?;
    // The queries are positioned after the past keys or, with `lengths`, at the end of the keys that are not padding.
    let past = c.optional_input(4)?.map_or(0, |past| past.size(2) as i64);
    let query = graph.arange(queries).unsqueeze(1);
    let key = graph.arange(keys);
    let key_offset = key - lengths.map_or(query + past, |lengths| query + lengths - queries as i64);
    let is_causal = c.flag("is_causal", false)?;
    let is_shifted = past > 0 || lengths.is_some();
    let window_size = |name| Ok(c.int(name)?.filter(|&size| size >= 0));
    let allowed = [
        (is_causal && is_shifted).then(|| key_offset.le(0)),
        window_size("left_window_size")?.map(|size| key_offset.ge(-size)),
        window_size("right_window_size")?.map(|size| key_offset.le(size)),
        lengths.map(|lengths| key.lt(lengths)),
    ];
    Ok((
        is_causal && !is_shifted,
        explicit_mask.transpose()?.into_iter().chain(allowed.into_iter().flatten()).reduce(apply_mask),
    ))
}
