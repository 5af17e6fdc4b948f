//! Pooling over one to three axes, composed from views and gathers.
//!
//! The backward pass has a custom rule, in which each input element gathers from the windows that cover it. That fuses
//! like any elementwise op, whereas differentiating the forward gathers would need a scatter-add.

use crate::base::{DType, Dims, gcd, shape};
use crate::graph::{Graph, Mistake, Recorded, Tensor, Term, per_axis};

/// A pooling's settings as the user gave them, not yet validated.
#[derive(Clone, Debug)]
pub(crate) struct Pooling {
    /// The number of pooled axes.
    pub rank: usize,
    pub kernel: Vec<i64>,
    pub stride: Vec<i64>,
    pub padding: Vec<i64>,
    pub dilation: Vec<i64>,
    /// Whether a last window may reach past the padding.
    pub ceil_mode: bool,
    /// Whether an average counts the padding: PyTorch's `count_include_pad`.
    pub counts_padding: bool,
    /// What an average divides by, in place of the size of the window.
    pub divisor: Option<i64>,
    /// The sizes of the result, for an adaptive pool. They take the place of the settings of the windows.
    pub output_size: Option<Vec<i64>>,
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
    /// Whether window `w` instead has the elements that overlap part `w` of the axis, cut into `windows` equal parts.
    /// The kernel's size is then that of the longest window.
    is_uneven: bool,
}

/// Two rulers of one length have `count` and `parts` divisions. The most of the first kind that overlap one of the second.
fn most_overlapping(count: usize, parts: usize) -> usize {
    (count + parts - gcd(count, parts)).div_ceil(parts)
}

impl PoolAxis {
    fn adaptive(size: usize, windows: usize) -> Self {
        let kernel_size = most_overlapping(size, windows);
        let is_uneven = !size.is_multiple_of(windows);
        Self { size, windows, kernel_size, stride: kernel_size as i64, padding: 0, dilation: 1, is_uneven }
    }

    /// The size of the dilated kernel.
    fn span(self) -> i64 {
        (self.kernel_size as i64 - 1) * self.dilation + 1
    }

    /// Whether the windows are adjacent and do not overlap, so that views replace the gathers.
    fn is_tiled(self) -> bool {
        !self.is_uneven
            && self.padding == 0
            && self.dilation == 1
            && self.stride == self.kernel_size as i64
            && self.windows * self.kernel_size <= self.size
    }

    /// Whether each input position is in exactly one window, so that views replace the gathers of the backward pass.
    fn is_partition(self) -> bool {
        self.is_tiled() && self.windows * self.kernel_size == self.size
    }

