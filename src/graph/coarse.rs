//! The settings and the type rules of the ops that are too coarse to be composed: attention, convolution,
//! and a product with an epilogue.
//!
//! A node has one result. Where one kernel gives several, each is a *part*: a node of its own, which is
//! defined without the others. The compiler gives the parts that have equal operands one launch.

use super::{Node, Precision};
use crate::base::{DType, Value, shape};

/// The most elements of one head of a query, a key or a value.
pub(crate) const MAX_HEAD_SIZE: usize = 128;
/// The largest stride, padding or dilation. Sums and products of these and of sizes then fit 64 bits.
pub(crate) const MAX_SPACING: usize = 1 << 20;

/// Attention over tensors of `[batch, positions, heads, size]`. Query heads share key heads in groups.
///
/// A score is `scale * q · k`, plus the mask if that is a float. It is negative infinity where the mask is
/// false, or where a causal query looks at a later key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub part: AttentionPart,
    pub precision: Precision,
    pub scale: Value,
    pub causal: bool,
    pub masked: bool,
    /// The stream of random bits for dropout; see [`random::score_digit`](crate::base::random::score_digit).
    pub stream: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttentionPart {
    Values,
    /// `[batch, heads, queries, 2]`: the largest score of a row, and the reciprocal of the sum of the
    /// exponentials of the scores less that. Both are 0 if the query sees no key. One logarithm would not
    /// do, since beside a mask of -1e9 it loses the sum.
    Statistics,
    QueryGradient,
    KeyGradient,
    ValueGradient,
}

/// The operands of an [`Attention`], in order.
#[derive(Clone, Copy)]
pub(crate) struct Attended<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    /// For a gradient: that of the values, the statistics, and `[batch, heads, queries]` products of each
    /// row of the values with its gradient.
    pub backward: Option<[T; 3]>,
    /// `[batch, heads, queries, keys]`.
    pub mask: Option<T>,
    /// The least digit that is kept, the generator's seed, and its count of draws.
    pub dropout: Option<[T; 3]>,
}

impl AttentionPart {
    pub const ALL: [Self; 5] =
        [Self::Values, Self::Statistics, Self::QueryGradient, Self::KeyGradient, Self::ValueGradient];

    pub fn name(self) -> &'static str {
        ["attention", "attention_statistics", "attention_dq", "attention_dk", "attention_dv"][self as usize]
    }

    pub fn is_gradient(self) -> bool {
        !matches!(self, Self::Values | Self::Statistics)
    }
}

impl<T: Copy> Attended<T> {
    pub fn list(self) -> Vec<T> {
        let rest = self.backward.into_iter().flatten().chain(self.mask).chain(self.dropout.into_iter().flatten());
        [self.q, self.k, self.v].into_iter().chain(rest).collect()
    }
}

impl Attention {
    /// Names the operands, if there are as many as the settings call for.
    pub fn operands<T: Copy>(&self, all: &[T]) -> Option<Attended<T>> {
        let (&[q, k, v], rest) = all.split_first_chunk()?;
        let (backward, rest) = rest.split_at_checked(if self.part.is_gradient() { 3 } else { 0 })?;
        let (mask, dropout) = rest.split_at_checked(self.masked.into())?;
        let backward = backward.try_into().ok();
        let mask = mask.first().copied();
        (dropout.len() == if self.stream.is_some() { 3 } else { 0 }).then(|| Attended {
            q,
            k,
            v,
            backward,
            mask,
            dropout: dropout.try_into().ok(),
        })
    }

