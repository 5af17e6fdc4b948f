//! What an operator sees of its node: operands and attributes, each checked as it is asked for.

use std::cell::OnceCell;
use std::rc::Rc;

use super::file::{Attribute, Node};
use crate::base::{DType, HostTensor, Value};
use crate::graph::{Graph, Mistake, Mode, Recorded, Tensor, Var};

/// What a name of the file stands for while the model is recorded.
#[derive(Clone, Default)]
pub(super) struct Held<'g> {
    pub known: Option<HostTensor>,
    /// Known values enter the graph only once an op computes with them.
    tensor: OnceCell<Tensor<'g>>,
    /// The running statistic that it was read from, if training may update that.
    pub statistic: Option<Var<'g>>,
    /// Whether it is computed from an input of the model.
    pub follows_inputs: bool,
    /// The tensors of a sequence, which has nothing else.
    parts: Option<Rc<[Self]>>,
}

impl<'g> Held<'g> {
    pub fn known(values: HostTensor) -> Self {
        Self { known: Some(values), ..Self::default() }
    }

    pub fn computed(tensor: Tensor<'g>) -> Self {
        Self { tensor: tensor.into(), ..Self::default() }
    }

    pub fn sequence(parts: Vec<Self>) -> Self {
        Self { parts: Some(parts.into()), ..Self::default() }
    }

    /// Notes whether it is computed from an input of the model.
    pub fn following(self, follows_inputs: bool) -> Self {
        Self { follows_inputs, ..self }
    }

    fn no_tensor(&self) -> Mistake {
        self.parts.as_ref().map_or(Mistake::Earlier, |_| Mistake::argument("only SequenceAt takes a sequence"))
    }

    pub fn tensor(&self, graph: &'g Graph) -> Recorded<Tensor<'g>> {
        if let Some(&tensor) = self.tensor.get() {
            return Ok(tensor);
        }
        let tensor = graph.host_constant(self.known.as_ref().ok_or_else(|| self.no_tensor())?)?;
        Ok(*self.tensor.get_or_init(|| tensor))
    }

    /// The type and the shape.
    pub fn kind(&self) -> Recorded<(DType, Vec<usize>)> {
        let known = self.known.as_ref().map(|values| (values.dtype(), values.shape().to_vec()));
        known.or(self.tensor.get().map(|tensor| (tensor.dtype(), tensor.shape()))).ok_or_else(|| self.no_tensor())
    }
}

pub(super) struct Call<'a, 'g> {
    pub graph: &'g Graph,
    pub node: &'a Node,
    pub opset: i64,
    pub mode: Option<Mode>,
    pub inputs: Vec<Option<&'a Held<'g>>>,
}

impl<'a, 'g> Call<'a, 'g> {
    pub fn held(&self, place: usize) -> Option<&'a Held<'g>> {
        self.inputs.get(place).copied().flatten()
    }

    fn required(&self, place: usize) -> Recorded<&'a Held<'g>> {
        self.held(place).ok_or_else(|| Mistake::argument(format!("its input {} is missing", place + 1)))
    }

    pub fn input(&self, place: usize) -> Recorded<Tensor<'g>> {
        self.required(place)?.tensor(self.graph)
    }

