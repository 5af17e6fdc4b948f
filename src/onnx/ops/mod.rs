//! The operators, by topic. Each is composed from the ops of [`Tensor`], and so gets their gradients and kernels.
//!
//! An operator accepts only the attributes that it lists. An attribute from a later opset is thus refused, and not
//! silently ignored.

mod attention;
mod bitwise;
mod blocks;
mod control;
mod conv;
mod elementwise;
mod fourier;
pub(super) mod idiom;
mod image;
mod index;
mod linear;
mod loss;
mod norm;
mod operator;
mod pool;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod rotary;
mod scatter;
mod sequence;
mod shape;
mod source;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(super) use control::{BRANCHES, MAX_TRIPS};
pub(super) use operator::{InputUse, Operator, TrainingSwitch};

use self::operator::{Outputs, op};
use super::call::NodeContext;
use super::file::{Attribute, OnnxNode};
use crate::base::Printable;
use crate::formats::onnx_tensor;
use crate::graph::Tensor;

fn one(result: Tensor<'_>) -> Outputs<'_> {
    Ok(vec![result])
}

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    static ALL: LazyLock<HashMap<&str, &Operator>> = LazyLock::new(|| {
        let topics = [
            attention::OPERATORS,
            bitwise::OPERATORS,
            blocks::OPERATORS,
            control::OPERATORS,
            conv::OPERATORS,
            elementwise::OPERATORS,
            fourier::OPERATORS,
            idiom::OPERATORS,
            image::OPERATORS,
            index::OPERATORS,
            linear::OPERATORS,
            loss::OPERATORS,
            norm::OPERATORS,
            pool::OPERATORS,
            random::OPERATORS,
            recurrent::OPERATORS,
            reduce::OPERATORS,
            resize::OPERATORS,
            rotary::OPERATORS,
            scatter::OPERATORS,
            sequence::OPERATORS,
            shape::OPERATORS,
            source::OPERATORS,
        ];
        topics.into_iter().flatten().map(|operator| (operator.name, operator)).collect()
    });
    ALL.get(name).copied()
}

/// The features of a node that its operator does not support here.
pub(super) fn unsupported_features(node: &OnnxNode, opset: i64) -> Vec<String> {
    let name = node.operator.name;
    let attributes = node.attributes.iter().filter_map(|(key, attribute)| match (*key, attribute) {
        ("equation", _) => None,
        ("activations", Attribute::Texts(words)) => {
            let unknown = words.iter().find(|word| recurrent::find_activation(word).is_none());
            unknown.map(|word| format!("the activation {} of {name}", Printable(word)))
        }
        (_, Attribute::Text(word)) if !word.is_empty() && !node.operator.choices(key).contains(&&**word) => {
            Some(format!("{key}={} of {name}", Printable(word)))
        }
        ("to" | "dtype" | "output_datatype" | "stash_type" | "softmax_precision", Attribute::Int(code)) => {
            onnx_tensor::dtype(*code).err()
        }
        ("spatial", Attribute::Int(0)) => Some(format!("spatial=0 of {name}")),
        // ONNX's releases disagree on what modes 1 and 2 mean.
        ("qk_matmul_output_mode", Attribute::Int(mode)) if node.has_output(3) && ![0, 3].contains(mode) => {
            Some(format!("the output qk_matmul_output of {name} with {key}={mode}"))
        }
        _ => None,
    });
    attributes.chain((node.operator.unsupported_form)(node, opset)).collect()
}

/// Describes `what` if the file has an opset before `since`.
fn before_opset(what: &str, since: i64, opset: i64) -> Option<String> {
    (1..since).contains(&opset).then(|| format!("{what} before opset {since}"))
}
