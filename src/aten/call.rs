//! One call of an op, with its arguments by their names in ATen's schema. The recording has filled in the defaults.

use std::collections::HashMap;

use serde_json::Value as Json;

use super::buffers::Buffers;
use super::ops;
use super::program::{AtenProgram, RecordedCall};
use crate::base::{DType, Value};
use crate::graph::{Graph, Mistake, NodeId, Recorded, Tensor, TensorType, Term};

#[derive(Clone)]
enum Argument<'g> {
    None,
    /// A boolean is an integer.
    Number(Value),
    /// A live Python number is a tensor with no axes too.
    Tensor(Tensor<'g>),
    Text(&'g str),
    List(Vec<Self>),
}

#[derive(Clone)]
pub(super) struct Call<'g> {
    pub graph: &'g Graph,
    /// The op's name, for a function that lowers several.
    pub op: &'g str,
    args: Vec<(&'g str, Argument<'g>)>,
    /// What PyTorch gives as each result. A lowering's results are cast and reshaped, or broadcast, to these.
    results: Vec<Option<TensorType>>,
}

impl<'g> Argument<'g> {
    /// A tensor is `{"view": 3}`, and a float is `{"float": "0.1"}`, so that it may be infinite.
    fn new(json: &'g Json, buffers: &mut Buffers<'g>) -> Recorded<Self> {
        let malformed = || Mistake::argument(format!("{json} is no argument"));
        Ok(match json {
            Json::Null => Self::None,
            Json::Bool(flag) => Self::Number(Value::Int((*flag).into())),
            Json::Number(number) => Self::Number(Value::Int(number.as_i64().ok_or_else(malformed)?)),
            Json::String(text) => Self::Text(text),
            Json::Array(items) => {
                Self::List(items.iter().map(|item| Self::new(item, buffers)).collect::<Recorded<_>>()?)
            }
            Json::Object(_) => match json["view"].as_u64() {
                Some(view) => Self::Tensor(buffers.read(view as usize)?),
                None => Self::Number(Value::Float(
                    json["float"].as_str().and_then(|x| x.parse().ok()).ok_or_else(malformed)?,
                )),
            },
        })
    }

    fn items(&self) -> &[Self] {
        match self {
            Self::None => &[],
            Self::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    fn number(&self) -> Option<Value> {
        if let Self::Number(value) = *self { Some(value) } else { None }
    }

    fn tensor(&self) -> Option<Tensor<'g>> {
        if let Self::Tensor(tensor) = *self { Some(tensor) } else { None }
    }
}

fn expected(what: &str, name: &str) -> Mistake {
    Mistake::argument(format!("the argument `{name}` has to be {what}"))
}

impl<'g> Call<'g> {
    pub fn new(
        graph: &'g Graph,
        program: &AtenProgram,
        recorded: &'g RecordedCall,
        buffers: &mut Buffers<'g>,
    ) -> Recorded<Self> {
        let args = recorded.args.iter().map(|(name, json)| Ok((&**name, Argument::new(json, buffers)?)));
        let type_of = |view: usize| {
            let view = &program.views[view];
            TensorType::new(program.buffers[view.buffer].dtype, &view.shape)
        };
        let results = recorded.results.iter().map(|view| view.map(type_of)).collect();
        Ok(Self { graph, op: &recorded.op, args: args.collect::<Recorded<_>>()?, results })
    }

    /// The op's results. A random op draws from the stream that the recording has given it.
    pub fn lower(&self) -> Recorded<Vec<Tensor<'g>>> {
        let lower = ops::find(self.op).ok_or_else(|| Mistake::argument("Refrain has no such op"))?;
        match self.tensors("generator")?[..] {
            [seed, counter] => self.graph.with_generator([seed, counter], self.size("stream")? as u32, || lower(self)),
            _ => lower(self),
        }
    }