    pub fn optional(&self, place: usize) -> Recorded<Option<Tensor<'g>>> {
        self.held(place).map(|held| held.tensor(self.graph)).transpose()
    }

    pub fn floats(&self, place: usize) -> Recorded<Tensor<'g>> {
        self.input(place)?.expect_float()
    }

    /// The type and the shape of an input, which stays out of the graph.
    pub fn kind(&self, place: usize) -> Recorded<(DType, Vec<usize>)> {
        self.required(place)?.kind()
    }

    /// An input that has to have the type of `model`. ONNX promotes no types.
    pub fn like(&self, place: usize, model: Tensor<'g>) -> Recorded<Tensor<'g>> {
        match self.input(place)? {
            own if is_alike(self.graph, own.dtype(), model.dtype()) => Ok(own),
            own => Err(Mistake::dtype(format!("{} for input {}", model.dtype(), place + 1), own.dtype())),
        }
    }

    pub fn optional_like(&self, place: usize, model: Tensor<'g>) -> Recorded<Option<Tensor<'g>>> {
        self.held(place).map(|_| self.like(place, model)).transpose()
    }

    /// All inputs, which are at least one, and of one type.
    pub fn all(&self) -> Recorded<Vec<Tensor<'g>>> {
        let first = self.input(0)?;
        (0..self.inputs.len()).map(|place| self.like(place, first)).collect()
    }

    /// The elements of an input that decides a shape.
    pub fn known(&self, place: usize) -> Recorded<Vec<Value>> {
        /// No list of sizes or axes is longer, since a node has no more outputs.
        const MAX_LEN: usize = 1 << 20;
        match &self.required(place)?.known {
            Some(known) if known.len() <= MAX_LEN => Ok(known.values().collect()),
            _ => Err(Mistake::argument(format!(
                "its input {} decides a shape, so it has to follow from shapes and small constants alone",
                place + 1
            ))),
        }
    }

    /// The value of an input that is a single number, if that is known.
    pub fn literal(&self, place: usize) -> Option<Value> {
        self.held(place)?.known.as_ref().filter(|known| known.shape().is_empty())?.values().next()
    }

    /// An input of one element that has to be known.
    pub fn single(&self, place: usize) -> Recorded<Value> {
        match self.known(place)?[..] {
            [value] => Ok(value),
            _ => Err(Mistake::shape(format!("a single number for input {}", place + 1), &self.kind(place)?.1)),
        }
    }

    /// The tensor that the second input chooses from the first, a sequence.
    pub fn chosen_part(&self) -> Recorded<&'a Held<'g>> {
        let parts = self.required(0)?.parts.as_ref().ok_or_else(|| Mistake::argument("its input 1 is no sequence"))?;
        let count = parts.len() as i64;
        match self.integers(1)?[..] {
            [place] if (-count..count).contains(&place) => Ok(&parts[place.rem_euclid(count) as usize]),
            _ => Err(Mistake::argument(format!("its input 2 is not one place among {count} tensors"))),
        }
    }

    pub fn integers(&self, place: usize) -> Recorded<Vec<i64>> {
        match self.kind(place)?.0 {
            dtype if dtype.is_integer() => Ok(self.known(place)?.into_iter().map(Value::int).collect()),
            dtype => Err(Mistake::dtype(format!("integers for input {}", place + 1), dtype)),
        }
    }

    /// Integers that older opsets give as an attribute, and newer ones as an input.
    pub fn list(&self, name: &str, place: usize) -> Recorded<Option<Vec<i64>>> {
        if self.held(place).is_some() {
            self.integers(place).map(Some)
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
        self.attribute(name, "an integer", |own| if let Attribute::Int(value) = own { Some(*value) } else { None })
    }

    pub fn flag(&self, name: &str, default: bool) -> Recorded<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub fn ints(&self, name: &str) -> Recorded<Option<&'a [i64]>> {
        self.attribute(
            name,
            "a list of integers",
            |own| if let Attribute::Ints(all) = own { Some(&all[..]) } else { None },
        )
    }

    pub fn float(&self, name: &str) -> Recorded<Option<f64>> {
        self.attribute(
            name,
            "a float",
            |own| if let Attribute::Float(value) = own { Some((*value).into()) } else { None },
        )
    }

    /// A float attribute. Its default is an `f32` too.
    pub fn number(&self, name: &str, default: f32) -> Recorded<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    /// One of the words that the operator takes for this attribute, by default the first.
    pub fn word(&self, name: &str) -> Recorded<&'a str> {
        let given =
            self.attribute(name, "text", |own| if let Attribute::Text(text) = own { Some(&**text) } else { None })?;
        Ok(given.filter(|word| !word.is_empty()).unwrap_or_else(|| super::ops::words(self.node.operator.name, name)[0]))
    }

    /// The axis of `x` that the attribute `axis` names.
    pub fn axis(&self, x: Tensor<'g>, default: i64) -> Recorded<usize> {
        x.axis(self.int("axis")?.unwrap_or(default))
    }
}

/// Under mixed precision, `f32` and the 16-bit floats count as one type.
pub(super) fn is_alike(graph: &Graph, own: DType, other: DType) -> bool {
    own == other || (graph.precision().narrow().is_some() && own.is_float() && own.wide() == other.wide())
}

/// The mistake of a node that lacks an attribute, or an input in its place.
pub(super) fn absent(name: &str) -> Mistake {
    Mistake::argument(format!("it gives no `{name}`"))
}
