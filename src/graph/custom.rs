//! Custom ops, whose code the user supplies. The methods that add GPU code are in `runtime`.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::{CustomPart, Graph, Mistake, Port, Recorded, Tensor};
use crate::base::{DType, Element, Error, IntoShape, Result, Site};

/// The limit on the inputs plus outputs of one op, and also on the integer arguments of its kernel.
const MAX_ARGUMENTS: usize = 256;

type CpuFn = dyn Fn(&[CustomInput<'_>], &mut [CustomOutput<'_>]) -> Result<()> + Send + Sync;
type StreamWork = dyn Fn(*mut c_void, &[u64]) -> Result<(), Box<dyn std::error::Error>> + Send + Sync;
type CustomBackwardFn = dyn for<'g> Fn(Tensor<'g>, &[Tensor<'g>], &[Tensor<'g>]) -> Vec<Tensor<'g>> + Send + Sync;

/// An op with code of your own, for inputs and outputs of fixed types and shapes. [`Graph::custom`] records it.
///
/// Its outputs must depend on its inputs alone: the compiler may run it once for two equal calls, again for a
/// recomputation, or not at all if nothing needs it. Clones are the same op.
///
/// ```
/// # use refrain::{CustomOp, DType, Device, Engine, Graph};
/// let cube = CustomOp::new("cube", |inputs, outputs| {
///     let x = inputs[0].as_slice::<f32>()?;
///     let y = outputs[0].as_mut_slice::<f32>()?;
///     y.iter_mut().zip(x).for_each(|(y, x)| *y = x.powi(3));
///     Ok(())
/// });
/// let cube = cube.input(DType::F32, [2]).output(DType::F32, [2]);
/// let cube = cube.gradient(|grad, x, _| vec![3.0 * grad * x[0].square()]);
///
/// let g = Graph::new();
/// let x = g.constant(&[1.0_f32, 2.0], [2]);
/// g.output("slope", g.custom(&cube, &[x])[0].sum_all().grad(x));
/// assert_eq!(Engine::new(Device::cpu())?.capture(&g)?.replay()?.vec::<f32>("slope")?, [3.0, 12.0]);
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "an op records nothing until `Graph::custom`"]
pub struct CustomOp(Custom);

/// A shared op definition. It compares by identity, so only clones are equal.
#[derive(Clone)]
pub(crate) struct Custom(Arc<CustomDefinition>);

#[derive(Clone)]
pub(crate) struct CustomDefinition {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    cpu: Arc<CpuFn>,
    pub gpu: Option<OnGpu>,
    rule: Option<Arc<CustomBackwardFn>>,
}

#[derive(Clone)]
pub(crate) enum OnGpu {
    Kernel(Kernel),
    StreamWork(Arc<StreamWork>),
}

/// CUDA C++ source with its launch configuration, for [`CustomOp::kernel`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    pub(crate) source: String,
    pub(crate) entry: String,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) numbers: Vec<i64>,
}

impl Kernel {
    /// `entry` names an `extern "C" __global__` function of `source`. That takes a pointer for each input of the op,
    /// and then for each output. NVRTC compiles it as C++17, with no headers.
    pub fn new(source: impl Into<String>, entry: impl Into<String>, grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { source: source.into(), entry: entry.into(), grid, block, shared_bytes: 0, numbers: Vec::new() }
    }

    /// Passes these after the pointers, each as a `long long`. Ops that differ only in them share one compilation.
    pub fn numbers(self, numbers: impl Into<Vec<i64>>) -> Self {
        Self { numbers: numbers.into(), ..self }
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// An input of a [`CustomOp`] on the CPU.
#[derive(Debug)]
pub struct CustomInput<'a>(&'a Port, &'a [u8]);

/// An output of a [`CustomOp`] on the CPU. It starts as zeros.
#[derive(Debug)]
pub struct CustomOutput<'a>(&'a Port, &'a mut [u8]);

impl<'a> CustomInput<'a> {
    /// The elements in row-major order, if `T` is their type.
    #[track_caller]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        self.0.expect_dtype("input", T::DTYPE, &Site::caller())?;
        let Ok(elements) = bytemuck::checked::try_cast_slice(self.1) else {
            return Err(Error::argument("a custom op's input", "a boolean is neither 0 nor 1"));
        };
        Ok(elements)
    }
}

impl CustomOutput<'_> {
    /// The elements in row-major order, if `T` is their type.
    #[track_caller]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.0.expect_dtype("output", T::DTYPE, &Site::caller())?;
        Ok(bytemuck::checked::try_cast_slice_mut(self.1)
            .expect("it is aligned, and holds only zeros and values of its type"))
    }
}

/// Where the inputs and then the outputs of a custom op lie.
pub fn port_addresses(inputs: &[CustomInput<'_>], outputs: &mut [CustomOutput<'_>]) -> Vec<usize> {
    let inputs = inputs.iter().map(|input| input.1.as_ptr() as usize);
    inputs.chain(outputs.iter_mut().map(|output| output.1.as_mut_ptr() as usize)).collect()
}

