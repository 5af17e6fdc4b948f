//! Normalisation layers over `[batch, channels, ..]`, with a weight and a bias for each channel.

use super::Layer;
use super::parameters::LayerVariables;
use crate::base::{DType, shape};
use crate::graph::{Graph, Init, Mistake, Moments, Recorded, Tensor, Var};

/// What `BatchNorm` and `GroupNorm` share: the settings, and the per-channel weight and bias.
#[derive(Clone, Debug)]
struct ChannelAffine {
    parameters: LayerVariables,
    channels: usize,
    eps: f64,
    /// The initializers of the weight and the bias, or `None` if the layer has neither.
    inits: Option<[Init; 2]>,
}

impl ChannelAffine {
    #[track_caller]
    fn new(name: &str, channels: usize) -> Self {
        Self {
            parameters: LayerVariables::new(name),
            channels,
            eps: 1e-5,
            inits: Some([Init::Constant(1.0), Init::Zeros]),
        }
    }

    /// Declares the weight if `which` is 0, and the bias if it is 1.
    #[track_caller]
    fn declare<'g>(&self, graph: &'g Graph, which: usize) -> Option<Var<'g>> {
        Some(self.parameters.declare(graph, ["weight", "bias"][which], &[self.channels], &self.inits.as_ref()?[which]))
    }

    /// Runs `normalise` on the input, reshaped to `[batch, channels, elements]` and in its wide type, and then applies
    /// the weight and the bias.
    fn apply<'g>(
        &self,
        input: Tensor<'g>,
        normalise: impl FnOnce(Tensor<'g>) -> Recorded<Tensor<'g>>,
    ) -> Recorded<Tensor<'g>> {
        let dims = input.dims()?;
        if dims.get(1) != Some(&self.channels) {
            return Err(Mistake::shape(format!("{} channels on axis 1", self.channels), &dims)
                .advise("channels come after the batch axis, so `transpose` or `unsqueeze` the input"));
        }
        self.parameters.expect_dtype(input)?;
        input.widened(|x| {
            let normalised = normalise(x.reshape((dims[0], dims[1], shape::count(&dims[2..]))))?;
            let [weight, bias] =
                [0, 1].map(|which| self.declare(x.graph(), which).map(|variable| variable.get().unsqueeze(1)));
            Ok(weight.zip(bias).map_or(normalised, |(weight, bias)| normalised * weight + bias).reshape(&dims[..]))
        })
    }
}

macro_rules! affine {
    ($($type:ident)*) => {$(
        impl $type {
            /// Sets the epsilon that is added to the variance.
            pub fn eps(mut self, eps: f64) -> Self {
                self.affine.eps = eps;
                self
            }

            /// Leaves the weight and the bias out.
            pub fn no_affine(mut self) -> Self {
                self.affine.inits = None;
                self
            }

            /// Sets the element type of the parameters, which the input has to match.
            pub fn dtype(mut self, dtype: DType) -> Self {
                self.affine.parameters.dtype = dtype;
                self
            }

            /// Adds a weight and a bias, if there are none, and sets the weight's initializer.
            pub fn init(mut self, weight: Init) -> Self {
                self.affine.inits.get_or_insert([Init::Zeros, Init::Zeros])[0] = weight;
                self
            }

            /// Adds a weight and a bias, if there are none, and sets the bias's initializer.
            pub fn bias_init(mut self, bias: Init) -> Self {
                self.affine.inits.get_or_insert([Init::Constant(1.0), Init::Zeros])[1] = bias;
                self
            }

            /// The weight, declared in `graph`, if the layer has one.
            #[track_caller]
            pub fn weight<'g>(&self, graph: &'g Graph) -> Option<Var<'g>> {
                self.affine.declare(graph, 0)
            }

            /// The bias, declared in `graph`, if the layer has one.
            #[track_caller]
            pub fn bias<'g>(&self, graph: &'g Graph) -> Option<Var<'g>> {
                self.affine.declare(graph, 1)
            }
        }
    )*};
}

affine!(BatchNorm GroupNorm);