    /// The input position of each element of each window, as `[kernel_size, windows]`.
    fn positions(self, graph: &Graph) -> Tensor<'_> {
        let window = graph.arange(self.windows);
        let element = graph.arange(self.kernel_size).unsqueeze(1);
        if self.is_uneven {
            let [size, windows] = [self.size, self.windows].map(|count| count as i64);
            let position = (window * size).floor_divide(windows) + element;
            return (position * windows).lt((window + 1) * size).if_else(position, size);
        }
        window * self.stride + element * self.dilation - self.padding
    }

    /// Turns `axis` of `x` into the elements of one window after another. Those outside `x` get the value `fill`.
    fn unfold<'g>(self, x: Tensor<'g>, axis: usize, fill: Term<'g>) -> Recorded<Tensor<'g>> {
        if self.is_tiled() {
            return Ok(x.narrow(axis, 0, self.windows * self.kernel_size));
        }
        let positions = self.positions(x.graph()).t().flatten(0);
        let is_inside = append_axes(positions.ge(0) & positions.lt(self.size as i64), x.ndim() - axis - 1);
        Ok(is_inside.if_else(x.gather_unchecked(axis, positions)?, fill))
    }

    /// The most windows that can cover one input position.
    fn max_overlap(self) -> usize {
        if self.is_uneven {
            return most_overlapping(self.windows, self.size);
        }
        (self.span() as usize).div_ceil(self.stride as usize)
    }

    /// The candidate windows of each input position, as three `[max_overlap, size]` tensors: the window, the index of
    /// the position within its kernel, and whether the window really covers the position.
    fn covering_windows<'g>(self, graph: &'g Graph) -> (Tensor<'g>, Tensor<'g>, Tensor<'g>) {
        if self.is_partition() {
            let each = |x: Tensor<'g>| x.broadcast_to((self.windows, self.kernel_size)).reshape((1, self.size));
            let covers = graph.full(DType::Bool, (1, self.size), 1);
            return (each(graph.arange(self.windows).unsqueeze(1)), each(graph.arange(self.kernel_size)), covers);
        }
        let padded = graph.arange(self.size) + self.padding;
        let back = graph.arange(self.max_overlap()).unsqueeze(1);
        if self.is_uneven {
            let [size, windows] = [self.size, self.windows].map(|count| count as i64);
            let window = (padded * windows).floor_divide(size) + back;
            return (
                window,
                padded - (window * size).floor_divide(windows),
                (window * size).lt((padded + 1) * windows),
            );
        }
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

/// `[planes, a, b, a, b, ..]`, with two axes for each of `axes`.
fn paired(planes: usize, axes: &[PoolAxis], pair: fn(PoolAxis) -> [usize; 2]) -> Vec<usize> {
    [planes].into_iter().chain(axes.iter().flat_map(|&axis| pair(axis))).collect()
}

/// Moves one axis of each pair in front of the planes: the first if `which` is 0, and the second if it is 1.
fn moved_to_front(x: Tensor<'_>, which: usize) -> Tensor<'_> {
    let each = |which: usize| (1 + which..x.ndim()).step_by(2);
    x.permute(Vec::from_iter(each(which).chain([0]).chain(each(1 - which))))
}

/// `[planes, windows..]`.
fn pooled_shape(planes: usize, axes: &[PoolAxis]) -> Vec<usize> {
    [planes].into_iter().chain(axes.iter().map(|axis| axis.windows)).collect()
}

/// Unfolds `[planes, ..]`, and gives the axis that lists the elements of a window. The others are the planes and the windows.
fn unfold_all<'g>(axes: &[PoolAxis], mut x: Tensor<'g>, fill: Term<'g>) -> Recorded<(Tensor<'g>, usize)> {
    let planes = x.size(0);
    for (number, axis) in (1..).zip(axes) {
        x = axis.unfold(x, number, fill)?;
    }
    let x = x.reshape_to(&paired(planes, axes, |axis| [axis.windows, axis.kernel_size]))?;
    let mut shape = pooled_shape(planes, axes);
    // A plane's only window is a row, which is read in order.
    let along = usize::from(shape::count(&shape[1..]) == 1);
    shape.insert(along, axes.iter().map(|axis| axis.kernel_size).product());
    Ok((if along == 1 { x } else { moved_to_front(x, 1) }.reshape_to(&shape)?, along))
}

/// Turns `[planes, windows..]` into `[max_overlap.., planes, size..]`: for each input position, the elements of the
/// windows that may cover it.
fn gather_covering<'g>(axes: &[PoolAxis], mut x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let planes = x.size(0);
    for (number, axis) in (1..).zip(axes).filter(|(_, axis)| !axis.is_partition()) {
        x = x.gather_unchecked(number, axis.covering_windows(x.graph()).0.flatten(0))?;
    }
    let gathered =
        |axis: PoolAxis| if axis.is_partition() { [axis.windows, 1] } else { [axis.max_overlap(), axis.size] };
    let repeated = |axis: PoolAxis| match axis.is_partition() {
        true => [axis.windows, axis.kernel_size],
        false => [axis.max_overlap(), axis.size],
    };
    let x = x.reshape_to(&paired(planes, axes, gathered))?.expand_to(&paired(planes, axes, repeated))?;
    Ok(moved_to_front(x.reshape_to(&paired(planes, axes, |axis| [axis.max_overlap(), axis.size]))?, 0))
}

