//! The ops of a `.rfn` file: their words, their settings, and the types that they give.

use super::number;
use super::syntax::{Arguments, Fault, Parsed, Token};
use crate::base::{DType, Shape, Value, nearest, shape};
use crate::graph::{
    Attention, AttentionPart, Binary, Collective, Compare, Conv, ConvPart, Op, Precision, Reduce, Reduction, Tensor,
    Unary, View,
};

pub(super) type TensorType = (DType, Shape);

/// The words for values that have no operands.
pub(super) const SOURCES: [&str; 10] =
    ["input", "scalar", "param", "state", "data", "table", "constant", "fill", "iota", "uniform"];

/// The ops that have settings.
const WITH_SETTINGS: [&str; 15] = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast_from",
    "permute",
    "slice",
    "concat",
    "cumsum",
    "argsort",
    "gather",
    "scatter_add",
    "slice_scatter",
    "matmul",
    "attention",
    "conv",
];

fn plain_ops() -> impl Iterator<Item = Op> {
    let others = [Op::Detach, Op::Cast, Op::Select, Op::Gate, Op::View(View::Reshape), Op::View(View::Broadcast)];
    (Binary::ALL.iter().copied().map(Op::Binary).chain(others))
        .chain(Unary::ALL.iter().copied().map(Op::Unary))
        .chain(Compare::ALL.iter().copied().map(Op::Compare))
}

/// The op for `word`, whose first operand has `rank` axes. It takes the op's settings out of `arguments`.
pub(super) fn op(word: Token<'_>, arguments: &mut Arguments<'_>, rank: usize) -> Parsed<Op> {
    if let Some(op) = plain_ops().find(|op| op.name() == word.text) {
        return Ok(op);
    }
    let among_axes = |token: Token<'_>, axis: i64| match rank as i64 {
        rank if (-rank..rank).contains(&axis) => Ok(axis.rem_euclid(rank) as usize),
        _ => Err(token.fault(format!("there is no axis {axis} among the {rank} of the first operand"))),
    };
    let axes =
        |token: Token<'_>| token.integers()?.into_iter().map(|axis| among_axes(token, axis)).collect::<Parsed<Shape>>();
    let axis = |arguments: &mut Arguments<'_>| {
        arguments.need(word, "axis").and_then(|token| among_axes(token, token.integer()?))
    };
    let is_set = |arguments: &mut Arguments<'_>, key, [no, yes]: [&str; 2]| match arguments.take(key) {
        Some(token) if ![no, yes].contains(&token.text) => Err(token.fault(format!("expected `{no}` or `{yes}`"))),
        token => Ok(token.is_some_and(|token| token.text == yes)),
    };
    let precision = |arguments: &mut Arguments<'_>| {
        is_set(arguments, "precision", ["strict", "tf32"])
            .map(|tf32| if tf32 { Precision::Tf32 } else { Precision::Strict })
    };
    let reduction = |arguments: &mut Arguments<'_>| {
        let token = arguments.need(word, "by")?;
        let found = Reduction::ALL.into_iter().find(|how| how.name() == token.text);
        found.ok_or_else(|| token.fault("expected `sum`, `mean`, `max` or `min`"))
    };
    if let Some(part) = AttentionPart::ALL.into_iter().find(|part| part.name() == word.text) {
        let scale = arguments.need(word, "scale")?;
        let bytes = &mut [0; 8];
        number::parse(DType::F64, scale.text, bytes).map_err(|reason| scale.fault(reason))?;
        let stream = arguments.take("stream").map(Token::integer).transpose()?;
        let unmasked = if part.is_gradient() { 6 } else { 3 } + usize::from(stream.is_some());
        return Ok(Op::Attention(Attention {
            part,
            precision: precision(arguments)?,
            scale: Value::read(DType::F64, bytes),
            causal: is_set(arguments, "causal", ["false", "true"])?,
            masked: arguments.operands.len() > unmasked,
            stream,
        }));
    }
    if let Some(part) = ConvPart::ALL.into_iter().find(|part| part.name() == word.text) {
        let mut pair = |key, default: usize| match arguments.take(key) {
            Some(token) => token.integers()?.try_into().map_err(|_| token.fault("expected two numbers")),
            None => Ok([default; 2]),
        };
        let stride = pair("stride", 1)?;
        let padding = pair("padding", 0)?;
        let dilation = pair("dilation", 1)?;
        let groups = arguments.take("groups").map_or(Ok(1), Token::integer)?;
        return Ok(Op::Conv(Conv { part, precision: precision(arguments)?, stride, padding, dilation, groups }));
    }
    if let Some(&kind) = Reduce::ALL.iter().find(|kind| kind.name() == word.text) {
        let token = arguments.need(word, "axes")?;
        return match axes(token)?[..] {
            ref all @ [first, ..] if all.iter().copied().eq(first..first + all.len()) => {
                Ok(Op::Reduce { kind, axes: first..first + all.len() })
            }
            _ => Err(token.fault("expected neighbouring axes, in order; `permute` others first")),
        };
    }
    Ok(match word.text {
        "permute" => Op::View(View::Permute(axes(arguments.need(word, "order")?)?)),
        "slice" => Op::View(View::Slice {
            axis: axis(arguments)?,
            start: arguments.take("start").map_or(Ok(0), Token::integer)?,
            step: arguments.take("step").map_or(Ok(1), Token::integer)?,
        }),
        "concat" => Op::Concat { axis: axis(arguments)? },
        "cumsum" => Op::Cumsum { axis: axis(arguments)? },
        "argsort" => {
            Op::Argsort { axis: axis(arguments)?, descending: is_set(arguments, "descending", ["false", "true"])? }
        }
        "gather" => Op::Gather { axis: axis(arguments)? },
        "scatter_add" => Op::ScatterAdd { axis: axis(arguments)? },
        "slice_scatter" => Op::SliceScatter { axis: axis(arguments)? },
        "all_reduce" => Op::Collective(Collective::AllReduce(reduction(arguments)?)),
        "all_gather" => Op::Collective(Collective::AllGather),
        "reduce_scatter" => Op::Collective(Collective::ReduceScatter(reduction(arguments)?)),
        "broadcast_from" => Op::Collective(Collective::Broadcast { root: arguments.need(word, "root")?.integer()? }),
        "custom" => return Err(word.fault("a custom op's code is in its program, so no file can hold one")),
        "matmul" => Op::Matmul(precision(arguments)?),
        _ => {
            let words = plain_ops().map(|op| op.name()).chain(Reduce::ALL.iter().map(|kind| kind.name()));
            let hint = nearest(word.text, words.chain(SOURCES).chain(WITH_SETTINGS));
            return Err(word.fault(hint.map_or("there is no such op".to_owned(), |hint| {
                format!("there is no such op; did you mean `{hint}`?")
            })));
        }
    })
}

