//! Pooling over one or two axes, composed from views and gathers.
//!
//! The backward pass has a custom rule, in which each input element gathers from the windows that cover it. That fuses
//! like any elementwise op, whereas differentiating the forward gathers would need a scatter-add.

use crate::base::{DType, Dims, shape};
use crate::graph::{Graph, Mistake, Recorded, Tensor, per_axis};

/// A pooling's settings as the user gave them, not yet validated.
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
    /// Whether an average counts the padding: PyTorch's `count_include_pad`.
    pub counts_padding: bool,
}

/// The windows along one axis. Element `k` of window `w` is at `w * stride + k * dilation - padding`.
#[derive(Clone, Copy)]
struct PoolAxis {
    size: usize,
    windows: usize,
    kernel_size: usize,
    stride: i64,
    padding: i64,
    dilation: i64,
}

impl PoolAxis {
    /// The size of the dilated kernel.
    fn span(self) -> i64 {
        (self.kernel_size as i64 - 1) * self.dilation + 1
    }

    /// Whether the windows are adjacent and do not overlap, so that views replace the gathers.
    fn is_tiled(self) -> bool {
        self.padding == 0
            && self.dilation == 1
            && self.stride == self.kernel_size as i64
            && self.windows * self.kernel_size <= self.size
    }

    /// The input position of each element of each window, as `[kernel_size, windows]`.
    fn positions(self, graph: &Graph) -> Tensor<'_> {
        graph.arange(self.windows) * self.stride + graph.arange(self.kernel_size).unsqueeze(1) * self.dilation
            - self.padding
    }

    /// Turns `axis` of `x` into `[windows, kernel_size]`. Elements outside `x` get the value `fill`.
    fn unfold(self, x: Tensor<'_>, axis: usize, fill: f64) -> Recorded<Tensor<'_>> {
        if self.is_tiled() {
            return Ok(x
                .narrow(axis, 0, self.windows * self.kernel_size)
                .unflatten(axis, (self.windows, self.kernel_size)));
        }
        let positions = self.positions(x.graph()).t().flatten(0);
        let is_inside = append_axes(positions.ge(0) & positions.lt(self.size as i64), x.ndim() - axis - 1);
        Ok(is_inside
            .if_else(x.gather_unchecked(axis, positions)?, fill)
            .unflatten(axis, (self.windows, self.kernel_size)))
    }

    /// The most windows that can cover one input position.
    fn max_overlap(self) -> usize {
        (self.span() as usize).div_ceil(self.stride as usize)
    }

    /// Turns `axis` of `x`, which has one element per window, into `[max_overlap, size]`: for each input position, the
    /// elements of the windows that may cover it.
    fn gather_covering(self, x: Tensor<'_>, axis: usize) -> Recorded<Tensor<'_>> {
        let per_position = if self.is_tiled() && self.windows * self.kernel_size == self.size {
            let mut repeated = x.unsqueeze(axis + 1).dims()?;
            repeated[axis + 1] = self.kernel_size;
            x.unsqueeze(axis + 1).expand_to(&repeated)?
        } else {
            x.gather_unchecked(axis, self.covering_windows(x.graph()).0.flatten(0))?
        };
        let dims = x.dims()?;
        per_position.reshape_to(&[&dims[..axis], &[self.max_overlap(), self.size], &dims[axis + 1..]].concat())
    }

    /// The candidate windows of each input position, as three `[max_overlap, size]` tensors: the window, the index of
    /// the position within its kernel, and whether the window really covers the position.
    fn covering_windows<'g>(self, graph: &'g Graph) -> (Tensor<'g>, Tensor<'g>, Tensor<'g>) {
        if self.is_tiled() && self.windows * self.kernel_size == self.size {
            let each = |x: Tensor<'g>| x.broadcast_to((self.windows, self.kernel_size)).reshape((1, self.size));
            let covers = graph.full(DType::Bool, (1, self.size), 1);
            return (each(graph.arange(self.windows).unsqueeze(1)), each(graph.arange(self.kernel_size)), covers);
        }
        let padded = graph.arange(self.size) + self.padding;
        let back = graph.arange(self.max_overlap()).unsqueeze(1);
        let window = padded.floor_divide(self.stride) - back;
        let offset = padded % self.stride + back * self.stride;
        let covers =
            window.ge(0) & window.lt(self.windows as i64) & offset.lt(self.span()) & (offset % self.dilation).eq(0);
        (window, offset.floor_divide(self.dilation), covers)
    }
}

