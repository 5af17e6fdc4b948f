//! `If`, `Loop` and `Scan`. The reader appends the outputs of their subgraphs to their inputs, and `onnx/control.rs` records them.

use super::InputUse::{NoGradient, Variadic};
use super::{InputUse, Operator, before_opset, op};

/// The attributes of an `If`, in the order in which their outputs are appended.
pub(in crate::onnx) const BRANCHES: &[&str] = &["then_branch", "else_branch"];
/// The most trips of a loop, and time steps of a recurrent layer. A file of a few bytes could otherwise compute for hours.
pub(in crate::onnx) const MAX_TRIPS: usize = 1 << 16;

const SCAN_ATTRIBUTES: &[&str] = &[
    "body",
    "num_scan_inputs",
    "scan_input_axes",
    "scan_input_directions",
    "scan_output_axes",
    "scan_output_directions",
];

pub(super) const OPERATORS: &[Operator] = &[
    control("If", &[NoGradient, Variadic], BRANCHES),
    control("Loop", &[NoGradient, NoGradient, Variadic], &["body"]),
    control("Scan", &[Variadic], SCAN_ATTRIBUTES).with_unsupported_form(|_, opset| before_opset("Scan", 9, opset)),
];

const fn control(name: &'static str, inputs: &'static [InputUse], attributes: &'static [&str]) -> Operator {
    op(name, inputs, attributes, |_| unreachable!("the importer records its subgraphs"))
}