    /// An argument that this overload lacks is `None`.
    fn get(&self, name: &str) -> &Argument<'g> {
        self.args.iter().find(|(own, _)| *own == name).map_or(&Argument::None, |(_, argument)| argument)
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.get(name), Argument::None)
    }

    /// The same call, with another tensor for one argument.
    pub fn with(&self, name: &'g str, tensor: Tensor<'g>) -> Self {
        let mut call = self.clone();
        call.args.insert(0, (name, Argument::Tensor(tensor)));
        call
    }

    /// The type of the first result.
    pub fn dtype(&self) -> DType {
        self.result(0).map_or(DType::F32, |result| result.dtype)
    }

    /// The shape of the first result.
    pub fn shape(&self) -> &[usize] {
        self.result(0).map_or(&[], |result| &result.shape)
    }

    pub fn result(&self, number: usize) -> Option<&TensorType> {
        self.results.get(number)?.as_ref()
    }

    pub fn optional(&self, name: &str) -> Option<Tensor<'g>> {
        self.get(name).tensor()
    }

    /// A tensor. PyTorch may pass a number in its place.
    pub fn tensor(&self, name: &str) -> Recorded<Tensor<'g>> {
        match *self.get(name) {
            Argument::Tensor(tensor) => Ok(tensor),
            Argument::Number(value @ Value::Float(_)) => self.graph.literal(value, DType::F64, &[]),
            Argument::Number(value) => self.graph.literal(value, DType::I64, &[]),
            _ => Err(expected("a tensor", name)),
        }
    }

    /// The argument `self`.
    pub fn x(&self) -> Recorded<Tensor<'g>> {
        self.tensor("self")
    }

    /// An operand of arithmetic, which may be a live number. If the result is a float, so is the operand.
    pub fn term(&self, name: &str) -> Recorded<Term<'g>> {
        let dtype = self.dtype();
        match *self.get(name) {
            Argument::Number(value) if dtype.is_float() => Ok(Term::Literal(Value::Float(value.float()))),
            Argument::Number(value) => Ok(Term::Literal(value)),
            Argument::Tensor(x) if dtype.is_float() && !x.dtype().is_float() => Ok(Term::Tensor(x.cast(dtype.wide()))),
            Argument::Tensor(x) => Ok(Term::Tensor(x)),
            _ => Err(expected("a tensor or a number", name)),
        }
    }

    /// An operand in the result's own type.
    pub fn exact(&self, name: &str) -> Recorded<Tensor<'g>> {
        Ok(self.tensor(name)?.cast(self.dtype()))
    }

    /// An operand in the type that the op computes in: that of the result, but `f32` for a 16-bit float.
    pub fn wide(&self, name: &str) -> Recorded<Tensor<'g>> {
        Ok(self.tensor(name)?.cast(self.dtype().wide()))
    }

    /// A list of tensors. It is empty for `None`.
    pub fn tensors(&self, name: &str) -> Recorded<Vec<Tensor<'g>>> {
        self.optionals(name).into_iter().collect::<Option<_>>().ok_or_else(|| expected("a list of tensors", name))
    }

    pub fn optionals(&self, name: &str) -> Vec<Option<Tensor<'g>>> {
        self.get(name).items().iter().map(Argument::tensor).collect()
    }

    /// A list of numbers, or one alone. It is empty for `None`.
    pub fn values(&self, name: &str) -> Recorded<Vec<Value>> {
        self.get(name)
            .items()
            .iter()
            .map(Argument::number)
            .collect::<Option<_>>()
            .ok_or_else(|| expected("numbers", name))
    }

    pub fn ints(&self, name: &str) -> Recorded<Vec<i64>> {
        Ok(self.values(name)?.into_iter().map(Value::int).collect())
    }

    /// The value of a number that is not live.
    pub fn literal(&self, name: &str) -> Option<f64> {
        self.get(name).number().map(Value::float)
    }

    pub fn float(&self, name: &str) -> Recorded<f64> {
        self.literal(name).ok_or_else(|| expected("a fixed number", name))
    }

    pub fn int(&self, name: &str) -> Recorded<i64> {
        self.get(name).number().map(Value::int).ok_or_else(|| expected("a fixed number", name))
    }

    pub fn size(&self, name: &str) -> Recorded<usize> {
        usize::try_from(self.int(name)?).map_err(|_| expected("0 or more", name))
    }

    /// A boolean. It is false for `None`.
    pub fn flag(&self, name: &str) -> Recorded<bool> {
        Ok(self.has(name) && self.int(name)? != 0)
    }

    pub fn text(&self, name: &str) -> Option<&'g str> {
        if let Argument::Text(text) = *self.get(name) { Some(text) } else { None }
    }

    /// The tensor `self` and its axis `dim`. As in PyTorch, a single number counts as having one axis.
    pub fn along(&self) -> Recorded<(Tensor<'g>, usize)> {
        let x = at_least_1d(self.x()?);
        Ok((x, x.axis(self.int("dim")?)?))
    }

    /// The tensor `self` and the axes `dim` that a reduction takes. `None` and an empty list mean all.
    pub fn reduced(&self) -> Recorded<(Tensor<'g>, Vec<usize>)> {
        let x = at_least_1d(self.x()?);
        let axes = self.ints("dim")?.into_iter().map(|axis| x.axis(axis)).collect::<Recorded<Vec<_>>>()?;
        Ok((x, if axes.is_empty() { (0..x.ndim()).collect() } else { axes }))
    }

    /// For the lowering of a backward op: the gradient of `forward` at `input`, given that of its result.
    ///
    /// The forward ops that it records again are the same as the first time, so the compiler keeps only one copy.
    pub fn gradient(
        &self,
        input: Tensor<'g>,
        gradient: Tensor<'g>,
        forward: &dyn Fn(Tensor<'g>) -> Recorded<Tensor<'g>>,
    ) -> Recorded<Tensor<'g>> {
        let input = input.fresh()?;
        Ok(self.graph.vjp(&[(forward(input)?, gradient)], &[input])?[0])
    }
}