/// Gives each input element the sum of `gradient` over the windows that cover it. For max pooling, only the windows
/// whose `argmax` is that element count.
fn pool_backward<'g>(axes: &[PoolAxis], gradient: Tensor<'g>, argmax: Option<Tensor<'g>>) -> Tensor<'g> {
    let graph = gradient.graph();
    let rank = axes.len();
    graph.call("pool", || {
        let along = |number: usize| {
            let mut shape = vec![1; 2 * rank + 1];
            shape[number] = axes[number].max_overlap();
            shape[rank + 1 + number] = axes[number].size;
            let (_, element, covers) = axes[number].covering_windows(graph);
            (element.reshape(&shape[..]), covers.reshape(shape))
        };
        let (mut kernel_index, mut covers) = along(0);
        for (number, axis) in axes.iter().enumerate().skip(1) {
            let (element, covers_axis) = along(number);
            kernel_index = kernel_index * axis.kernel_size as i64 + element;
            covers = covers & covers_axis;
        }
        if let Some(argmax) = argmax {
            // One small table then says which maximum, if any, each window must have.
            let none: usize = axes.iter().map(|axis| axis.kernel_size).product();
            covers = gather_covering(axes, argmax)?.eq(covers.if_else(kernel_index, none as i64).cast(argmax.dtype()));
        }
        Ok(covers.if_else(gather_covering(axes, gradient)?, 0).sum(Vec::from_iter(0..rank)))
    })
}

/// Pools `[planes, ..]`.
type PoolFn = for<'g> fn(&Pooling, Vec<PoolAxis>, Tensor<'g>) -> Recorded<Tensor<'g>>;

impl Pooling {
    pub fn new(rank: usize, kernel: Vec<i64>, stride: Vec<i64>, padding: Vec<i64>) -> Self {
        Self {
            rank,
            kernel,
            stride,
            padding,
            dilation: vec![1],
            ceil_mode: false,
            counts_padding: true,
            divisor: None,
            output_size: None,
        }
    }

    pub fn adaptive(rank: usize, output_size: Vec<i64>) -> Self {
        Self { output_size: Some(output_size), ..Self::new(rank, Vec::new(), Vec::new(), Vec::new()) }
    }

    /// The windows along the last axes of `dims`, if the settings are valid.
    fn sliding_axes(&self, dims: &[usize]) -> Recorded<Vec<PoolAxis>> {
        let rank = self.rank;
        let kernel = per_axis("kernel", &self.kernel, rank, 1)?;
        let stride = per_axis("stride", &self.stride, rank, 1)?;
        let padding = per_axis("padding", &self.padding, rank, 0)?;
        let dilation = per_axis("dilation", &self.dilation, rank, 1)?;
        let axis = |(i, &size): (usize, &usize)| {
            if 2 * padding[i] > kernel[i] {
                return Err(Mistake::argument(format!(
                    "the padding {} is more than half of the kernel {}",
                    padding[i], kernel[i]
                )));
            }
            let padded_size = size + 2 * padding[i] + if self.ceil_mode { stride[i] - 1 } else { 0 };
            let Some(last_start) = padded_size.checked_sub((kernel[i] - 1) * dilation[i] + 1).filter(|_| size > 0)
            else {
                return Err(Mistake::shape(format!("room for a kernel of {kernel:?}"), dims)
                    .advise("add padding, or use a smaller kernel"));
            };
            // No window starts past the input.
            let windows = (last_start / stride[i] + 1).min((size + padding[i]).div_ceil(stride[i]));
            let [stride, padding, dilation] = [&stride, &padding, &dilation].map(|setting| setting[i] as i64);
            Ok(PoolAxis { size, windows, kernel_size: kernel[i], stride, padding, dilation, is_uneven: false })
        };
        dims[dims.len() - rank..].iter().enumerate().map(axis).collect()
    }

