//! Records attention: as the fused op where that fits, and otherwise as matmuls and a softmax.

use super::{AttentionOp, AttentionOperands, AttentionPart, DropoutOperands, max_fused_head_size};
use crate::base::random::DIGITS;
use crate::base::{DType, Value, shape};
use crate::graph::{Mistake, Recorded, Tensor, Term};

/// The settings of attention as the user gave them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AttentionOptions<'g> {
    pub causal: bool,
    pub mask: Option<Tensor<'g>>,
    pub scale: Option<Term<'g>>,
    pub dropout: Option<Term<'g>>,
}

impl<'g> AttentionOptions<'g> {
    /// Attends with operands of `[.., positions, size]`.
    pub fn apply(mut self, operands: [Tensor<'g>; 3]) -> Recorded<Tensor<'g>> {
        let graph = operands[0].graph();
        for operand in operands {
            if graph.own(operand)?.expect_float()?.ndim() < 2 {
                return Err(Mistake::shape("at least two axes", &operand.dims()?));
            }
        }
        let [mut q, k, v] = operands.map(Tensor::autocast);
        if let Some(other) = [k, v].into_iter().find(|other| other.dtype() != q.dtype()) {
            return Err(Mistake::dtype(format!("{}, the type of the queries", q.dtype()), other.dtype()));
        }
        let queries = q.size(-2);
        let keys = k.size(-2);
        let size = q.size(-1);
        let value_size = v.size(-1);
        if k.size(-1) != size {
            return Err(Mistake::shape(format!("keys of size {size}, as the queries are"), &k.dims()?));
        }
        if v.size(-2) != keys {
            return Err(Mistake::shape(format!("a value for each of the {keys} keys"), &v.dims()?));
        }
        let mask = self.mask.map(|mask| graph.own(mask)).transpose()?;
        self.mask =
            mask.map(|mask| if mask.dtype() == DType::Bool { Ok(mask) } else { mask.expect_float() }).transpose()?;
        let (leading, kv_heads) = self.leading_axes([q, k, v])?;
        let (outer, heads) = leading.split_last().map_or((&[][..], 1), |(&heads, outer)| (outer, heads));
        let expanded = |x: Tensor<'g>, heads: usize| x.expand_to(&[outer, &[heads, x.size(-2), x.size(-1)]].concat());

        let mut scale = self.scale.unwrap_or(Term::of(1.0 / (size.max(1) as f64).sqrt()));
        if let Term::Tensor(factor) = scale
            && graph.own(factor)?.dims()?.last().is_none_or(|&keys| keys == 1)
        {
            q = (operands[0] * factor).cast(q.dtype());
            scale = Term::of(1.0);
        }
        let q = expanded(q, heads)?;
        let k = expanded(k, kv_heads)?;
        let v = expanded(v, kv_heads)?;
        let widest = max_fused_head_size(q.dtype());
        let fits = kv_heads > 0 && [size, value_size].iter().all(|size| (1..=widest).contains(size));
        let output = match scale.literal() {
            Some(scale) if !scale.is_finite() => return Err(Mistake::argument(format!("the scale is {scale}"))),
            Some(scale) if fits => self.fused([q, k, v], scale)?,
            _ => {
                let weights = scores(q, k, scale, self.causal, self.mask)?.softmax(-1);
                self.dropout.map_or(weights, |p| weights.dropout(p)).cast(v.dtype()).matmul(repeat_kv_heads(v, heads)?)
            }
        };
        output.reshape_to(&[&leading[..], &[queries, value_size]].concat())
    }

    /// The axes before the last two of the result, and how many heads the keys and values have among those.
    fn leading_axes(self, [q, k, v]: [Tensor<'g>; 3]) -> Recorded<(Vec<usize>, usize)> {
        let leading = |x: Tensor<'_>| x.shape()[..x.ndim().saturating_sub(2)].to_vec();
        let with = |known: &[usize], more: &[usize], found: Tensor<'_>| {
            shape::broadcast(known, more).map(|common| common.to_vec()).ok_or_else(|| {
                Mistake::shape(format!("leading axes that broadcast with {known:?}"), &found.shape())
                    .advise("heads lie on the third axis from the end, and those of the keys must divide the queries'")
            })
        };
        let mut kv_axes = with(&leading(k), &leading(v), v)?;
        let kv_heads = kv_axes.last().copied().unwrap_or(1);
        let heads = leading(q).last().copied().unwrap_or(1);
        if let Some(last) = kv_axes.last_mut().filter(|_| heads > 1 && heads.is_multiple_of(kv_heads)) {
            *last = heads;
        }
        let mut common = with(&leading(q), &kv_axes, k)?;
        for wider in self.mask.into_iter().chain(self.scale.and_then(Term::tensor)) {
            common = with(&common, &leading(wider), wider)?;
        }
        Ok((common, kv_heads))
    }

    /// The fused op, on operands of `[.., heads, positions, size]`.
    fn fused(self, operands: [Tensor<'g>; 3], scale: f64) -> Recorded<Tensor<'g>> {
        let graph = operands[0].graph();
        let dims = operands[0].dims()?;
        let batch = shape::count(&dims[..dims.len() - 3]);
        let keys = operands[1].size(-2);
        let merged = |x: Tensor<'g>| x.reshape((batch, x.size(-3), x.size(-2), x.size(-1)));
        let [q, k, v] = operands.map(|x| merged(x).transpose(1, 2));
        let score_shape = [&dims[..dims.len() - 1], &[keys]].concat();
        let typed = self.mask.map(|mask| if mask.dtype() == DType::Bool { mask } else { mask.cast(q.dtype().wide()) });
        let mask = typed.map(|mask| mask.expand_to(&score_shape).map(merged)).transpose()?;

        let mut stream = None;
        let mut dropout = None;
        if let Some(p) = self.dropout
            && let Some(p) = graph.dropout_probability(p)?
        {
            if p.numel() != 1 {
                return Err(Mistake::shape("a single number for the dropout", &p.dims()?));
            }
            let (number, [seed, counter]) = graph.random_stream(None)?;
            let threshold = (p.reshape_to(&[])?.clamp(0, 1) * DIGITS).round().cast(DType::I64);
            stream = Some(number);
            dropout = Some(DropoutOperands { threshold, seed, counter });
        }
        let precision = graph.precision().of_matmuls();
        let scale = Value::Float(scale);
        let op = AttentionOp {
            part: AttentionPart::Output,
            precision,
            scale,
            causal: self.causal,
            masked: mask.is_some(),
            spanned: false,
            stream,
        };
        let operands = AttentionOperands { q, k, v, backward: None, mask, spans: None, dropout }.list();
        // All else was checked above, so the shape rule can only refuse the number of scores.
        Ok(graph.apply(op, &operands).map_err(|_| Mistake::SizeOverflow(score_shape))?.transpose(1, 2))
    }
}

/// Repeats each head of `[.., heads, positions, size]` for the query heads of its group.
pub(crate) fn repeat_kv_heads(x: Tensor<'_>, heads: usize) -> Recorded<Tensor<'_>> {
    let dims = x.dims()?;
    let (outer, matrix) = dims.split_at(dims.len() - 2);
    let repeated = x.unsqueeze(-3).expand_to(&[outer, &[heads / x.size(-3).max(1)], matrix].concat())?;
    repeated.reshape_to(&[&outer[..outer.len() - 1], &[heads], matrix].concat())
}

/// The masked scores of `[.., heads, positions, size]`, in a wide type.
pub(crate) fn scores<'g>(
    q: Tensor<'g>,
    k: Tensor<'g>,
    scale: Term<'g>,
    causal: bool,
    mask: Option<Tensor<'g>>,
) -> Recorded<Tensor<'g>> {
    let graph = q.graph();
    let wide = q.dtype().wide();
    let mut scores = q.matmul(repeat_kv_heads(k, q.size(-3))?.t()).cast(wide) * scale.to(graph, wide)?;
    scores = match mask.map(|mask| mask.expand_to(&scores.dims()?)).transpose()? {
        Some(mask) if mask.dtype() == DType::Bool => scores.masked_fill(!mask, f64::NEG_INFINITY),
        Some(mask) => scores + mask.cast(wide),
        None => scores,
    };
    let future = || graph.ones(DType::Bool, [q.size(-2), k.size(-2)]).triu(1);
    Ok(if causal { scores.masked_fill(future(), f64::NEG_INFINITY) } else { scores })
}