/// Normalises each channel of `[batch, channels, ..]` over all other axes: PyTorch's `BatchNorm1d`, `2d` and `3d`.
/// `<name>.weight` and `<name>.bias` start at 1 and 0.
///
/// Under [`Mode::Train`](crate::Mode::Train) it uses the batch's statistics, and updates `<name>.running_mean`,
/// `.running_var` and `.num_batches_tracked`. Under [`Mode::Eval`](crate::Mode::Eval) it uses the running statistics.
/// Recording it outside any [`with_mode`](Graph::with_mode) is a mistake.
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchNorm {
    affine: ChannelAffine,
    momentum: f64,
}

impl BatchNorm {
    /// An `f32` layer, with an `eps` of 1e-5 and a momentum of 0.1.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, channels: usize) -> Self {
        Self { affine: ChannelAffine::new(name.as_ref(), channels), momentum: 0.1 }
    }

    /// Sets the momentum: the weight of the current batch in the updated running statistics.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }
}

/// The mean and the biased variance of each channel of `[batch, channels, elements]`. They are combined from per-sample
/// statistics, so that one pass over the tensor gives both.
pub(crate) fn moments(x: Tensor<'_>) -> [Tensor<'_>; 2] {
    let moments = channel_moments(x);
    [moments.mean(), moments.variance]
}

fn channel_moments(x: Tensor<'_>) -> Moments<'_> {
    Moments::of(x, 2).pooled(0)
}

/// Normalises each channel of `[batch, channels, elements]` by the batch's own statistics.
pub(crate) fn standardised(x: Tensor<'_>, eps: f64) -> Recorded<Tensor<'_>> {
    channel_moments(x).standardise(x, [0, 2], eps)
}

impl Layer for BatchNorm {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        let ChannelAffine { parameters, channels, eps, .. } = &self.affine;
        let normalise = |x: Tensor<'g>| {
            if !(0.0..=1.0).contains(&self.momentum) {
                return Err(Mistake::argument(format!("the momentum {} is outside 0..=1", self.momentum)));
            }
            // Running statistics have the wide type, since in 16 bits a small update would be rounded away.
            let running = |part, init| parameters.state(graph, part, parameters.dtype.wide(), &[*channels], init);
            let mean = running("running_mean", Init::Zeros);
            let variance = running("running_var", Init::Constant(1.0));
            let batches = parameters.state(graph, "num_batches_tracked", DType::I64, &[], Init::Zeros);
            let count = x.size(0) * x.size(2);
            if !graph.is_training()? {
                return Ok((x - mean.get().unsqueeze(1)) * (variance + *eps).rsqrt().unsqueeze(1));
            }
            if count < 2 {
                return Err(Mistake::shape("more than one value for each channel", &input.dims()?)
                    .advise("train on a larger batch, or use `Mode::Eval`"));
            }
            let [batch_mean, batch_variance] = moments(x).map(|moment| moment.flatten(0));
            mean.set((1.0 - self.momentum) * mean + self.momentum * batch_mean);
            variance.set(
                (1.0 - self.momentum) * variance + self.momentum * count as f64 / (count - 1) as f64 * batch_variance,
            );
            batches.set(batches + 1);
            standardised(x, *eps)
        };
        parameters.record("batch_norm", graph, || self.affine.apply(input, normalise))
    }
}

/// Normalises each sample of `[batch, channels, ..]` within groups of its channels. `<name>.weight` and
/// `<name>.bias` start at 1 and 0.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupNorm {
    affine: ChannelAffine,
    groups: usize,
}

impl GroupNorm {
    /// An `f32` layer with an `eps` of 1e-5. `groups` has to divide `channels`.
    #[track_caller]
    pub fn new(name: impl AsRef<str>, groups: usize, channels: usize) -> Self {
        Self { affine: ChannelAffine::new(name.as_ref(), channels), groups }
    }
}

impl Layer for GroupNorm {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let groups = self.groups;
        let channels = self.affine.channels;
        let normalise = |x: Tensor<'g>| {
            if groups == 0 || !channels.is_multiple_of(groups) {
                return Err(Mistake::argument(format!("{groups} groups do not divide {channels} channels")));
            }
            Ok(x.reshape((x.size(0), groups, channels / groups * x.size(2)))
                .layer_norm(self.affine.eps)
                .reshape(x.shape()))
        };
        self.affine.parameters.record("group_norm", input.graph(), || self.affine.apply(input, normalise))
    }
}
