//! An operator's view of its node: the inputs and the attributes, each checked when it is read.

use std::cell::OnceCell;
use std::rc::Rc;

use super::file::{Attribute, OnnxNode};
use crate::base::{DType, HostTensor, Value};
use crate::graph::{Graph, Mistake, Mode, Recorded, Tensor, Var};

/// What an ONNX value stands for during the import: a known constant, a tensor of the graph, or a sequence.
#[derive(Clone, Default)]
pub(super) struct ImportedValue<'g> {
    /// The elements, if they are known at import time.
    pub known: Option<HostTensor>,
    /// A known value enters the graph only once an op computes with it.
    tensor: OnceCell<Tensor<'g>>,
    /// The running statistic that this value was read from, if training may update it.
    pub statistic: Option<Var<'g>>,
    /// Whether the value is computed from an input of the model.
    pub depends_on_inputs: bool,
    /// Whether the value is computed from the result of a reduction.
    pub depends_on_reduction: bool,
    /// The elements, if the value is a sequence. It then has neither `known` nor `tensor`.
    pub sequence: Option<Rc<[Self]>>,
}

impl<'g> ImportedValue<'g> {
    pub fn known(values: HostTensor) -> Self {
        Self { known: Some(values), ..Self::default() }
    }

    pub fn computed(tensor: Tensor<'g>) -> Self {
        Self { tensor: tensor.into(), ..Self::default() }
    }

    pub fn sequence(tensors: Vec<Self>) -> Self {
        Self { sequence: Some(tensors.into()), ..Self::default() }
    }

    pub fn with_depends_on_inputs(self, depends_on_inputs: bool) -> Self {
        Self { depends_on_inputs, ..self }
    }

    /// The value in `f32` if it is a computed tensor of 16-bit floats.
    pub fn widened(&self) -> Self {
        match self.tensor.get().filter(|tensor| tensor.dtype().is_float() && self.known.is_none()) {
            Some(tensor) => Self { tensor: tensor.cast(tensor.dtype().wide()).into(), ..self.clone() },
            None => self.clone(),
        }
    }

    /// Whether the value is true, if it is one known element.
    pub fn as_condition(&self) -> Option<bool> {
        Some(self.known.as_ref().filter(|known| known.len() == 1)?.values().next()?.is_true())
    }

    fn not_a_tensor(&self) -> Mistake {
        self.sequence
            .as_ref()
            .map_or(Mistake::Earlier, |_| Mistake::argument("it takes a tensor, and has got a sequence"))
    }

    pub fn tensor(&self, graph: &'g Graph) -> Recorded<Tensor<'g>> {
        if let Some(&tensor) = self.tensor.get() {
            return Ok(tensor);
        }
        let known = self.known.as_ref().ok_or_else(|| self.not_a_tensor())?;
        // A node outside the present subgraph may need it too.
        let tensor = graph.unconditionally(|| graph.host_constant(known))?;
        Ok(*self.tensor.get_or_init(|| tensor))
    }

    pub fn dtype_and_shape(&self) -> Recorded<(DType, Vec<usize>)> {
        let known = self.known.as_ref().map(|values| (values.dtype(), values.shape().to_vec()));
        known.or(self.tensor.get().map(|tensor| (tensor.dtype(), tensor.shape()))).ok_or_else(|| self.not_a_tensor())
    }
}

/// A node with its resolved inputs, as an operator's `record` function gets it.
pub(super) struct NodeContext<'a, 'g> {
    pub graph: &'g Graph,
    pub node: &'a OnnxNode,
    pub opset: i64,
    pub mode: Option<Mode>,
    pub inputs: Vec<Option<&'a ImportedValue<'g>>>,
}

impl<'a, 'g> NodeContext<'a, 'g> {
    pub fn value(&self, index: usize) -> Option<&'a ImportedValue<'g>> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn required(&self, index: usize) -> Recorded<&'a ImportedValue<'g>> {
        self.value(index).ok_or_else(|| Mistake::argument(format!("its input {} is missing", index + 1)))
    }

