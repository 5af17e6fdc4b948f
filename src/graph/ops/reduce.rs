//! Reductions.

use crate::base::{DType, Dim, Dims, Shape, shape};
use crate::graph::{Mistake, Moments, Op, Recorded, Reduce, Tensor};

/// The fewest elements of a row that keep a warp busy.
const LONG_ROW: usize = 32;
const MAX_UNROLLED_FACTORS: usize = 8;

/// Defines the three forms of a reduction from a function that keeps the reduced axes.
macro_rules! reductions {
    ($($(#[$doc:meta])* $plain:ident $keepdim:ident $all:ident = $body:expr;)*) => {$(
        $(#[$doc])*
        ///
        /// It is taken over `axes`, which are removed.
        #[track_caller]
        pub fn $plain(self, axes: impl Dims) -> Self {
            self.graph().call(stringify!($plain), || self.reduce_and_squeeze(&self.distinct_axes(axes)?, $body))
        }

        #[doc = concat!("[`", stringify!($plain), "`](Self::", stringify!($plain), "), keeping each axis with size 1.")]
        #[track_caller]
        pub fn $keepdim(self, axes: impl Dims) -> Self {
            let body: KeepdimFn<'g> = $body;
            self.graph().call(stringify!($plain), || body(self, &self.distinct_axes(axes)?))
        }

        #[doc = concat!("[`", stringify!($plain), "`](Self::", stringify!($plain), ") over every axis.")]
        #[track_caller]
        pub fn $all(self) -> Self {
            let axes: Shape = (0..self.ndim()).collect();
            self.graph().call(stringify!($plain), || self.reduce_and_squeeze(&axes, $body))
        }
    )*};
}

type KeepdimFn<'g> = fn(Tensor<'g>, &[usize]) -> Recorded<Tensor<'g>>;

impl<'g> Tensor<'g> {
    reductions! {
        /// The sum. Integers and booleans give `i64`.
        sum sum_keepdim sum_all = Self::reduce_sum;
        /// The product. Integers and booleans give `i64`. The gradient is right at zeros too.
        prod prod_keepdim prod_all = |x, axes| x.in_accumulator_type(|x| x.reduce_product(axes));
        /// The mean of floats.
        mean mean_keepdim mean_all = |x, axes| x.widened(|x| Ok(x.reduce_sum(axes)? / x.reduced_count(axes)? as f64));
        /// The maximum, or NaN if any element is. Equal maxima share the gradient.
        amax amax_keepdim amax_all = |x, axes| x.min_or_max(Reduce::Max, axes);
        /// The minimum, or NaN if any element is. Equal minima share the gradient.
        amin amin_keepdim amin_all = |x, axes| x.min_or_max(Reduce::Min, axes);
        /// The sample variance, which divides by one less than the count, as in PyTorch.
        var var_keepdim var_all = |x, axes| x.widened(|x| x.variance(axes));
        /// The square root of [`var`](Self::var).
        std std_keepdim std_all = |x, axes| x.widened(|x| {
            // Equal elements have a gradient of 0, as in PyTorch, and not the root's infinite one.
            let variance = x.variance(axes)?;
            Ok(variance.eq(0).if_else(0, variance.eq(0).if_else(1, variance).sqrt()))
        });
        /// `log(sum(exp(x)))` of floats, without overflow.
        logsumexp logsumexp_keepdim logsumexp_all = |x, axes| x.widened(|x| {
            let max = x.detached_max(axes)?;
            let shift = max.isinf().if_else(0, max);
            Ok((x - shift).exp().reduce_sum(axes)?.log() + shift)
        });
        /// Whether any element is non-zero.
        any any_keepdim any_all = |x, axes| Ok(x.cast(DType::Bool).reduce_sum(axes)?.gt(0));
        /// Whether every element is non-zero.
        all all_keepdim all_all = |x, axes| Ok(x.logical_not().reduce_sum(axes)?.eq(0));
    }

    /// The `p`-norm of floats over `axes`, which are removed. `p` may be infinite or negative, and 0 counts the elements
    /// that are not zero. A norm of 0 has a gradient of 0.
    #[track_caller]
    #[doc(alias = "vector_norm")]
    pub fn norm(self, p: f64, axes: impl Dims) -> Self {
        self.graph().call("norm", || {
            let axes = self.distinct_axes(axes)?;
            self.norm_keepdim(p, &axes[..]).reshape_to(&self.shape_without(&axes)?)
        })
    }

    /// [`norm`](Self::norm), keeping each axis with size 1.
    #[track_caller]
    pub fn norm_keepdim(self, p: f64, axes: impl Dims) -> Self {
        self.graph().call("norm", || self.widened(|x| x.vector_norm(p, &x.distinct_axes(axes)?)))
    }

    /// [`norm`](Self::norm) over every axis.
    #[track_caller]
    pub fn norm_all(self, p: f64) -> Self {
        self.norm(p, Vec::from_iter(0..self.ndim()))
    }

    /// The maximum of all elements: PyTorch's `max()`.
    #[track_caller]
    pub fn max_all(self) -> Self {
        self.amax_all()
    }

    /// The minimum of all elements: PyTorch's `min()`.
    #[track_caller]
    pub fn min_all(self) -> Self {
        self.amin_all()
    }

    /// The `i64` position of the first maximum along `axis`, which is removed. NaN counts as largest.
    #[track_caller]
    pub fn argmax(self, axis: impl Dim) -> Self {
        self.graph().call("argmax", || Ok(self.argmax_keepdim(axis).squeeze(axis)))
    }

    /// [`argmax`](Self::argmax), keeping the axis with size 1.
    #[track_caller]
    pub fn argmax_keepdim(self, axis: impl Dim) -> Self {
        self.graph().call("argmax", || self.arg_min_or_max(Reduce::Max, self.axis(axis)?))
    }

    /// The row-major position of the first maximum of all elements.
    #[track_caller]
    pub fn argmax_all(self) -> Self {
        self.graph().call("argmax", || Ok(self.flatten(0).argmax(0)))
    }

    /// The `i64` position of the first minimum along `axis`, which is removed. NaN counts as smallest.
    #[track_caller]
    pub fn argmin(self, axis: impl Dim) -> Self {
        self.graph().call("argmin", || Ok(self.argmin_keepdim(axis).squeeze(axis)))
    }

    /// [`argmin`](Self::argmin), keeping the axis with size 1.
    #[track_caller]
    pub fn argmin_keepdim(self, axis: impl Dim) -> Self {
        self.graph().call("argmin", || self.arg_min_or_max(Reduce::Min, self.axis(axis)?))
    }

    /// The row-major position of the first minimum of all elements.
    #[track_caller]
    pub fn argmin_all(self) -> Self {
        self.graph().call("argmin", || Ok(self.flatten(0).argmin(0)))
    }

    /// Computes `body` in the type that sums of this tensor accumulate in.
    pub(in crate::graph) fn in_accumulator_type(self, body: impl FnOnce(Self) -> Recorded<Self>) -> Recorded<Self> {
        if self.dtype().is_float() { self.widened(body) } else { body(self.cast(DType::I64)) }
    }

    fn reduce_sum(self, axes: &[usize]) -> Recorded<Self> {
        self.in_accumulator_type(|x| x.reduce(Reduce::Sum, axes))
    }

    /// A few factors are multiplied out, which fuses. More are the last element of a running product.
    fn reduce_product(self, axes: &[usize]) -> Recorded<Self> {
        axes.iter().try_fold(self, |x, &axis| match x.size(axis) {
            0 => Ok(x.sum_keepdim(axis) + 1),
            size @ ..=MAX_UNROLLED_FACTORS => {
                Ok((1..size).fold(x.narrow(axis, 0, 1), |all, i| all * x.narrow(axis, i, 1)))
            }
            _ => Ok(x.cumprod(axis).slice(axis, -1..)),
        })
    }

    fn vector_norm(self, p: f64, axes: &[usize]) -> Recorded<Self> {
        // A zero is kept away from powers whose slope is infinite there.
        let power = |x: Self, exponent: f64| x.eq(0).if_else(0_f64.powf(exponent), x.eq(0).if_else(1, x).pow(exponent));
        Ok(match p {
            _ if p.is_nan() => return Err(Mistake::argument("`p` is NaN")),
            f64::INFINITY => self.abs().min_or_max(Reduce::Max, axes)?,
            f64::NEG_INFINITY => self.abs().min_or_max(Reduce::Min, axes)?,
            0.0 => self.ne(0).reduce_sum(axes)?.cast(self.dtype()),
            1.0 => self.abs().reduce_sum(axes)?,
            2.0 => power(self.square().reduce_sum(axes)?, 0.5),
            _ => power(power(self.abs(), p).reduce_sum(axes)?, 1.0 / p),
        })
    }

    fn reduced_count(self, axes: &[usize]) -> Recorded<usize> {
        self.inspect(|node| axes.iter().map(|&axis| node.shape[axis]).product())
    }

    /// The maximum over `axes`, with no gradient: subtracting it for stability cancels out of every gradient.
    pub(in crate::graph) fn detached_max(self, axes: &[usize]) -> Recorded<Self> {
        Ok(if self.reduced_count(axes)? == 0 { self.sum_keepdim(axes) } else { self.amax_keepdim(axes) }.detach())
    }

    fn variance(self, axes: &[usize]) -> Recorded<Self> {
        let count = self.reduced_count(axes)?;
        Ok(Moments::of(self, axes).variance * (count as f64 / count.saturating_sub(1) as f64))
    }

    fn min_or_max(self, kind: Reduce, axes: &[usize]) -> Recorded<Self> {
        if self.reduced_count(axes)? == 0 {
            Err(Mistake::EmptyReduction)
        } else if self.dtype() == DType::Bool {
            Ok(self.cast(DType::U8).reduce(kind, axes)?.cast(DType::Bool))
        } else {
            self.reduce(kind, axes)
        }
    }

    fn arg_min_or_max(self, kind: Reduce, axis: usize) -> Recorded<Self> {
        let found = self.eq(self.min_or_max(kind, &[axis])?) | self.isnan();
        found.if_else(self.positions(axis)?, i64::MAX).reduce(Reduce::Min, &[axis])
    }

    /// Reduces `axes` to size 1. Axes that are not neighbours are first moved together.
    fn reduce(self, kind: Reduce, axes: &[usize]) -> Recorded<Self> {
        let dims = self.dims()?;
        let (reduced, kept): (Vec<_>, Vec<_>) =
            (0..dims.len()).partition(|axis| axes.contains(axis) && dims[*axis] != 1);
        let (Some(&first), Some(&last)) = (reduced.first(), reduced.last()) else { return Ok(self) };
        let shape: Shape = (0..dims.len()).map(|axis| if reduced.contains(&axis) { 1 } else { dims[axis] }).collect();
        if (first..last).all(|axis| shape[axis] == 1) {
            return self.graph().apply(Op::Reduce { kind, axes: first..last + 1 }, &[self]);
        }
        // If the last axes form long rows, sum those first, as a row reduction that can fuse with its neighbours.
        let rows = kept.iter().rfind(|&&axis| dims[axis] != 1).map_or(0, |axis| axis + 1);
        if kind == Reduce::Sum && shape::count(&dims[rows..]) >= LONG_ROW {
            return self.reduce(kind, &Vec::from_iter(rows..dims.len()))?.reduce(kind, axes);
        }
        let (before, after) = kept.split_at(kept.partition_point(|&axis| axis < last));
        let moved: Vec<_> = (before.len()..before.len() + reduced.len()).collect();
        self.permute([before, &reduced, after].concat()).reduce(kind, &moved)?.reshape_to(&shape)
    }

    fn reduce_and_squeeze(self, axes: &[usize], body: KeepdimFn<'g>) -> Recorded<Self> {
        let kept = self.shape_without(axes)?;
        body(self, axes)?.reshape_to(&kept)
    }

    fn shape_without(self, axes: &[usize]) -> Recorded<Shape> {
        let dims = self.dims()?;
        Ok((0..dims.len()).filter(|axis| !axes.contains(axis)).map(|axis| dims[axis]).collect())
    }
}
