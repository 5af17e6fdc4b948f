//! Pooling over one or two axes, composed from views and lookups.
//!
//! The gradient has a rule of its own, in which each element looks up the windows that hold it. It then fuses
//! like any map, where the gradient of the lookups would scatter.

use crate::base::{DType, Dims, shape};
use crate::graph::{Graph, Mistake, Recorded, Tensor, per_axis};

/// What a user may set, as it was given.
#[derive(Clone, Debug)]
pub(crate) struct Pooling {
    /// 1 or 2.
    pub rank: usize,
    pub kernel: Vec<i64>,
    pub stride: Vec<i64>,
    pub padding: Vec<i64>,
    pub dilation: Vec<i64>,
    /// Whether a last window may reach past the padding.
    pub ceil_mode: bool,
    /// Whether a mean counts the padding.
    pub counts_padding: bool,
}

/// The windows along one axis. Tap `t` of window `w` is at `w * stride + t * dilation - padding`.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    windows: usize,
    taps: usize,
    stride: i64,
    padding: i64,
    dilation: i64,
}

impl Axis {
    fn span(self) -> i64 {
        (self.taps as i64 - 1) * self.dilation + 1
    }

    /// Whether the windows lie side by side, so that views can do all.
    fn is_tiled(self) -> bool {
        self.padding == 0
            && self.dilation == 1
            && self.stride == self.taps as i64
            && self.windows * self.taps <= self.size
    }

    /// The position of each tap of each window, as `[taps, windows]`.
    fn positions(self, graph: &Graph) -> Tensor<'_> {
        graph.arange(self.windows) * self.stride + graph.arange(self.taps).unsqueeze(1) * self.dilation - self.padding
    }

    /// Turns axis `at` of `x` into `[windows, taps]`. A tap outside `x` gives `outside`.
    fn unfold(self, x: Tensor<'_>, at: usize, outside: f64) -> Recorded<Tensor<'_>> {
        if self.is_tiled() {
            return Ok(x.narrow(at, 0, self.windows * self.taps).unflatten(at, (self.windows, self.taps)));
        }
        let positions = self.positions(x.graph()).t().flatten(0);
        let is_inside = aligned(positions.ge(0) & positions.lt(self.size as i64), x.ndim() - at - 1);
        Ok(is_inside.if_else(x.pick(at, positions)?, outside).unflatten(at, (self.windows, self.taps)))
    }

    /// How many windows may hold one position.
    fn overlap(self) -> usize {
        (self.span() as usize).div_ceil(self.stride as usize)
    }

    /// Turns axis `at` of `x` from windows into `[overlap, size]`: the windows that may hold each position.
    fn spread(self, x: Tensor<'_>, at: usize) -> Recorded<Tensor<'_>> {
        let spread = if self.is_tiled() && self.windows * self.taps == self.size {
            let mut repeated = x.unsqueeze(at + 1).dims()?;
            repeated[at + 1] = self.taps;
            x.unsqueeze(at + 1).expand_to(&repeated)?
        } else {
            x.pick(at, self.holders(x.graph()).0.flatten(0))?
        };
        let dims = x.dims()?;
        spread.reshape_to(&[&dims[..at], &[self.overlap(), self.size], &dims[at + 1..]].concat())
    }

    /// For `[overlap, size]`: a window, the tap by which it holds the position, and whether it really does.
    fn holders<'g>(self, graph: &'g Graph) -> (Tensor<'g>, Tensor<'g>, Tensor<'g>) {
        if self.is_tiled() && self.windows * self.taps == self.size {
            let each = |x: Tensor<'g>| x.broadcast_to((self.windows, self.taps)).reshape((1, self.size));
            let holds = graph.full(DType::Bool, (1, self.size), 1);
            return (each(graph.arange(self.windows).unsqueeze(1)), each(graph.arange(self.taps)), holds);
        }
        let padded = graph.arange(self.size) + self.padding;
        let back = graph.arange(self.overlap()).unsqueeze(1);
        let window = padded.floor_divide(self.stride) - back;
        let offset = padded % self.stride + back * self.stride;
        let holds =
            window.ge(0) & window.lt(self.windows as i64) & offset.lt(self.span()) & (offset % self.dilation).eq(0);
        (window, offset.floor_divide(self.dilation), holds)
    }
}

