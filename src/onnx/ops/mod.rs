//! The operators, by topic. Each is composed from the ops of [`Tensor`], so it has their gradients and kernels.
//!
//! An operator takes only the attributes that it lists. An opset that adds one is thus refused, and not misread.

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

use super::call::Call;
use super::file::{Attribute, Node};
use crate::base::Printable;
use crate::formats::onnx_tensor;
use crate::graph::{Recorded, Tensor};

/// How an operator uses an input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Data,
    /// Data, here and at every later place.
    Many,
    /// A value that takes no gradient.
    Setting,
    /// A running statistic.
    Statistic,
    /// Its elements decide a shape.
    Known,
    /// Only its type and shape count.
    Kind,
}

type Outputs<'g> = Recorded<Vec<Tensor<'g>>>;
type Record = for<'g> fn(&Call<'_, 'g>) -> Outputs<'g>;

pub(super) struct Operator {
    pub name: &'static str,
    slots: &'static [Slot],
    pub attributes: &'static [&'static str],
    pub record: Record,
}

const fn op(
    name: &'static str,
    slots: &'static [Slot],
    attributes: &'static [&'static str],
    record: Record,
) -> Operator {
    Operator { name, slots, attributes, record }
}

fn one(result: Tensor<'_>) -> Outputs<'_> {
    Ok(vec![result])
}

impl Operator {
    /// `None` if it has no input at this place.
    pub fn slot(&self, place: usize) -> Option<Slot> {
        self.slots.get(place).or(self.slots.last().filter(|&&last| last == Slot::Many)).copied()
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

/// The words that an attribute may be, with its default first.
pub(super) fn words(operator: &str, attribute: &str) -> &'static [&'static str] {
    match (operator, attribute) {
        (_, "approximate") => &["none", "tanh"],
        (_, "auto_pad") => &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
        (_, "mode") => &["constant", "reflect", "edge", "wrap"],
        ("ScatterElements", "reduction") => &["none", "add", "mul", "max", "min", "mean"],
        (_, "reduction") => &["mean", "sum", "none"],
        _ => &[],
    }
}

/// What a node needs that its operator here lacks.
pub(super) fn lacking(node: &Node, opset: i64) -> Vec<String> {
    let name = node.operator.name;
    let settings = node.attributes.iter().filter_map(|(key, attribute)| match (*key, attribute) {
        (_, Attribute::Text(word)) if !word.is_empty() && !words(name, key).contains(&&**word) => {
            Some(format!("{key}={} of {name}", Printable(word)))
        }
        ("to" | "stash_type" | "softmax_precision", Attribute::Int(code)) => onnx_tensor::dtype(*code).err(),
        ("spatial", Attribute::Int(0)) => Some(format!("spatial=0 of {name}")),
        // ONNX's releases disagree on what these two are.
        ("qk_matmul_output_mode", Attribute::Int(mode)) if node.gives(3) && ![0, 3].contains(mode) => {
            Some(format!("the output qk_matmul_output of {name} with {key}={mode}"))
        }
        _ => None,
    });
    let since = match name {
        "BatchNormalization" if (1..node.outputs.len()).any(|place| node.gives(place)) => 14,
        "BatchNormalization" | "Dropout" => 7,
        _ => 0,
    };
    let form = if since == 14 { " with several outputs" } else { "" };
    settings.chain((1..since).contains(&opset).then(|| format!("{name}{form} before opset {since}"))).collect()
}
