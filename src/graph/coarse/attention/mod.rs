//! Fused attention, in the manner of FlashAttention, and its gradients.

mod cached;
mod grad;
mod record;
mod reference;

use std::collections::BTreeMap;

pub(crate) use self::cached::CachedAttention;
pub(crate) use self::record::{AttentionOptions, repeat_kv_heads, scores};
use super::{Backprop, Coarse, CoarseOp, Cost};
use crate::base::{DType, Value, shape};
use crate::graph::infer::{Declared, Inferred, Misfit, require};
use crate::graph::naive::{ErrorModel, Evaluated, floats};
use crate::graph::{Node, Op, Precision, Recorded, Setting, SettingReader, Tensor, TensorType};

/// The largest head size of a query, a key or a value. With any more, the kernel's tiles would not fit every GPU.
fn max_head_size(dtype: DType) -> usize {
    if dtype == DType::F64 { 128 } else { 256 }
}

/// The largest head size at which the fused op pays. In `f32`, the tiles of wider heads leave room for too few warps.
pub(crate) fn max_fused_head_size(dtype: DType) -> usize {
    if dtype.size() == 2 { max_head_size(dtype) } else { 128 }
}

/// Attention over tensors of `[batch, positions, heads, size]`. Query heads may share key heads (grouped-query).
///
/// A score is `scale * q · k`, plus the mask if that is a float. It is negative infinity where the mask is
/// false, outside a [span](AttentionOperands::spans), or where a causal query looks at a later key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionOp {
    pub part: AttentionPart,
    pub precision: Precision,
    pub scale: Value,
    pub causal: bool,
    pub masked: bool,
    /// Whether it has [`AttentionOperands::spans`]. Only the compiler adds them, after all gradients are taken.
    pub spanned: bool,
    /// The stream of random bits for dropout; see [`random::score_digit`](crate::base::random::score_digit).
    pub stream: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttentionPart {
    Output,
    /// The softmax statistics, `[batch, heads, queries, 2]`: a row's largest score `m`, and `1 / sum(exp(score - m))`.
    /// Both are 0 if the query sees no key. A single logsumexp would round the sum away under a mask of -1e9.
    Statistics,
    QueryGradient,
    KeyGradient,
    ValueGradient,
    /// The gradient of the scores, and so of an additive mask, in the wide type: `[batch / items, heads, queries, keys]`. Each
    /// `items` neighbours in the batch are added up.
    MaskGradient {
        items: usize,
    },
}

impl AttentionPart {
    const ALL: [Self; 6] = [
        Self::Output,
        Self::Statistics,
        Self::QueryGradient,
        Self::KeyGradient,
        Self::ValueGradient,
        Self::MaskGradient { items: 1 },
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Output => "attention",
            Self::Statistics => "attention_statistics",
            Self::QueryGradient => "attention_dq",
            Self::KeyGradient => "attention_dk",
            Self::ValueGradient => "attention_dv",
            Self::MaskGradient { .. } => "attention_dmask",
        }
    }

    /// The part that `op` gives, if it is attention.
    pub fn of(op: &Op) -> Option<Self> {
        if let Op::Coarse(Coarse::Attention(op)) = op { Some(op.part) } else { None }
    }

    /// Whether each of its rows belongs to a key, and not to a query.
    pub fn is_of_keys(self) -> bool {
        matches!(self, Self::KeyGradient | Self::ValueGradient)
    }

    fn is_gradient(self) -> bool {
        !matches!(self, Self::Output | Self::Statistics)
    }
}

/// The operands of an [`AttentionOp`], in order.
#[derive(Clone, Copy)]
pub(crate) struct AttentionOperands<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    /// Only a gradient has these.
    pub backward: Option<BackwardOperands<T>>,
    /// `[batch, heads, queries, keys]`.
    pub mask: Option<T>,
    /// `i32[batch, rows, 2]`: the first key that each query sees, and the one after its last. For the gradients of the keys and
    /// the values, the rows are keys, and the numbers count queries. With a mask, a third number is 0 for a row that ignores it.
    pub spans: Option<T>,
    pub dropout: Option<DropoutOperands<T>>,
}

#[derive(Clone, Copy)]
pub(crate) struct BackwardOperands<T> {
    pub output_gradient: T,
    pub statistics: T,
    /// `[batch, heads, queries]`: the dot product of each row of the output with its gradient.
    pub delta: T,
}

