//! What the reference implementations of the ops share. They are naive on purpose: kernels are tested against them.

use std::ops::Range;
use std::panic::resume_unwind;
use std::thread;

use super::{Epilogue, Node};
use crate::base::shape::Lanes;
use crate::base::{DType, Value};

/// Each operand of a TF32 matmul may be cut to 11 significant bits.
pub(crate) const TF32_ERROR: f64 = 2.0 / 1024.0;
/// The least work that runs in parallel. The compiler never folds a constant this large, so planning starts no thread.
const PARALLEL_WORK: usize = 1 << 15;
/// Threads are started for each op, so more would cost more than most ops take.
const MAX_THREADS: usize = 16;

/// An operand's node, and its elements in row-major order.
pub(crate) type Evaluated<'a> = (&'a Node, &'a [Value]);

/// How rounding affects the result of a coarse op. `reference::Bounded` turns it into a bound for each element.
pub(crate) enum ErrorModel {
    /// Exact operands have one right result.
    Exact,
    /// Each element is a sum of up to `terms` elements of the first operand, in any order.
    Sum { terms: usize },
    /// Each element is a dot product of this length, in any order.
    Dot { depth: usize },
    /// Each element is an approximate GELU of the result of `sum`, which is a dot product of length `depth`.
    GeluOfDot { sum: Epilogue, depth: usize },
    /// The op has worked out a bound for each element, before the last rounding.
    Bounds(Vec<f64>),
    /// Nothing is known, so half of the largest element's digits have to agree.
    Unknown,
}

/// The distance between neighbouring values of a type.
#[derive(Clone, Copy)]
pub(crate) struct Spacing {
    /// Relative to their size.
    pub epsilon: f64,
    /// Near zero, where a device may flush subnormals.
    pub tiny: f64,
}

impl Spacing {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self { epsilon: f64::EPSILON, tiny: f64::MIN_POSITIVE },
            DType::F32 => Self { epsilon: f32::EPSILON.into(), tiny: f32::MIN_POSITIVE.into() },
            DType::BF16 => Self { epsilon: 1.0 / 128.0, tiny: f32::MIN_POSITIVE.into() },
            DType::F16 => Self { epsilon: 1.0 / 1024.0, tiny: 6e-8 },
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => Self { epsilon: 0.0, tiny: 0.0 },
        }
    }
}

/// Computes `count` results, in parallel if `work` is large enough.
pub(crate) fn tabulate<T: Send>(count: usize, work: usize, result: impl Fn(usize) -> T + Send + Sync) -> Vec<T> {
    let part = |range: Range<usize>| Vec::from_iter(range.map(&result));
    if work < PARALLEL_WORK {
        return part(0..count);
    }
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let len = count.div_ceil(threads).max(1);
    thread::scope(|scope| {
        let parts = (0..count).step_by(len).map(|start| scope.spawn(move || part(start..count.min(start + len))));
        let parts = Vec::from_iter(parts);
        parts.into_iter().flat_map(|part| part.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

pub(crate) fn floats(numbers: impl IntoIterator<Item = f64>) -> Vec<Value> {
    numbers.into_iter().map(Value::Float).collect()
}

/// Every element of `lanes`, as its point and its index within the lane.
pub(crate) fn elements(lanes: Lanes) -> impl Iterator<Item = (usize, usize)> {
    (0..lanes.points()).flat_map(move |point| (0..lanes.len).map(move |step| (point, step)))
}

/// The two elements that one index of a gather or a scatter connects, as row-major positions.
pub(crate) struct Lookup {
    /// In the tensor that has one element for each index.
    pub dense: usize,
    /// In the tensor that the index points into, after clamping.
    pub indexed: usize,
    pub is_in_range: bool,
}

/// Resolves the index of each element of `dense`, along `axis` of `indexed`.
pub(crate) fn lookups(dense: &Node, indexed: &Node, (node, indices): Evaluated<'_>, axis: usize) -> Vec<Lookup> {
    let dense = Lanes::along(&dense.shape, axis);
    let indexed = Lanes::along(&indexed.shape, axis);
    let lookups = elements(dense).filter(|_| indexed.len > 0).map(|(point, step)| {
        let position = dense.position(point, step);
        let index = indices[if node.shape.len() == 1 { step } else { position }].int();
        let clamped = index.clamp(0, indexed.len as i64 - 1);
        Lookup { dense: position, indexed: indexed.position(point, clamped as usize), is_in_range: clamped == index }
    });
    lookups.collect()
}

/// `old` with `new` in place of a slice of `axis`. There is one start, or one for each index of axis 0, and each is clamped.
pub(crate) fn with_slice_replaced(old: Evaluated<'_>, new: Evaluated<'_>, starts: &[Value], axis: usize) -> Vec<Value> {
    let [all, part] = [old, new].map(|(node, _)| Lanes::along(&node.shape, axis));
    let mut values = old.1.to_vec();
    for (point, step) in elements(part) {
        let start = starts[point / (part.points() / starts.len())].int().clamp(0, (all.len - part.len) as i64);
        values[all.position(point, start as usize + step)] = new.1[part.position(point, step)];
    }
    values
}