pub(super) fn at_least_1d(x: Tensor<'_>) -> Tensor<'_> {
    if x.ndim() == 0 { x.unsqueeze(0) } else { x }
}

/// The ops that Refrain differentiates itself: attention and recurrent layers, which PyTorch would split into kernels
/// that depend on its device.
///
/// `recorded` is such an op on `inputs`. `vjp` is the gradient of one, for its `inputs` and then the gradients of its
/// results, nested `depth` times for higher derivatives.
#[derive(Default)]
pub(super) struct Recordings<'g>(HashMap<(usize, Vec<Option<NodeId>>), Differentiable<'g>>);

/// Results, with the copies of the inputs that their gradients are taken for.
#[derive(Clone)]
struct Differentiable<'g> {
    inputs: Vec<Option<Tensor<'g>>>,
    results: Vec<Tensor<'g>>,
}

impl<'g> Recordings<'g> {
    pub fn forward(&mut self, call: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
        Ok(self.first_order(call, call.optionals("inputs"))?.results)
    }

    /// The op itself. It is recorded again only for other inputs, as under `torch.utils.checkpoint`.
    fn first_order(&mut self, call: &Call<'g>, inputs: Vec<Option<Tensor<'g>>>) -> Recorded<Differentiable<'g>> {
        let ids = inputs.iter().map(|input| input.map(Tensor::id).transpose()).collect::<Recorded<_>>()?;
        let key = (call.size("number")?, ids);
        if let Some(known) = self.0.get(&key) {
            return Ok(known.clone());
        }
        let inputs = fresh(&inputs)?;
        let mut inner = Call { op: call.text("op").unwrap_or_default(), ..call.clone() };
        let listed = inputs.iter().map(|input| input.map_or(Argument::None, Argument::Tensor));
        inner.args.insert(0, ("inputs", Argument::List(listed.collect())));
        let recorded = Differentiable { results: inner.lower()?, inputs };
        Ok(self.0.entry(key).or_insert(recorded).clone())
    }

    /// `counts` has the number of the op's inputs, and then that of the gradients at each depth.
    pub fn vjp(&mut self, call: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
        let mut given = call.optionals("inputs").into_iter();
        let mut groups =
            call.ints("counts")?.into_iter().map(|count| Vec::from_iter(given.by_ref().take(count as usize)));
        let mut current = self.first_order(call, groups.next().unwrap_or_default())?;
        for gradients in groups {
            let gradients = fresh(&gradients)?;
            let seeds =
                current.results.iter().zip(&gradients).filter_map(|(&result, &gradient)| Some((result, gradient?)));
            // An absent input stands in for itself by one that has no gradient.
            let absent = call.graph.zeros(DType::Bool, []);
            let inputs = Vec::from_iter(current.inputs.iter().map(|input| input.unwrap_or(absent)));
            current.results = call.graph.vjp(&Vec::from_iter(seeds), &inputs)?;
            current.inputs.extend(gradients);
        }
        Ok(current.results)
    }
}

fn fresh<'g>(tensors: &[Option<Tensor<'g>>]) -> Recorded<Vec<Option<Tensor<'g>>>> {
    tensors.iter().map(|tensor| tensor.map(Tensor::fresh).transpose()).collect()
}