/// Adds `count` last axes of size 1.
fn append_axes(x: Tensor<'_>, count: usize) -> Tensor<'_> {
    (0..count).fold(x, |x, _| x.unsqueeze(-1))
}

/// Unfolds `[planes, height, width]` into `[kernel elements, planes, output height, output width]`.
fn unfold_2d([height, width]: [PoolAxis; 2], x: Tensor<'_>, fill: f64) -> Recorded<Tensor<'_>> {
    let all = width.unfold(height.unfold(x, 1, fill)?, 3, fill)?.permute([2, 4, 0, 1, 3]);
    all.reshape_to(&[height.kernel_size * width.kernel_size, x.size(0), height.windows, width.windows])
}

/// Gives each input element the sum of `gradient` over the windows that cover it. For max pooling, only the windows
/// whose `argmax` is that element count.
fn pool_backward<'g>([height, width]: [PoolAxis; 2], gradient: Tensor<'g>, argmax: Option<Tensor<'g>>) -> Tensor<'g> {
    let graph = gradient.graph();
    graph.call("pool", || {
        let covering =
            |x: Tensor<'g>| Ok(height.gather_covering(width.gather_covering(x, 2)?, 1)?.permute([1, 3, 0, 2, 4]));
        let (_, row, in_row) = height.covering_windows(graph);
        let (_, column, in_column) = width.covering_windows(graph);
        let vertical = |x: Tensor<'g>| x.reshape((height.max_overlap(), 1, 1, height.size, 1));
        let horizontal = |x: Tensor<'g>| x.reshape((width.max_overlap(), 1, 1, width.size));
        let mut covers = vertical(in_row) & horizontal(in_column);
        if let Some(argmax) = argmax {
            let kernel_index = (vertical(row) * width.kernel_size as i64 + horizontal(column)).cast(argmax.dtype());
            covers = covers & covering(argmax)?.eq(kernel_index);
        }
        Ok(covers.if_else(covering(gradient)?, 0).sum([0, 1]))
    })
}

impl Pooling {
    pub fn new(rank: usize, kernel: Vec<i64>, stride: Vec<i64>, padding: Vec<i64>) -> Self {
        Self { rank, kernel, stride, padding, dilation: vec![1], ceil_mode: false, counts_padding: true }
    }

    /// Validates the settings, and runs `pool` on `x` reshaped to `[planes, height, width]`.
    fn apply<'g>(
        &self,
        x: Tensor<'g>,
        pool: impl FnOnce([PoolAxis; 2], Tensor<'g>) -> Recorded<Tensor<'g>>,
    ) -> Recorded<Tensor<'g>> {
        let dims = x.expect_float()?.dims()?;
        let rank = self.rank;
        let Some((leading, spatial)) = dims.len().checked_sub(rank).map(|leading| dims.split_at(leading)) else {
            return Err(Mistake::shape(format!("at least {rank} axes"), &dims));
        };
        let kernel = per_axis("kernel", &self.kernel, rank, 1)?;
        let stride = per_axis("stride", &self.stride, rank, 1)?;
        let padding = per_axis("padding", &self.padding, rank, 0)?;
        let dilation = per_axis("dilation", &self.dilation, rank, 1)?;
        let sizes = [if rank == 2 { spatial[0] } else { 1 }, spatial[rank - 1]];
        let axis = |i: usize| {
            if 2 * padding[i] > kernel[i] {
                return Err(Mistake::argument(format!(
                    "the padding {} is more than half of the kernel {}",
                    padding[i], kernel[i]
                )));
            }
            let padded_size = sizes[i] + 2 * padding[i] + if self.ceil_mode { stride[i] - 1 } else { 0 };
            let Some(last_start) = padded_size.checked_sub((kernel[i] - 1) * dilation[i] + 1).filter(|_| sizes[i] > 0)
            else {
                return Err(Mistake::shape(format!("room for a kernel of {:?}", &kernel[2 - rank..]), &dims)
                    .advise("add padding, or use a smaller kernel"));
            };
            // No window starts past the input.
            let windows = (last_start / stride[i] + 1).min((sizes[i] + padding[i]).div_ceil(stride[i]));
            let [stride, padding, dilation] = [stride, padding, dilation].map(|setting| setting[i] as i64);
            Ok(PoolAxis { size: sizes[i], windows, kernel_size: kernel[i], stride, padding, dilation })
        };
        let axes = [axis(0)?, axis(1)?];
        let pooled = pool(axes, x.reshape_to(&[shape::count(leading), sizes[0], sizes[1]])?)?;
        pooled.reshape_to(&[leading, &axes.map(|axis| axis.windows)[2 - rank..]].concat())
    }

    pub fn max<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |axes, x| {
            let all = unfold_2d(axes, x, f64::NEG_INFINITY)?;
            let argmax = all.argmax(0).cast(if all.size(0) <= 256 { DType::U8 } else { DType::I64 });
            Ok(all.amax(0).with_grad([x, argmax], move |gradient, [_, argmax], _| {
                [pool_backward(axes, gradient, Some(argmax)), argmax]
            }))
        })
    }

    pub fn mean<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |axes, x| {
            x.widened(|x| {
                let [height, width] = axes.map(|axis| {
                    let positions = axis.positions(x.graph());
                    let margin = if self.counts_padding { axis.padding } else { 0 };
                    (positions.ge(-margin) & positions.lt(axis.size as i64 + margin)).sum(0)
                });
                let sums = unfold_2d(axes, x, 0.0)?
                    .sum(0)
                    .with_grad([x], move |gradient, _, _| [pool_backward(axes, gradient, None)]);
                Ok(sums / (height.unsqueeze(1) * width).cast(x.dtype()))
            })
        })
    }
}

macro_rules! pools {
    ($($rank:literal $axes:literal $max:ident $max_layer:literal $mean:ident $mean_layer:literal;)*) => {$(
        #[doc = concat!("The maximum of each window over the ", $axes, ".")]
        /// The first of equal maxima gets the gradient.
        ///
        /// Each setting is one number, or one for each axis.
        #[doc = concat!("The layer `nn::", $max_layer, "` has more.")]
        #[track_caller]
        pub fn $max(self, kernel: impl Dims, stride: impl Dims, padding: impl Dims) -> Self {
            let settings = Pooling::new($rank, kernel.to_vec_i64(), stride.to_vec_i64(), padding.to_vec_i64());
            self.graph().call(stringify!($max), || settings.max(self))
        }

        #[doc = concat!("The mean of each window over the ", $axes, ". Padding counts as zeros.")]
        ///
        /// Each setting is one number, or one for each axis.
        #[doc = concat!("The layer `nn::", $mean_layer, "` has more.")]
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
