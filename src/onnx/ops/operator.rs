//! A row of the operator table: all that the rest of the importer knows of an operator.

use crate::base::HostTensor;
use crate::graph::{Recorded, Tensor};
use crate::onnx::call::NodeContext;
use crate::onnx::file::OnnxNode;

/// How an operator uses an input.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::onnx) enum InputUse {
    Data,
    /// `Data`, at this and every later index.
    Variadic,
    /// `Data` whose elements pass on as they are, in another shape or type.
    Copied,
    /// `Data` in a place where a layer takes its weight or its bias.
    Weight,
    /// A `Weight` that is commonly a single number.
    Slope,
    /// `Data` that is added.
    Term,
    /// `Data` that is multiplied.
    Factor,
    /// `Data` in a place where a formula has a constant: a divisor, an exponent, a table of sines or a first state.
    Coefficient,
    /// `Data` that is mapped to a positive number, as a learned scale is.
    Unconstrained,
    /// A value that takes no gradient, such as indices or a bound.
    NoGradient,
    /// A batch norm's running statistic.
    RunningStat,
    /// The elements decide a shape, so they must be known at import time.
    DecidesShape,
    /// Only the type and the shape are read.
    TypeOnly,
}

pub(super) type Outputs<'g> = Recorded<Vec<Tensor<'g>>>;
pub(super) type RecordFn = for<'g> fn(&NodeContext<'_, 'g>) -> Outputs<'g>;
type KnownResultFn = fn(&NodeContext<'_, '_>) -> Recorded<Option<HostTensor>>;
type UnsupportedFormFn = fn(&OnnxNode, i64) -> Option<String>;

/// What makes a node act as in training when no mode is set.
#[derive(Clone, Copy)]
pub(in crate::onnx) enum TrainingSwitch {
    Attribute(&'static str),
    Input(usize),
    /// Nothing: the node was exported only because the model was training.
    Always,
}

pub(in crate::onnx) struct Operator {
    pub name: &'static str,
    pub inputs: &'static [InputUse],
    pub attributes: &'static [&'static str],
    pub record: RecordFn,
    /// For each string attribute, its supported values, with the default first.
    choices: &'static [(&'static str, &'static [&'static str])],
    /// The result, if it is at hand and so needs no evaluating, however large it is.
    pub known_result: KnownResultFn,
    /// Describes a node's form if that is not supported in the given opset.
    pub unsupported_form: UnsupportedFormFn,
    pub training_switch: Option<TrainingSwitch>,
    /// Whether the results are the elements of one output, a sequence.
    pub gives_sequence: bool,
    /// Whether the result is the input itself.
    pub is_identity: bool,
    /// Whether it is a matmul, a convolution or attention, which mixed precision rounds to 16 bits.
    pub is_product: bool,
    /// Whether losses are built around it, as around a sum or a logarithm.
    pub is_loss_part: bool,
}

pub(super) const fn op(
    name: &'static str,
    inputs: &'static [InputUse],
    attributes: &'static [&'static str],
    record: RecordFn,
) -> Operator {
    Operator {
        name,
        inputs,
        attributes,
        record,
        choices: &[],
        known_result: |_| Ok(None),
        unsupported_form: |_, _| None,
        training_switch: None,
        gives_sequence: false,
        is_identity: false,
        is_product: false,
        is_loss_part: false,
    }
}

impl Operator {
    pub(super) const fn with_choices(self, choices: &'static [(&'static str, &'static [&'static str])]) -> Self {
        Self { choices, ..self }
    }

    pub(super) const fn with_known_result(self, known_result: KnownResultFn) -> Self {
        Self { known_result, ..self }
    }

    pub(super) const fn with_unsupported_form(self, unsupported_form: UnsupportedFormFn) -> Self {
        Self { unsupported_form, ..self }
    }

    pub(super) const fn with_training_switch(self, switch: TrainingSwitch) -> Self {
        Self { training_switch: Some(switch), ..self }
    }

    pub(super) const fn sequence(self) -> Self {
        Self { gives_sequence: true, ..self }
    }

    pub(super) const fn identity(self) -> Self {
        Self { is_identity: true, ..self }
    }

    pub(super) const fn product(self) -> Self {
        Self { is_product: true, ..self }
    }

    pub(super) const fn loss_part(self) -> Self {
        Self { is_loss_part: true, ..self }
    }

    /// `None` if the operator has no input at `index`.
    pub fn input_use(&self, index: usize) -> Option<InputUse> {
        self.inputs.get(index).or(self.inputs.last().filter(|&&last| last == InputUse::Variadic)).copied()
    }

    /// The supported values of a string attribute, with its default first.
    pub fn choices(&self, attribute: &str) -> &'static [&'static str] {
        self.choices.iter().find(|(name, _)| *name == attribute).map_or(&[], |(_, values)| values)
    }
}