/// Three `i64` scalars.
#[derive(Clone, Copy)]
pub(crate) struct DropoutOperands<T> {
    /// The dropout threshold: a score is kept if its 13 random bits are at least this.
    pub threshold: T,
    /// The generator's seed and counter.
    pub seed: T,
    pub counter: T,
}

impl<T: Copy> AttentionOperands<T> {
    pub fn list(self) -> Vec<T> {
        let mut list = vec![self.q, self.k, self.v];
        list.extend(self.backward.iter().flat_map(|own| [own.output_gradient, own.statistics, own.delta]));
        list.extend(self.mask);
        list.extend(self.spans);
        list.extend(self.dropout.iter().flat_map(|own| [own.threshold, own.seed, own.counter]));
        list
    }
}

impl AttentionOp {
    /// Names the operands, if there are as many as the settings call for.
    pub fn operands<T: Copy>(&self, list: &[T]) -> Option<AttentionOperands<T>> {
        let mut list = list.iter().copied();
        let mut operands = AttentionOperands {
            q: list.next()?,
            k: list.next()?,
            v: list.next()?,
            backward: None,
            mask: None,
            spans: None,
            dropout: None,
        };
        if self.part.is_gradient() {
            operands.backward =
                Some(BackwardOperands { output_gradient: list.next()?, statistics: list.next()?, delta: list.next()? });
        }
        if self.masked {
            operands.mask = Some(list.next()?);
        }
        if self.spanned {
            operands.spans = Some(list.next()?);
        }
        if self.stream.is_some() {
            operands.dropout =
                Some(DropoutOperands { threshold: list.next()?, seed: list.next()?, counter: list.next()? });
        }
        list.next().is_none().then_some(operands)
    }
}