    pub fn input(&self, index: usize) -> Recorded<Tensor<'g>> {
        self.required(index)?.tensor(self.graph)
    }

    pub fn optional_input(&self, index: usize) -> Recorded<Option<Tensor<'g>>> {
        self.value(index).map(|value| value.tensor(self.graph)).transpose()
    }

    pub fn float_input(&self, index: usize) -> Recorded<Tensor<'g>> {
        self.input(index)?.expect_float()
    }

    /// The type and the shape of an input. A known input does not enter the graph for this.
    pub fn dtype_and_shape(&self, index: usize) -> Recorded<(DType, Vec<usize>)> {
        self.required(index)?.dtype_and_shape()
    }

    /// An input that must have the type of `other`, since ONNX has no type promotion.
    pub fn input_like(&self, index: usize, other: Tensor<'g>) -> Recorded<Tensor<'g>> {
        match self.input(index)? {
            input if is_same_dtype(self.graph, input.dtype(), other.dtype()) => Ok(input),
            input => Err(Mistake::dtype(format!("{} for input {}", other.dtype(), index + 1), input.dtype())),
        }
    }

    pub fn optional_input_like(&self, index: usize, other: Tensor<'g>) -> Recorded<Option<Tensor<'g>>> {
        self.value(index).map(|_| self.input_like(index, other)).transpose()
    }

    /// All inputs of a variadic operator. There must be at least one, and all must have one type.
    pub fn all_inputs(&self) -> Recorded<Vec<Tensor<'g>>> {
        let first = self.input(0)?;
        (0..self.inputs.len()).map(|index| self.input_like(index, first)).collect()
    }

    /// The elements of an input that decides a shape.
    pub fn known_elements(&self, index: usize) -> Recorded<Vec<Value>> {
        /// The longest useful list is that of a `Split`, with a size for each output, and no node has this many
        /// outputs.
        const MAX_LEN: usize = 1 << 20;
        match &self.required(index)?.known {
            Some(known) if known.len() <= MAX_LEN => Ok(known.values().collect()),
            _ => Err(Mistake::argument(format!(
                "its input {} decides a shape, so it has to follow from shapes and small constants alone",
                index + 1
            ))),
        }
    }

    /// The value of an input that is a single number, if that is known.
    pub fn literal(&self, index: usize) -> Option<Value> {
        self.value(index)?.known.as_ref().filter(|known| known.shape().is_empty())?.values().next()
    }

    /// The value of an input that must be known and have one element.
    pub fn known_scalar(&self, index: usize) -> Recorded<Value> {
        match self.known_elements(index)?[..] {
            [value] => Ok(value),
            _ => {
                Err(Mistake::shape(format!("a single number for input {}", index + 1), &self.dtype_and_shape(index)?.1))
            }
        }
    }

    /// The elements of input 0, a sequence.
    pub fn sequence(&self) -> Recorded<&'a [ImportedValue<'g>]> {
        self.required(0)?.sequence.as_deref().ok_or_else(|| Mistake::argument("its input 1 is no sequence"))
    }

    /// For `SequenceAt`: the element at the position that input 1 gives.
    pub fn sequence_element(&self) -> Recorded<&'a ImportedValue<'g>> {
        let sequence = self.sequence()?;
        let count = sequence.len() as i64;
        match self.known_integers(1)?[..] {
            [position] if (-count..count).contains(&position) => Ok(&sequence[position.rem_euclid(count) as usize]),
            _ => Err(Mistake::argument(format!("its input 2 is not one place among {count} tensors"))),
        }
    }

    pub fn known_integers(&self, index: usize) -> Recorded<Vec<i64>> {
        match self.dtype_and_shape(index)?.0 {
            dtype if dtype.is_integer() => Ok(self.known_elements(index)?.into_iter().map(Value::int).collect()),
            dtype => Err(Mistake::dtype(format!("integers for input {}", index + 1), dtype)),
        }
    }

    /// Integers that newer opsets give as input `index`, and older ones as the attribute `name`.
    pub fn input_or_ints(&self, name: &str, index: usize) -> Recorded<Option<Vec<i64>>> {
        if self.value(index).is_some() {
            self.known_integers(index).map(Some)
        } else {
            Ok(self.ints(name)?.map(<[_]>::to_vec))
        }
    }

    fn attribute<T>(
        &self,
        name: &str,
        kind: &str,
        take: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Recorded<Option<T>> {
        let mistake = || Mistake::argument(format!("the attribute {name} is not {kind}"));
        self.node.attribute(name).map(|attribute| take(attribute).ok_or_else(mistake)).transpose()
    }

    pub fn int(&self, name: &str) -> Recorded<Option<i64>> {
        self.attribute(
            name,
            "an integer",
            |attribute| if let Attribute::Int(value) = attribute { Some(*value) } else { None },
        )
    }

    pub fn flag(&self, name: &str, default: bool) -> Recorded<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub fn ints(&self, name: &str) -> Recorded<Option<&'a [i64]>> {
        self.attribute(name, "a list of integers", |attribute| {
            if let Attribute::Ints(list) = attribute { Some(&list[..]) } else { None }
        })
    }

    pub fn float(&self, name: &str) -> Recorded<Option<f64>> {
        self.attribute(name, "a float", |attribute| {
            if let Attribute::Float(value) = attribute { Some((*value).into()) } else { None }
        })
    }

    /// A float attribute, or `default`, which is an `f32` as ONNX's attributes are.
    pub fn float_or(&self, name: &str, default: f32) -> Recorded<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    pub fn text(&self, name: &str) -> Recorded<Option<&'a str>> {
        self.attribute(
            name,
            "text",
            |attribute| if let Attribute::Text(text) = attribute { Some(&**text) } else { None },
        )
    }

    pub fn texts(&self, name: &str) -> Recorded<Option<&'a [String]>> {
        self.attribute(name, "a list of texts", |attribute| {
            if let Attribute::Texts(list) = attribute { Some(&list[..]) } else { None }
        })
    }

    pub fn floats(&self, name: &str) -> Recorded<Option<&'a [f32]>> {
        self.attribute(name, "a list of floats", |attribute| {
            if let Attribute::Floats(list) = attribute { Some(&list[..]) } else { None }
        })
    }

    /// A string attribute, which is one of the operator's `choices`. The first of them is the default.
    pub fn choice(&self, name: &str) -> Recorded<&'a str> {
        Ok(self.text(name)?.filter(|word| !word.is_empty()).unwrap_or_else(|| self.node.operator.choices(name)[0]))
    }

    /// An input that must have this shape.
    pub fn shaped_input(&self, index: usize, shape: &[usize]) -> Recorded<Tensor<'g>> {
        match self.input(index)? {
            input if *input.dims()? == *shape => Ok(input),
            input => Err(Mistake::shape(format!("{shape:?} for input {}", index + 1), &input.dims()?)),
        }
    }

    /// The axis of `x` that the attribute `axis` names.
    pub fn axis(&self, x: Tensor<'g>, default: i64) -> Recorded<usize> {
        x.axis(self.int("axis")?.unwrap_or(default))
    }
}

/// Under mixed precision, `f32` and the 16-bit floats count as one type.
pub(super) fn is_same_dtype(graph: &Graph, dtype: DType, other: DType) -> bool {
    dtype == other || (graph.precision().narrow().is_some() && dtype.is_float() && dtype.wide() == other.wide())
}

/// The mistake for a required attribute that is missing, as is the input that replaces it in newer opsets.
pub(super) fn missing_attribute(name: &str) -> Mistake {
    Mistake::argument(format!("it gives no `{name}`"))
}