impl CustomOp {
    /// An op that `cpu` computes on the CPU and on plug-ins. If that fails or panics, the engine is lost, as a GPU's is
    /// when a kernel faults. It may be given values that a check of the same launch is about to refuse. It must not
    /// call its engine.
    pub fn new(
        name: impl Into<String>,
        cpu: impl Fn(&[CustomInput<'_>], &mut [CustomOutput<'_>]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Custom(Arc::new(CustomDefinition {
            name: name.into(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            cpu: Arc::new(cpu),
            gpu: None,
            rule: None,
        })))
    }

    /// Adds an input, which must not be empty. This removes any GPU code, whose safety was promised for other
    /// arguments.
    pub fn input(self, dtype: DType, shape: impl IntoShape) -> Self {
        self.with_port(|op| &mut op.inputs, dtype, shape)
    }

    /// Adds an output, like [`input`](Self::input). One that the graph does not use can serve as scratch memory.
    pub fn output(self, dtype: DType, shape: impl IntoShape) -> Self {
        self.with_port(|op| &mut op.outputs, dtype, shape)
    }

    /// Gives the first output a gradient. `rule` is given that output's gradient, the inputs and the outputs, and
    /// returns a gradient for each input, as for [`Tensor::with_grad`]. It may record other custom ops.
    pub fn gradient(
        self,
        rule: impl for<'g> Fn(Tensor<'g>, &[Tensor<'g>], &[Tensor<'g>]) -> Vec<Tensor<'g>> + Send + Sync + 'static,
    ) -> Self {
        self.with(|op| op.rule = Some(Arc::new(rule)))
    }

    fn with_port(
        self,
        ports: fn(&mut CustomDefinition) -> &mut Vec<Port>,
        dtype: DType,
        shape: impl IntoShape,
    ) -> Self {
        self.with(|op| {
            let name = ports(op).len().to_string();
            ports(op).push(Port { name, dtype, shape: shape.into_shape().into() });
            op.gpu = None;
        })
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut CustomDefinition)) -> Self {
        change(Arc::make_mut(&mut self.0.0));
        self
    }
}

impl Custom {
    /// An identity that only its clones share, for as long as it lives.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    /// Runs the CPU version on the bytes of each port, which are aligned for its type.
    pub fn run<'a>(
        &'a self,
        inputs: impl Iterator<Item = &'a [u8]>,
        outputs: impl Iterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let inputs: Vec<_> = self.inputs.iter().zip(inputs).map(|(port, bytes)| CustomInput(port, bytes)).collect();
        let mut outputs: Vec<_> =
            self.outputs.iter().zip(outputs).map(|(port, bytes)| CustomOutput(port, bytes)).collect();
        outputs.iter_mut().for_each(|output| output.1.fill(0));
        (self.cpu)(&inputs, &mut outputs).map_err(|error| self.failure(error))
    }

    pub fn failure(&self, reason: impl ToString) -> Error {
        Error::Backend { call: format!("the custom op {:?}", self.name), reason: reason.to_string() }
    }

    fn validate(&self, graph: &Graph, inputs: &[Tensor<'_>]) -> Recorded<()> {
        let invalid = |reason: &str| Err(Mistake::argument(format!("{:?} {reason}", self.name)));
        let kernel = if let Some(OnGpu::Kernel(kernel)) = &self.gpu { Some(kernel) } else { None };
        let numbers = kernel.map_or(0, |kernel| kernel.numbers.len());
        if self.outputs.is_empty() || (self.inputs.len() + self.outputs.len()).max(numbers) > MAX_ARGUMENTS {
            return invalid(&format!("needs an output, and at most {MAX_ARGUMENTS} tensors and as many numbers"));
        }
        if self.inputs.iter().chain(&self.outputs).any(|port| port.shape.contains(&0)) {
            return invalid("has an empty input or output");
        }
        if kernel.is_some_and(|kernel| kernel.source.contains('\0')) {
            return invalid("has a NUL in its source");
        }
        if inputs.len() != self.inputs.len() {
            return invalid(&format!("takes {} inputs, and is given {}", self.inputs.len(), inputs.len()));
        }
        self.inputs.iter().zip(inputs).try_for_each(|(Port { name, dtype, shape }, &input)| {
            let place = format!("for input {name} of {:?}", self.name);
            let found_dtype = graph.own(input)?.dtype();
            let found_shape = input.dims()?;
            if found_dtype != *dtype {
                return Err(Mistake::dtype(format!("{dtype} {place}"), found_dtype));
            }
            if found_shape != *shape {
                return Err(Mistake::shape(format!("shape {shape:?} {place}"), &found_shape));
            }
            Ok(())
        })
    }
}

impl Graph {
    /// Records `op` on these inputs, and returns each of its outputs.
    #[track_caller]
    pub fn custom<'g>(&'g self, CustomOp(op): &CustomOp, inputs: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        let is_built_in = self.state.borrow().origin.is_some();
        let outputs = self.attempt("custom", || {
            op.validate(self, inputs)?;
            let parts = (0..op.outputs.len()).map(|output| self.apply(CustomPart { op: op.clone(), output }, inputs));
            let mut outputs = parts.collect::<Recorded<Vec<_>>>()?;
            if let Some(rule) = op.rule.clone() {
                let count = inputs.len();
                outputs[0] =
                    outputs[0].with_rule(inputs, &outputs[1..], is_built_in, move |gradient, given, value| {
                        let (inputs, others) = given.split_at(count);
                        rule(gradient, inputs, &[&[value], others].concat())
                    })?;
            }
            Ok(outputs)
        });
        outputs.unwrap_or_else(|| vec![Tensor::invalid(self); op.outputs.len().max(1)])
    }
}

impl Deref for Custom {
    type Target = CustomDefinition;

    fn deref(&self) -> &CustomDefinition {
        &self.0
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