impl CoarseOp for AttentionOp {
    fn name(&self) -> &'static str {
        self.part.name()
    }

    fn signature(&self) -> &'static str {
        "takes q, k and v of one float type and [batch, positions, heads, at most 256, or 128 in f64]; for a \
         gradient, that of the output, the statistics and delta; then any mask; then, with `stream`, an i64[]"
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let AttentionOperands { q, k, v, backward, mask, spans, dropout } =
            self.operands(operands).ok_or(Misfit::Operands)?;
        let [batch, queries, heads, key_size] = q.dims()?;
        let [_, keys, kv_heads, value_size] = v.dims()?;
        let dtype = q.dtype;
        let wide = dtype.wide();
        let scores = [batch, heads, queries, keys];
        let output = [batch, queries, heads, value_size];
        let statistics = [batch, heads, queries, 2];

        require(dtype.is_float() && self.scale.float().is_finite() && shape::is_legal(&scores))?;
        require(k.is(dtype, &[batch, keys, kv_heads, key_size]) && v.is(dtype, &[batch, keys, kv_heads, value_size]))?;
        require(kv_heads > 0 && heads.is_multiple_of(kv_heads))?;
        require([key_size, value_size].iter().all(|size| (1..=max_head_size(dtype)).contains(size)))?;
        require(mask.is_none_or(|mask| mask.is(DType::Bool, &scores) || mask.is(wide, &scores)))?;
        let rows = if self.part.is_of_keys() { keys } else { queries };
        require(spans.is_none_or(|spans| spans.is(DType::I32, &[batch, rows, 2 + usize::from(self.masked)])))?;
        if let Some(backward) = backward {
            require(backward.output_gradient.is(dtype, &output))?;
            require(backward.statistics.is(wide, &statistics) && backward.delta.is(wide, &scores[..3]))?;
        }
        if let Some(DropoutOperands { threshold, seed, counter }) = dropout {
            // One random draw serves two queries by two keys, in blocks of 16 by 16.
            require(shape::is_legal(&[batch, heads, queries.div_ceil(16) * 8, keys.div_ceil(16) * 8]))?;
            require([threshold, seed, counter].iter().all(|number| number.is(DType::I64, &[])))?;
        }
        Ok(match self.part {
            AttentionPart::Output => TensorType::new(dtype, &output),
            AttentionPart::Statistics => TensorType::new(wide, &statistics),
            AttentionPart::QueryGradient => q.tensor_type(),
            AttentionPart::KeyGradient => k.tensor_type(),
            AttentionPart::ValueGradient => v.tensor_type(),
            AttentionPart::MaskGradient { items } => {
                require(items > 0 && batch.is_multiple_of(items))?;
                TensorType::new(wide, &[batch / items, heads, queries, keys])
            }
        })
    }

    /// The statistics and the mask, which is mostly a broadcast, are left out of the bytes. What a mask or a span hides counts as work.
    fn cost(&self, operands: &[&Node], parts: &[&Node]) -> Cost {
        let dims = |operand: usize| operands[operand].dims().expect("the node was admitted").map(|size| size as u128);
        let [batch, queries, heads, key_size] = dims(0);
        let [_, keys, kv_heads, value_size] = dims(2);
        let diagonal = queries.min(keys);
        let scores =
            if self.causal { diagonal * (diagonal + 1) / 2 + (queries - diagonal) * keys } else { queries * keys };
        let query_rows = queries * heads;
        let key_rows = keys * kv_heads;
        // The multiply-adds for each score, and the elements of the gradients that are written.
        let work = |part: AttentionPart| match part {
            AttentionPart::Output | AttentionPart::Statistics => (key_size + value_size, 0),
            AttentionPart::QueryGradient => (2 * key_size + value_size, query_rows * key_size),
            AttentionPart::KeyGradient | AttentionPart::ValueGradient => {
                (2 * (key_size + value_size), key_rows * (key_size + value_size))
            }
            AttentionPart::MaskGradient { items } => (key_size + value_size, 2 * query_rows * keys / items as u128),
        };
        let others = parts.iter().filter_map(|node| AttentionPart::of(&node.op));
        let passes = BTreeMap::from_iter(others.chain([self.part]).map(|part| (part.is_of_keys(), work(part))));
        let (terms, gradients) = passes.into_values().fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        let elements = (query_rows + key_rows) * (key_size + value_size) + gradients;
        Cost { bytes: batch * elements * operands[0].dtype.size() as u128, flops: 2 * batch * heads * scores * terms }
    }

    fn words() -> Vec<&'static str> {
        AttentionPart::ALL.map(AttentionPart::name).into()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        let mut part = AttentionPart::ALL[word];
        if let AttentionPart::MaskGradient { items } = &mut part {
            *items = settings.integer("items")?.unwrap_or(1);
        }
        let scale = settings.float("scale")?.ok_or_else(|| settings.missing("scale"))?;
        let stream = settings.integer("stream")?;
        // A file lists the dropout threshold, but not the generator's seed and counter.
        let unmasked = if part.is_gradient() { 6 } else { 3 } + usize::from(stream.is_some());
        let masked = settings.operand_count() > unmasked;
        let precision = settings.precision()?;
        Ok(Self { part, precision, scale, causal: settings.flag("causal")?, masked, spanned: false, stream })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        let settings = [
            Some(("scale", Setting::Float(self.scale))),
            Setting::flag("causal", self.causal),
            Setting::flag("spans", self.spanned),
            self.stream.map(|stream| ("stream", Setting::Integer(stream as usize))),
            if let AttentionPart::MaskGradient { items: items @ 2.. } = self.part {
                Some(("items", Setting::Integer(items)))
            } else {
                None
            },
            Setting::precision(self.precision),
        ];
        settings.into_iter().flatten().collect()
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>> {
        grad::rule(*self, node, position)
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        floats(reference::values(self, operands, result))
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, tf32: bool) -> ErrorModel {
        ErrorModel::Bounds(reference::error_bounds(self, operands, result, tf32))
    }

    /// It is never constant-folded, since its work is quadratic in the sequence length.
    fn is_foldable(&self) -> bool {
        false
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }

    fn stream(&self) -> Option<u32> {
        self.stream
    }

    fn first_part(&self) -> Option<Coarse> {
        let part = match self.part {
            AttentionPart::Output | AttentionPart::Statistics => AttentionPart::Output,
            AttentionPart::QueryGradient | AttentionPart::KeyGradient | AttentionPart::ValueGradient => {
                AttentionPart::QueryGradient
            }
            AttentionPart::MaskGradient { .. } => return None,
        };
        Some(Coarse::Attention(Self { part, ..*self }))
    }
}