pub(super) fn untyped(word: Token<'_>) -> Fault {
    word.fault(format!("`{0}` needs the type of its result, as in `%y: f32[2, 3] = {0} ..`", word.text))
}

/// The type of a result, or `None` if the operands do not fit. An operand is `None` if it is a number.
pub(super) fn infer(word: Token<'_>, op: &Op, operands: &[Option<Tensor<'_>>]) -> Parsed<Option<TensorType>> {
    let is_choice = matches!(op, Op::Select | Op::Gate);
    let first = operands.iter().skip(is_choice.into()).flatten().next();
    let is_free = matches!(
        op,
        Op::Cast
            | Op::View(View::Reshape | View::Broadcast | View::Slice { .. })
            | Op::ScatterAdd { .. }
            | Op::Attention(_)
            | Op::Conv(_)
            | Op::Collective(Collective::AllGather | Collective::ReduceScatter(_))
    );
    let Some(first) = first.filter(|_| !is_free) else { return Err(untyped(word)) };
    let own = Shape::from(first.shape());
    let last = operands.last().copied().flatten().map(Tensor::shape).unwrap_or_default();
    let with = |axis: usize, size: Option<usize>| {
        Some(
            own.iter()
                .enumerate()
                .map(|(each, &old)| if each == axis { size } else { Some(old) })
                .collect::<Option<Shape>>(),
        )
        .flatten()
    };
    let shape = match op {
        Op::View(View::Permute(order)) => order.iter().map(|&axis| own.get(axis).copied()).collect(),
        Op::Concat { axis } => {
            with(*axis, operands.iter().flatten().try_fold(0, |sum, part| part.shape().get(*axis)?.checked_add(sum)))
        }
        Op::Reduce { axes, .. } => {
            Some((0..own.len()).map(|axis| if axes.contains(&axis) { 1 } else { own[axis] }).collect())
        }
        Op::Gather { axis } => with(*axis, last.get(if last.len() == 1 { 0 } else { *axis }).copied()),
        Op::SliceScatter { .. } => Some(own.clone()),
        Op::Matmul(_) => with(own.len().saturating_sub(1), last.last().copied()),
        _ => operands.iter().flatten().try_fold(Shape::new(), |common, x| shape::broadcast(&common, &x.shape())),
    };
    let dtype = match op {
        Op::Compare(_) => DType::Bool,
        Op::Argsort { .. } => DType::I64,
        _ => first.dtype(),
    };
    Ok(shape.map(|shape| (dtype, shape)))
}