    /// Validates the settings, and runs `pool` on `x` reshaped to `[planes, ..]`.
    fn apply<'g>(&self, x: Tensor<'g>, pool: PoolFn) -> Recorded<Tensor<'g>> {
        let dims = x.expect_float()?.dims()?;
        let rank = self.rank;
        let Some((leading, spatial)) = dims.len().checked_sub(rank).map(|leading| dims.split_at(leading)) else {
            return Err(Mistake::shape(format!("at least {rank} axes"), &dims));
        };
        let axes = match &self.output_size {
            None => self.sliding_axes(&dims)?,
            Some(_) if spatial.contains(&0) => return Err(Mistake::shape("pooled axes that are not empty", &dims)),
            Some(sizes) => {
                let sizes = per_axis("output size", sizes, rank, 1)?;
                spatial.iter().zip(sizes).map(|(&size, windows)| PoolAxis::adaptive(size, windows)).collect()
            }
        };
        let shape = [leading, &pooled_shape(0, &axes)[1..]].concat();
        pool(self, axes, x.reshape_to(&[&[shape::count(leading)], spatial].concat())?)?.reshape_to(&shape)
    }

    pub fn max<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |_, axes, x| {
            let (all, along) = unfold_all(&axes, x, Term::of(f64::NEG_INFINITY))?;
            let argmax = match all.size(along) {
                // As floats, the positions take half the registers that `i64` would.
                size @ ..=255 => {
                    let is_maximum = all.eq(all.amax_keepdim(along)) | all.isnan();
                    is_maximum.if_else(all.positions(along)?.cast(DType::F32), size as f64).amin(along).cast(DType::U8)
                }
                _ => all.argmax(along),
            };
            Ok(all.amax(along).with_grad([x, argmax], move |gradient, [_, argmax], _| {
                [pool_backward(&axes, gradient, Some(argmax)), argmax]
            }))
        })
    }

    /// The row-major position, among the pooled axes, of each window's first maximum: PyTorch's `return_indices`.
    pub fn argmax<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |_, axes, x| {
            let dims = x.dims()?;
            let count = shape::count(&dims[1..]);
            let last = count as i64 - 1;
            let positions = x.graph().arange(count).reshape_to(&dims[1..])?.expand_to(&dims)?;
            let (positions, _) = unfold_all(&axes, positions, Term::of(last))?;
            let (all, along) = unfold_all(&axes, x, Term::of(f64::NEG_INFINITY))?;
            Ok((all.eq(all.amax_keepdim(along)) | all.isnan()).if_else(positions, last).amin(along))
        })
    }

    pub fn mean<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.apply(x, |settings, axes, x| {
            let graph = x.graph();
            let counted = |axis: &PoolAxis| {
                let positions = axis.positions(graph);
                let margin = if settings.counts_padding { axis.padding } else { 0 };
                (positions.ge(-margin) & positions.lt(axis.size as i64 + margin)).sum(0)
            };
            let divisor = match settings.divisor {
                Some(0) => return Err(Mistake::argument("the divisor is 0")),
                Some(divisor) => graph.full(DType::I64, [], divisor),
                None if axes.iter().all(|axis| axis.is_tiled()) => {
                    graph.full(DType::I64, [], axes.iter().map(|axis| axis.kernel_size as i64).product::<i64>())
                }
                None => axes[1..].iter().fold(counted(&axes[0]), |count, axis| count.unsqueeze(-1) * counted(axis)),
            };
            x.widened(|x| {
                let (all, along) = unfold_all(&axes, x, Term::of(0.0))?;
                let sums = all.sum(along).with_grad([x], move |gradient, _, _| [pool_backward(&axes, gradient, None)]);
                Ok(sums / divisor.cast(x.dtype()))
            })
        })
    }
}

macro_rules! pools {
    ($($rank:literal $axes:literal $max:ident $max_layer:literal $mean:ident $mean_layer:literal $adaptive_max:ident $adaptive_mean:ident;)*) => {$(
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

        #[doc = concat!("The maximum of each window over the ", $axes, ", with windows as for")]
        #[doc = concat!("[`", stringify!($adaptive_mean), "`](Self::", stringify!($adaptive_mean), ").")]
        /// The first of equal maxima gets the gradient.
        #[track_caller]
        pub fn $adaptive_max(self, output_size: impl Dims) -> Self {
            let settings = Pooling::adaptive($rank, output_size.to_vec_i64());
            self.graph().call(stringify!($adaptive_max), || settings.max(self))
        }

        #[doc = concat!("The mean of each window over the ", $axes, ", for a result of `output_size`: one number, or one for each axis.")]
        ///
        /// An axis is cut into that many equal parts, and a window has the elements that overlap one part.
        #[track_caller]
        pub fn $adaptive_mean(self, output_size: impl Dims) -> Self {
            let settings = Pooling::adaptive($rank, output_size.to_vec_i64());
            self.graph().call(stringify!($adaptive_mean), || settings.mean(self))
        }
    )*};
}

impl Tensor<'_> {
    pools! {
        1 "last axis" max_pool1d "MaxPool1d" avg_pool1d "AvgPool1d" adaptive_max_pool1d adaptive_avg_pool1d;
        2 "last two axes" max_pool2d "MaxPool2d" avg_pool2d "AvgPool2d" adaptive_max_pool2d adaptive_avg_pool2d;
        3 "last three axes" max_pool3d "MaxPool3d" avg_pool3d "AvgPool3d" adaptive_max_pool3d adaptive_avg_pool3d;
    }
}
