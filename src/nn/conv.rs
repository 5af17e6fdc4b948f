use super::Layer;
use super::parameters::LayerVariables;
use crate::base::{DType, Dims};
use crate::graph::{ConvOptions, Graph, Init, Mistake, Recorded, Tensor, Var, per_axis};

#[derive(Clone, Debug)]
struct ConvSettings {
    parameters: LayerVariables,
    inputs: usize,
    outputs: usize,
    kernel: Vec<i64>,
    options: ConvOptions,
    /// `None` means PyTorch's default initializer, whose bounds depend on the groups.
    weight: Option<Init>,
    /// `None` if there is no bias, and otherwise as for `weight`.
    bias: Option<Option<Init>>,
}

impl ConvSettings {
    /// `[outputs, inputs / groups, kernel..]`, with inputs and outputs swapped for a transposed convolution.
    fn weight_shape(&self) -> Recorded<Vec<usize>> {
        let groups = self.options.groups;
        let rank = self.options.rank;
        if groups == 0 || !self.inputs.is_multiple_of(groups) || !self.outputs.is_multiple_of(groups) {
            return Err(Mistake::argument(format!(
                "{groups} groups do not divide {} inputs and {} outputs",
                self.inputs, self.outputs
            )));
        }
        let (leading, trailing) = if self.options.output_padding.is_some() {
            (self.inputs, self.outputs)
        } else {
            (self.outputs, self.inputs)
        };
        Ok([vec![leading, trailing / groups], per_axis("kernel", &self.kernel, rank, 1)?].concat())
    }

    #[track_caller]
    fn declare<'g>(&self, graph: &'g Graph, part: &str, init: &Option<Init>) -> Var<'g> {
        let weight_shape = self.parameters.attempt("param", graph, || self.weight_shape()).unwrap_or_default();
        let fan_in = weight_shape.iter().skip(1).map(|&size| size as f64).product::<f64>();
        let bound = if fan_in == 0.0 { 0.0 } else { fan_in.sqrt().recip() };
        let shape = if part == "bias" { vec![self.outputs] } else { weight_shape };
        let init = init.clone();
        self.parameters.declare(graph, part, &shape, &init.unwrap_or(Init::Uniform { low: -bound, high: bound }))
    }
}

macro_rules! layers {
    ($($(#[$doc:meta])* $type:ident $call:ident $rank:literal $($transposed:ident)?;)*) => {$(
        $(#[$doc])*
        ///
        #[doc = concat!("It is [`Tensor::", stringify!($call), "`] with `<name>.weight`, plus `<name>.bias`. Both start uniform")]
        /// within `±1 / sqrt(n)`, where `n` is the fan-in: the number of elements in `weight[0]`. Each setting is one
        /// number, or one for each spatial axis.
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $type(ConvSettings);

        impl $type {
            /// An `f32` layer with a bias, a stride of 1 and no padding.
            #[track_caller]
            pub fn new(name: impl AsRef<str>, inputs: usize, outputs: usize, kernel: impl Dims) -> Self {
                let parameters = LayerVariables::new(name.as_ref());
                let options = ConvOptions::new($rank, 1, 0, 1, 1)$(.$transposed(0))?;
                Self(ConvSettings { parameters, inputs, outputs, kernel: kernel.to_vec_i64(), options, weight: None, bias: Some(None) })
            }

            /// Sets the stride: how far the kernel moves between outputs.
            pub fn stride(mut self, stride: impl Dims) -> Self {
                self.0.options.stride = stride.to_vec_i64();
                self
            }

            /// Sets the padding at both ends of each axis.
            pub fn padding(mut self, padding: impl Dims) -> Self {
                self.0.options.padding = padding.to_vec_i64();
                self
            }

            /// Sets the dilation: the spacing between the kernel's elements.
            pub fn dilation(mut self, dilation: impl Dims) -> Self {
                self.0.options.dilation = dilation.to_vec_i64();
                self
            }

            /// Splits the input and output channels into groups. Each group of outputs sees only its group of inputs.
            pub fn groups(mut self, groups: usize) -> Self {
                self.0.options.groups = groups;
                self
            }

            $(
                /// Extends the output at the end of each axis. The amount has to be less than the stride or the
                /// dilation.
                pub fn output_padding(mut self, output_padding: impl Dims) -> Self {
                    self.0.options = self.0.options.$transposed(output_padding);
                    self
                }
            )?

            /// Leaves the bias out.
            pub fn no_bias(self) -> Self {
                Self(ConvSettings { bias: None, ..self.0 })
            }

            /// Sets the element type of the parameters, which the input has to match.
            pub fn dtype(mut self, dtype: DType) -> Self {
                self.0.parameters.dtype = dtype;
                self
            }

            /// Sets the weight's initializer.
            pub fn init(self, weight: Init) -> Self {
                Self(ConvSettings { weight: Some(weight), ..self.0 })
            }

            /// Adds a bias, if there is none, and sets its initializer.
            pub fn bias_init(self, bias: Init) -> Self {
                Self(ConvSettings { bias: Some(Some(bias)), ..self.0 })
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
                    let convolved = self.0.options.apply(input, self.weight(graph).get())?;
                    let per_channel = |bias: Var<'g>| bias.get().cast(convolved.dtype()).reshape(&[-1, 1, 1, 1][..=$rank]);
                    Ok(self.bias(graph).map_or(convolved, |bias| convolved + per_channel(bias)))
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
    /// A convolution over `[batch, inputs, depth, height, width]`.
    Conv3d conv3d 3;
    /// A transposed convolution over `[batch, inputs, length]`.
    ConvTranspose1d conv_transpose1d 1 transposed;
    /// A transposed convolution over `[batch, inputs, height, width]`.
    ConvTranspose2d conv_transpose2d 2 transposed;
    /// A transposed convolution over `[batch, inputs, depth, height, width]`.
    ConvTranspose3d conv_transpose3d 3 transposed;
}