/// If the operand at `position` is broadcast, and so may be a number, the type of that number.
pub(super) fn broadcast_type(
    op: &Op,
    position: usize,
    result: DType,
    operands: &[Option<Tensor<'_>>],
) -> Option<DType> {
    match op {
        Op::Select if position == 0 => Some(DType::Bool),
        Op::Gate if position == 0 => None,
        Op::Binary(_) | Op::Select | Op::Gate | Op::View(View::Broadcast) => Some(result),
        Op::Compare(_) => operands.iter().take(2).flatten().next().map(|named| named.dtype()),
        _ => None,
    }
}

/// What an op asks of its operands.
pub(super) fn rule(op: &Op) -> &'static str {
    match op {
        Op::Unary(Unary::Not) => "takes one bool, and keeps its shape",
        Op::Unary(op) if op.accepts(DType::I64) => "takes one number tensor, and keeps its type and shape",
        Op::Unary(_) => "takes one float tensor, and keeps its type and shape",
        Op::Binary(op) if op.accepts(DType::Bool) => "takes two bools that broadcast",
        Op::Binary(op) if op.accepts(DType::I64) => "takes two operands of one number type that broadcast",
        Op::Binary(_) => "takes two operands of one float type that broadcast",
        Op::Compare(_) => "takes two operands of one number type that broadcast, and gives bool",
        Op::Select => "takes a bool and two operands of one type, which all broadcast",
        Op::Gate => "takes a bool[] and two operands of one type that broadcast",
        Op::Cast => "takes one operand, and keeps its shape",
        Op::View(View::Reshape) => "takes one operand, and keeps its type and its number of elements",
        Op::View(View::Broadcast) => "takes one operand of the result's type, which broadcasts to its shape",
        Op::View(View::Permute(_)) => "takes one operand, and an order that lists each axis once",
        Op::View(View::Slice { .. }) => "takes one operand, changes only the size of `axis`, and stays within it",
        Op::Concat { .. } => "takes operands of one type, whose shapes differ only on `axis`",
        Op::Reduce { kind: Reduce::Sum, .. } => "takes one f32, f64 or i64 operand, and keeps `axes` with size 1",
        Op::Reduce { .. } => "takes one number tensor, and keeps `axes`, which are not empty, with size 1",
        Op::Cumsum { .. } => "takes one f32, f64 or i64 operand, and keeps its type and shape",
        Op::Argsort { .. } => "takes one f32, f64 or i64 operand, and gives i64 with at most its size on `axis`",
        Op::Gather { .. } => "takes data, and i64 indices that have one axis or the result's shape",
        Op::ScatterAdd { .. } => "takes f32, f64 or i64 values, and i64 indices that have one axis or their shape",
        Op::Matmul(_) => "takes floats of one type, [.., m, k] and [.., k, n], with equal leading axes",
        Op::SliceScatter { .. } => {
            "takes a tensor, values that differ from it only by being shorter on `axis`, and an i64[]"
        }
        Op::Attention(_) => {
            "takes q, k and v of one float type and [batch, positions, heads, at most 128]; for a gradient, that of the \
             values, the statistics and the row products; then any mask; then, with `stream`, an i64[]"
        }
        Op::Conv(_) => {
            "takes two of an input, a weight and an output, in that order, and gives the third; they have one float \
             type and four axes, whose sizes fit the settings"
        }
        Op::Collective(_) => {
            "takes one operand and keeps its type, which is a number to reduce and a float for a mean; a gather adds a \
             first axis of ranks, and a scatter drops one"
        }
        Op::Epilogue(_) | Op::Custom { .. } => unreachable!("no word stands for it"),
        Op::Detach | Op::WithGrad => "takes one operand, and keeps its type and shape",
        Op::Input(_) | Op::Scalar(_) | Op::Read(_) | Op::Constant(_) | Op::Literal(_) | Op::Iota => "takes nothing",
        Op::Uniform { .. } => "takes nothing",
    }
}
