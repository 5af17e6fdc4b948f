use super::Layer;
use super::parameters::Parameters;
use crate::base::{DType, Dims};
use crate::graph::{Convolving, Graph, Init, Mistake, Recorded, Tensor, Var, per_axis};

#[derive(Clone, Debug)]
struct Settings {
    parameters: Parameters,
    inputs: usize,
    outputs: usize,
    kernel: Vec<i64>,
    how: Convolving,
    /// `None` stands for PyTorch's distribution, which depends on the groups.
    weight: Option<Init>,
    bias: Option<Option<Init>>,
}

impl Settings {
    /// The weight's shape.
    fn shape(&self) -> Recorded<Vec<usize>> {
        let groups = self.how.groups;
        let rank = self.how.rank;
        if groups == 0 || !self.inputs.is_multiple_of(groups) || !self.outputs.is_multiple_of(groups) {
            return Err(Mistake::argument(format!(
                "{groups} groups do not divide {} inputs and {} outputs",
                self.inputs, self.outputs
            )));
        }
        let (first, second) =
            if self.how.output_padding.is_some() { (self.inputs, self.outputs) } else { (self.outputs, self.inputs) };
        Ok([&[first, second / groups], &per_axis("kernel", &self.kernel, rank, 1)?[2 - rank..]].concat())
    }

    #[track_caller]
    fn declare<'g>(&self, graph: &'g Graph, part: &str, init: &Option<Init>) -> Var<'g> {
        let weight = self.parameters.attempt("param", graph, || self.shape()).unwrap_or_default();
        let terms = weight.iter().skip(1).map(|&size| size as f64).product::<f64>();
        let bound = if terms == 0.0 { 0.0 } else { terms.sqrt().recip() };
        let shape = if part == "bias" { vec![self.outputs] } else { weight };
        let init = init.clone();
        self.parameters.declare(graph, part, &shape, &init.unwrap_or(Init::Uniform { low: -bound, high: bound }))
    }
}

macro_rules! layers {
    ($($(#[$doc:meta])* $type:ident $call:ident $rank:literal $($transposed:ident)?;)*) => {$(
        $(#[$doc])*
        ///
        #[doc = concat!("It is [`Tensor::", stringify!($call), "`] with `<name>.weight`, plus `<name>.bias`. Both start uniform")]
        /// within `±1 / sqrt(n)`, where `n` is the size of one slice of the weight. Each setting is one number, or one
        /// for each axis.
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $type(Settings);

        impl $type {
            /// An `f32` layer with a bias, a stride of 1 and no padding.
            #[track_caller]
            pub fn new(name: impl AsRef<str>, inputs: usize, outputs: usize, kernel: impl Dims) -> Self {
                let (parameters, how) = (Parameters::new(name.as_ref()), Convolving::new($rank, 1, 0, 1, 1)$(.$transposed(0))?);
                Self(Settings { parameters, inputs, outputs, kernel: kernel.to_vec_i64(), how, weight: None, bias: Some(None) })
            }

            /// Sets the distance between the places of the kernel.
            pub fn stride(mut self, stride: impl Dims) -> Self {
                self.0.how.stride = stride.to_vec_i64();
                self
            }

            /// Sets the padding at both ends of each axis.
            pub fn padding(mut self, padding: impl Dims) -> Self {
                self.0.how.padding = padding.to_vec_i64();
                self
            }

            /// Sets the distance between the taps of the kernel.
            pub fn dilation(mut self, dilation: impl Dims) -> Self {
                self.0.how.dilation = dilation.to_vec_i64();
                self
            }

            /// Splits the inputs and the outputs into groups, each of which sees only its own.
            pub fn groups(mut self, groups: usize) -> Self {
                self.0.how.groups = groups;
                self
            }

            $(
                /// Lengthens the result at the end of each axis, by less than the stride or the dilation.
                pub fn output_padding(mut self, output_padding: impl Dims) -> Self {
                    self.0.how = self.0.how.$transposed(output_padding);
                    self
                }
            )?

            /// Leaves the bias out.
            pub fn no_bias(self) -> Self {
                Self(Settings { bias: None, ..self.0 })
            }

            /// Sets the type of the parameters, and so of the input.
            pub fn dtype(mut self, dtype: DType) -> Self {
                self.0.parameters.dtype = dtype;
                self
            }

            /// Sets the weight's first value.
            pub fn init(self, weight: Init) -> Self {
                Self(Settings { weight: Some(weight), ..self.0 })
            }

            /// Gives the layer a bias with this first value.
            pub fn bias_init(self, bias: Init) -> Self {
                Self(Settings { bias: Some(Some(bias)), ..self.0 })
            }

            /// The weight, declared in `graph`.
            #[track_caller]
            pub fn weight<'g>(&self, graph: &'g Graph) -> Var<'g> {
                self.0.declare(graph, "weight", &self.0.weight)
            }

            /// The bias, declared in `graph`, if the layer has one.
            #[track_caller]
            pub fn bias<'g>(&self, graph: &'g Graph) -> Option<Var<'g>> {
                Some(self.0.declare(graph, "bias", self.0.bias.as_ref()?))
            }
        }

        impl Layer for $type {
            #[track_caller]
            fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
                let graph = input.graph();
                self.0.parameters.record(stringify!($call), graph, || {
                    self.0.parameters.expect_dtype(input)?;
                    let sums = self.0.how.apply(input, self.weight(graph).get())?;
                    let aligned = |bias: Var<'g>| bias.get().cast(sums.dtype()).reshape(&[-1, 1, 1][..=$rank]);
                    Ok(self.bias(graph).map_or(sums, |bias| sums + aligned(bias)))
                })
            }
        }
    )*};
}

layers! {
    /// A convolution over `[batch, inputs, length]`.
    Conv1d conv1d 1;
    /// A convolution over `[batch, inputs, height, width]`.
    ///
    /// ```
    /// # use refrain::{DType, Graph, nn::{Conv2d, Layer}};
    /// # let g = Graph::new();
    /// let images = g.input("images", DType::F32, [16, 3, 32, 32]);
    /// let features = Conv2d::new("stem", 3, 24, 3).stride(2).padding(1).forward(images);
    /// assert_eq!(features.shape(), [16, 24, 16, 16]);
    /// ```
    Conv2d conv2d 2;
    /// A transposed convolution over `[batch, inputs, length]`.
    ConvTranspose1d conv_transpose1d 1 transposed;
    /// A transposed convolution over `[batch, inputs, height, width]`.
    ConvTranspose2d conv_transpose2d 2 transposed;
}
