//! The operators, by topic. Each is composed from the ops of [`Tensor`], and so gets their gradients and kernels.
//!
//! An operator accepts only the attributes that it lists. An attribute from a later opset is thus refused, and not
//! silently ignored.

mod attention;
mod elementwise;
mod index;
mod linear;
mod loss;
mod norm;
mod pool;
mod reduce;
mod sequence;
mod shape;
mod source;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use super::call::NodeContext;
use super::file::{Attribute, OnnxNode};
use crate::base::Printable;
use crate::formats::onnx_tensor;
use crate::graph::{Recorded, Tensor};

/// How an operator uses an input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InputUse {
    Data,
    /// `Data`, at this and every later index.
    Variadic,
    /// A value that takes no gradient, such as indices or a bound.
    NoGradient,
    /// A batch norm's running statistic.
    RunningStat,
    /// The elements decide a shape, so they must be known at import time.
    DecidesShape,
    /// Only the type and the shape are read.
    TypeOnly,
}

type Outputs<'g> = Recorded<Vec<Tensor<'g>>>;
type RecordFn = for<'g> fn(&NodeContext<'_, 'g>) -> Outputs<'g>;

pub(super) struct Operator {
    pub name: &'static str,
    inputs: &'static [InputUse],
    pub attributes: &'static [&'static str],
    pub record: RecordFn,
}

const fn op(
    name: &'static str,
    inputs: &'static [InputUse],
    attributes: &'static [&'static str],
    record: RecordFn,
) -> Operator {
    Operator { name, inputs, attributes, record }
}

fn one(result: Tensor<'_>) -> Outputs<'_> {
    Ok(vec![result])
}

impl Operator {
    /// `None` if the operator has no input at `index`.
    pub fn input_use(&self, index: usize) -> Option<InputUse> {
        self.inputs.get(index).or(self.inputs.last().filter(|&&last| last == InputUse::Variadic)).copied()
    }
}

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    static ALL: LazyLock<HashMap<&str, &Operator>> = LazyLock::new(|| {
        let topics = [
            attention::OPERATORS,
            elementwise::OPERATORS,
            index::OPERATORS,
            linear::OPERATORS,
            loss::OPERATORS,
            norm::OPERATORS,
            pool::OPERATORS,
            reduce::OPERATORS,
            sequence::OPERATORS,
            shape::OPERATORS,
            source::OPERATORS,
        ];
        topics.into_iter().flatten().map(|operator| (operator.name, operator)).collect()
    });
    ALL.get(name).copied()
}

/// The supported values of a string attribute, with its default first.
pub(super) fn choices(operator: &str, attribute: &str) -> &'static [&'static str] {
    match (operator, attribute) {
        (_, "approximate") => &["none", "tanh"],
        (_, "auto_pad") => &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
        (_, "mode") => &["constant", "reflect", "edge", "wrap"],
        ("ScatterElements", "reduction") => &["none", "add", "mul", "max", "min", "mean"],
        (_, "reduction") => &["mean", "sum", "none"],
        _ => &[],
    }
}

/// The features of a node that its operator does not support here.
pub(super) fn unsupported_features(node: &OnnxNode, opset: i64) -> Vec<String> {
    let name = node.operator.name;
    let attributes = node.attributes.iter().filter_map(|(key, attribute)| match (*key, attribute) {
        (_, Attribute::Text(word)) if !word.is_empty() && !choices(name, key).contains(&&**word) => {
            Some(format!("{key}={} of {name}", Printable(word)))
        }
        ("to" | "stash_type" | "softmax_precision", Attribute::Int(code)) => onnx_tensor::dtype(*code).err(),
        ("spatial", Attribute::Int(0)) => Some(format!("spatial=0 of {name}")),
        // ONNX's releases disagree on what modes 1 and 2 mean.
        ("qk_matmul_output_mode", Attribute::Int(mode)) if node.has_output(3) && ![0, 3].contains(mode) => {
            Some(format!("the output qk_matmul_output of {name} with {key}={mode}"))
        }
        _ => None,
    });
    let since = match name {
        "BatchNormalization" if (1..node.outputs.len()).any(|index| node.has_output(index)) => 14,
        "BatchNormalization" | "Dropout" => 7,
        _ => 0,
    };
    let form = if since == 14 { " with several outputs" } else { "" };
    attributes.chain((1..since).contains(&opset).then(|| format!("{name}{form} before opset {since}"))).collect()
}