    /// The type and shape of the result, if the operands fit.
    pub fn result(&self, operands: &[&Node]) -> Option<(DType, [usize; 4])> {
        let Attended { q, k, v, backward, mask, dropout } = self.operands(operands)?;
        let (&[batch, queries, heads, size], &[_, keys, shared, value_size]) = (&q.shape[..], &v.shape[..]) else {
            return None;
        };
        let is = |node: &Node, dtype: DType, shape: &[usize]| node.dtype == dtype && *node.shape == *shape;
        let dtype = q.dtype;
        let wide = q.dtype.wide();
        let scores = [batch, heads, queries, keys];
        let values = [batch, queries, heads, value_size];
        let statistics = [batch, heads, queries, 2];
        let [own_key, own_value] = [size, value_size].map(|size| [batch, keys, shared, size]);
        let fits = dtype.is_float()
            && self.scale.float().is_finite()
            && is(k, dtype, &own_key)
            && is(v, dtype, &own_value)
            && shared > 0
            && heads.is_multiple_of(shared)
            && [size, value_size].iter().all(|size| (1..=MAX_HEAD_SIZE).contains(size))
            && shape::is_legal(&scores)
            && backward.is_none_or(|[gradient, known, products]| {
                is(gradient, dtype, &values) && is(known, wide, &statistics) && is(products, wide, &scores[..3])
            })
            && mask.is_none_or(|mask| is(mask, DType::Bool, &scores) || is(mask, wide, &scores))
            && dropout.is_none_or(|numbers| {
                shape::is_legal(&[batch, heads, queries.div_ceil(16) * 8, keys.div_ceil(16) * 8])
                    && numbers.iter().all(|number| is(number, DType::I64, &[]))
            });
        fits.then_some(match self.part {
            AttentionPart::Values => (dtype, values),
            AttentionPart::Statistics => (wide, statistics),
            AttentionPart::QueryGradient => (dtype, [batch, queries, heads, size]),
            AttentionPart::KeyGradient => (dtype, own_key),
            AttentionPart::ValueGradient => (dtype, own_value),
        })
    }
}

/// One of the three derivatives of the form `sum(output * correlate(input, weight))`. Each is the gradient
/// of the other two.
///
/// The input and the output are `[batch, channels, height, width]`, and the weight is
/// `[output channels, input channels of a group, height, width]`. The operands are the two that are not the
/// result, in the order of [`ConvPart`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub part: ConvPart,
    pub precision: Precision,
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ConvPart {
    Input,
    Weight,
    Output,
}

impl ConvPart {
    pub const ALL: [Self; 3] = [Self::Input, Self::Weight, Self::Output];

    pub fn name(self) -> &'static str {
        ["conv_transpose", "conv_weight", "conv"][self as usize]
    }

    /// Puts a node's result and operands in the order input, weight, output.
    pub fn arrange<T>(self, result: T, [first, second]: [T; 2]) -> [T; 3] {
        match self {
            Self::Input => [result, first, second],
            Self::Weight => [first, result, second],
            Self::Output => [first, second, result],
        }
    }
}

impl Conv {
    /// How many places a kernel of this size has along one axis of an input, if it has any.
    pub fn places(&self, axis: usize, input: usize, kernel: usize) -> Option<usize> {
        let span = kernel.checked_sub(1)? * self.dilation[axis] + 1;
        Some((input + 2 * self.padding[axis]).checked_sub(span)? / self.stride[axis] + 1)
    }

    pub fn is_tame(&self) -> bool {
        self.stride.iter().chain(&self.dilation).all(|step| (1..=MAX_SPACING).contains(step))
            && self.padding.iter().all(|&margin| margin <= MAX_SPACING)
            && self.groups > 0
    }

    /// Whether these are the shapes of an input, a weight and an output.
    pub fn relates(&self, shapes: [&[usize]; 3]) -> bool {
        let [&[batch, channels, height, width], &[filters, depth, rows, columns], output] = shapes else {
            return false;
        };
        self.is_tame()
            && depth.checked_mul(self.groups) == Some(channels)
            && filters.is_multiple_of(self.groups)
            && (self.places(0, height, rows).zip(self.places(1, width, columns)))
                .is_some_and(|(down, across)| *output == [batch, filters, down, across])
    }
}

/// A product of two matrices, with what a GEMM can do on the side. Only the compiler makes it.
///
/// Operands: left, right, then a bias with one element for each column, then an addend of the product's size.
/// Their *sum* is rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    pub part: EpiloguePart,
    pub precision: Precision,
    pub bias: bool,
    pub addend: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum EpiloguePart {
    Sum,
    /// `gelu_tanh` of the sum.
    Gelu,
    /// The sum of each row of the left operand: a bias's gradient, beside its weight's.
    RowSums,
}

impl Epilogue {
    pub fn admits(&self, node: &Node, operands: &[&Node]) -> bool {
        let [left, right, rest @ ..] = operands else { return false };
        let (&[m, k], &[depth, n]) = (&left.shape[..], &right.shape[..]) else { return false };
        let counts = self.bias.then_some(n).into_iter().chain(self.addend.then_some(m * n));
        k == depth
            && operands.iter().all(|operand| operand.dtype == node.dtype)
            && rest.iter().map(|operand| operand.count()).eq(counts)
            && *node.shape == [m, if self.part == EpiloguePart::RowSums { 1 } else { n }]
    }
}