/// Adds `count` last axes of size 1.
fn aligned(x: Tensor<'_>, count: usize) -> Tensor<'_> {
    (0..count).fold(x, |x, _| x.unsqueeze(-1))
}

/// `[taps, planes, height, width]` from `[planes, height, width]`.
fn windows([down, across]: [Axis; 2], x: Tensor<'_>, outside: f64) -> Recorded<Tensor<'_>> {
    let all = across.unfold(down.unfold(x, 1, outside)?, 3, outside)?.permute([2, 4, 0, 1, 3]);
    all.reshape_to(&[down.taps * across.taps, x.size(0), down.windows, across.windows])
}

/// Gives each element the sum of `gradient` over the windows that hold it, or only over those that have `chosen` its tap.
fn fold<'g>([down, across]: [Axis; 2], gradient: Tensor<'g>, chosen: Option<Tensor<'g>>) -> Tensor<'g> {
    let graph = gradient.graph();
    graph.call("pool", || {
        let spread = |x: Tensor<'g>| Ok(down.spread(across.spread(x, 2)?, 1)?.permute([1, 3, 0, 2, 4]));
        let (_, row, in_row) = down.holders(graph);
        let (_, column, in_column) = across.holders(graph);
        let vertical = |x: Tensor<'g>| x.reshape((down.overlap(), 1, 1, down.size, 1));
        let horizontal = |x: Tensor<'g>| x.reshape((across.overlap(), 1, 1, across.size));
        let mut holds = vertical(in_row) & horizontal(in_column);
        if let Some(chosen) = chosen {
            let tap = (vertical(row) * across.taps as i64 + horizontal(column)).cast(chosen.dtype());
            holds = holds & spread(chosen)?.eq(tap);
        }
        Ok(holds.if_else(spread(gradient)?, 0).sum([0, 1]))
    })
}

impl Pooling {
    pub fn new(rank: usize, kernel: Vec<i64>, stride: Vec<i64>, padding: Vec<i64>) -> Self {
        Self { rank, kernel, stride, padding, dilation: vec![1], ceil_mode: false, counts_padding: true }
    }

    /// Runs `pool` on the planes of `x`.
    fn apply<'g>(
        &self,
        x: Tensor<'g>,
        pool: impl FnOnce([Axis; 2], Tensor<'g>) -> Recorded<Tensor<'g>>,
    ) -> Recorded<Tensor<'g>> {
        let dims = x.expect_float()?.dims()?;
        let rank = self.rank;
        let Some((leading, own)) = dims.len().checked_sub(rank).map(|leading| dims.split_at(leading)) else {
            return Err(Mistake::shape(format!("at least {rank} axes"), &dims));
        };
        let kernel = per_axis("kernel", &self.kernel, rank, 1)?;
        let stride = per_axis("stride", &self.stride, rank, 1)?;
        let padding = per_axis("padding", &self.padding, rank, 0)?;
        let dilation = per_axis("dilation", &self.dilation, rank, 1)?;
        let sizes = [if rank == 2 { own[0] } else { 1 }, own[rank - 1]];
        let axis = |i: usize| {
            if 2 * padding[i] > kernel[i] {
                return Err(Mistake::argument(format!(
                    "the padding {} is more than half of the kernel {}",
                    padding[i], kernel[i]
                )));
            }
            let reach = sizes[i] + 2 * padding[i] + if self.ceil_mode { stride[i] - 1 } else { 0 };
            let Some(room) = reach.checked_sub((kernel[i] - 1) * dilation[i] + 1).filter(|_| sizes[i] > 0) else {
                return Err(Mistake::shape(format!("room for a kernel of {:?}", &kernel[2 - rank..]), &dims)
                    .advise("add padding, or use a smaller kernel"));
            };
            // No window starts past the input.
            let windows = (room / stride[i] + 1).min((sizes[i] + padding[i]).div_ceil(stride[i]));
            let [stride, padding, dilation] = [stride, padding, dilation].map(|setting| setting[i] as i64);
            Ok(Axis { size: sizes[i], windows, taps: kernel[i], stride, padding, dilation })
        };
        let axes = [axis(0)?, axis(1)?];
        let pooled = pool(axes, x.reshape_to(&[shape::count(leading), sizes[0], sizes[1]])?)?;
        pooled.reshape_to(&[leading, &axes.map(|axis| axis.windows)[2 - rank..]].concat())
    }

    pub fn max<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |axes, x| {
            let all = windows(axes, x, f64::NEG_INFINITY)?;
            let chosen = all.argmax(0).cast(if all.size(0) <= 256 { DType::U8 } else { DType::I64 });
            Ok(all
                .amax(0)
                .with_grad([x, chosen], move |gradient, [_, chosen], _| [fold(axes, gradient, Some(chosen)), chosen]))
        })
    }

    pub fn mean<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |axes, x| {
            x.widened(|x| {
                let [down, across] = axes.map(|axis| {
                    let positions = axis.positions(x.graph());
                    let margin = if self.counts_padding { axis.padding } else { 0 };
                    (positions.ge(-margin) & positions.lt(axis.size as i64 + margin)).sum(0)
                });
                let sums =
                    windows(axes, x, 0.0)?.sum(0).with_grad([x], move |gradient, _, _| [fold(axes, gradient, None)]);
                Ok(sums / (down.unsqueeze(1) * across).cast(x.dtype()))
            })
        })
    }
}

macro_rules! pools {
    ($($rank:literal $axes:literal $max:ident $max_layer:literal $mean:ident $mean_layer:literal;)*) => {$(
        #[doc = concat!("The maximum of each window over the ", $axes, ". The first of equal maxima gets the gradient.")]
        ///
        #[doc = concat!("Each setting is one number, or one for each axis. The layer `nn::", $max_layer, "` has more.")]
        #[track_caller]
        pub fn $max(self, kernel: impl Dims, stride: impl Dims, padding: impl Dims) -> Self {
            let settings = Pooling::new($rank, kernel.to_vec_i64(), stride.to_vec_i64(), padding.to_vec_i64());
            self.graph().call(stringify!($max), || settings.max(self))
        }

        #[doc = concat!("The mean of each window over the ", $axes, ". Padding counts as zeros.")]
        ///
        #[doc = concat!("Each setting is one number, or one for each axis. The layer `nn::", $mean_layer, "` has more.")]
        #[track_caller]
        pub fn $mean(self, kernel: impl Dims, stride: impl Dims, padding: impl Dims) -> Self {
            let settings = Pooling::new($rank, kernel.to_vec_i64(), stride.to_vec_i64(), padding.to_vec_i64());
            self.graph().call(stringify!($mean), || settings.mean(self))
        }
    )*};
}

impl Tensor<'_> {
    pools! {
        1 "last axis" max_pool1d "MaxPool1d" avg_pool1d "AvgPool1d";
        2 "last two axes" max_pool2d "MaxPool2d" avg_pool2d "AvgPool2d";
    }
}
