//! A sparse linear map along one axis, whose positions and weights are known at recording: a resizing, or the windows
//! of a convolution.
//!
//! Each element of the result gathers its taps. The gradient is the transposed map, so it gathers too, and fuses like
//! any elementwise op.

use std::sync::Arc;

use crate::base::{HostTensor, Value};
use crate::graph::{Graph, Mistake, Recorded, Tensor};

/// A map has at most `2^MAX_TAP_BITS` taps, since their tables are constants of the graph.
const MAX_TAP_BITS: u32 = 24;
/// The same for all maps of a graph, so that a small model file cannot fill the memory with them.
const MAX_TOTAL_TAP_BITS: u32 = 26;
/// Up to this many taps of an element fit one fused expression. More are summed by a reduction.
const MAX_UNROLLED_TAPS: usize = 6;

#[derive(Clone, Copy)]
struct Tap {
    target: usize,
    source: usize,
    weight: f64,
}

/// Element `target` of the result is the sum of `weight * x[source]` over its taps, or 0 if it has none.
pub(crate) struct Taps {
    /// The sizes of the axis before and after.
    sources: usize,
    targets: usize,
    taps: Vec<Tap>,
}

/// How an interpolation weighs the elements around a position.
#[derive(Clone, Copy)]
pub(crate) struct ResizeFilter {
    /// The coefficient of Keys's cubic kernel, or `None` for the linear one.
    pub cubic: Option<f64>,
    /// The factor by which antialiasing widens the kernel.
    pub stretch: f64,
    /// Whether taps past the ends are dropped. Otherwise they read the nearest end.
    pub excludes_outside: bool,
}

impl ResizeFilter {
    fn weight(self, offset: f64) -> f64 {
        let d = (offset / self.stretch).abs();
        match self.cubic {
            Some(a) if d < 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            Some(a) if d < 2.0 => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
            _ => (1.0 - d).max(0.0),
        }
    }
}

impl Taps {
    pub(super) fn fit(count: usize) -> bool {
        count <= 1 << MAX_TAP_BITS
    }

    fn with_room(sources: usize, targets: usize, per_target: usize) -> Recorded<Self> {
        if !Self::fit(targets.saturating_mul(per_target)) {
            return Err(Mistake::argument(format!(
                "an axis of {targets} elements that each read {per_target} passes the limit of 2^{MAX_TAP_BITS} reads"
            )));
        }
        Ok(Self { sources, targets, taps: Vec::with_capacity(targets * per_target) })
    }

    /// Each target copies the element that `source` names, or is 0 if it names none.
    pub fn copying(sources: usize, targets: usize, source: &dyn Fn(usize) -> Option<usize>) -> Recorded<Self> {
        let mut map = Self::with_room(sources, targets, 1)?;
        map.taps.extend((0..targets).filter_map(|target| Some(Tap { target, source: source(target)?, weight: 1.0 })));
        Ok(map)
    }

    /// Each target interpolates at its `position` among the sources, of which there is at least one.
    pub fn interpolating(
        sources: usize,
        targets: usize,
        filter: ResizeFilter,
        position: &dyn Fn(usize) -> f64,
    ) -> Recorded<Self> {
        let reach = filter.stretch * if filter.cubic.is_some() { 2.0 } else { 1.0 };
        let width = (2.0 * reach).ceil() as usize;
        let mut map = Self::with_room(sources, targets, width)?;
        for target in 0..targets {
            let position = position(target);
            let start = map.taps.len();
            let mut total = 0.0;
            for step in 1..=width {
                let place = (position - reach).floor() + step as f64;
                let source = (place as usize).min(sources - 1);
                let weight = filter.weight(place - position);
                if weight == 0.0 || (filter.excludes_outside && place != source as f64) {
                    continue;
                }
                total += weight;
                match map.taps[start..].last_mut() {
                    Some(last) if last.source == source => last.weight += weight,
                    _ => map.taps.push(Tap { target, source, weight }),
                }
            }
            map.taps[start..].iter_mut().for_each(|tap| tap.weight /= total);
        }
        Ok(map)
    }

    pub fn transposed(&self) -> Self {
        let taps = self.taps.iter().map(|&tap| Tap { target: tap.source, source: tap.target, ..tap }).collect();
        Self { sources: self.targets, targets: self.sources, taps }
    }

    /// Maps `axis` of `x`. Only a map that copies takes integers.
    pub fn apply(self, x: Tensor<'_>, axis: usize) -> Recorded<Tensor<'_>> {
        self.count_towards_limit(x.graph())?;
        if let Some(copies) = self.copies_of_each() {
            return x.each_repeated(axis, copies);
        }
        let result = self.sums(x, axis)?;
        if !x.dtype().is_float() {
            return Ok(result);
        }
        let map = Arc::new(self);
        Ok(result.with_grad([x], move |gradient, _, _| {
            [gradient.graph().call("resample", || map.transposed().apply(gradient, axis))]
        }))
    }

    /// Maps several axes, and rounds 16-bit floats once.
    pub fn apply_all(maps: Vec<(usize, Self)>, x: Tensor<'_>) -> Recorded<Tensor<'_>> {
        // The last axis, whose gathers are not contiguous, is mapped while the tensor is at its smallest.
        let (shrinking, growing): (Vec<_>, Vec<_>) = maps.into_iter().partition(|(_, map)| map.targets < map.sources);
        let only_copies = shrinking.iter().chain(&growing).all(|(_, map)| map.is_unweighted());
        let mut result = if only_copies { x } else { x.expect_float()?.cast(x.dtype().wide()) };
        for (axis, map) in shrinking.into_iter().chain(growing.into_iter().rev()) {
            result = map.apply(result, axis)?;
        }
        Ok(result.cast(x.dtype()))
    }

    fn count_towards_limit(&self, graph: &Graph) -> Recorded<()> {
        let total = &mut graph.state.borrow_mut().tap_count;
        *total += self.taps.capacity();
        if *total > 1 << MAX_TOTAL_TAP_BITS {
            return Err(Mistake::argument(format!(
                "the graph's resized axes pass the limit of 2^{MAX_TOTAL_TAP_BITS} reads"
            )));
        }
        Ok(())
    }

    fn is_unweighted(&self) -> bool {
        self.taps.iter().all(|tap| tap.weight == 1.0)
    }

    /// How often the map repeats each element, if that is all it does.
    fn copies_of_each(&self) -> Option<usize> {
        let copies = self.targets.checked_div(self.sources).filter(|copies| copies * self.sources == self.targets)?;
        let repeats = self
            .taps
            .iter()
            .enumerate()
            .all(|(i, tap)| tap.target == i && tap.source * copies == i - i % copies.max(1));
        (repeats && self.taps.len() == self.targets && self.is_unweighted()).then_some(copies)
    }

    fn sums<'g>(&self, x: Tensor<'g>, axis: usize) -> Recorded<Tensor<'g>> {
        let graph = x.graph();
        let targets = self.targets;
        if self.taps.is_empty() {
            let mut shape = x.shape();
            shape[axis] = targets;
            return Ok(graph.zeros(x.dtype(), shape));
        }
        let Some(rows) = self.rows() else {
            let places = Vec::from_iter(self.taps.iter().map(|tap| tap.target as i64));
            let terms = weighted(x.cast(x.dtype().wide()), axis, &self.taps)?;
            return Ok(terms
                .scatter_add_zeros(axis, graph.constant(&places, [places.len()]), targets)?
                .cast(x.dtype()));
        };
        if rows.len() == targets && self.is_unweighted() {
            return weighted(x, axis, &rows);
        }
        x.widened(|x| {
            if rows.len() > MAX_UNROLLED_TAPS * targets {
                return Ok(weighted(x, axis, &rows)?.unflatten(axis, (-1, targets)).sum(axis));
            }
            let (first, others) = rows.split_at(targets);
            others.chunks(targets).try_fold(weighted(x, axis, first)?, |sum, row| Ok(sum + weighted(x, axis, row)?))
        })
    }

    /// The taps as `[most taps of a target, targets]`, with weights of 0 in the gaps, unless that is too many.
    fn rows(&self) -> Option<Vec<Tap>> {
        let targets = Some(self.targets).filter(|&targets| Self::fit(targets))?;
        let mut counts = vec![0; targets];
        let mut rows = Vec::new();
        for tap in &self.taps {
            let start = counts[tap.target] * targets;
            if start == rows.len() {
                Self::fit(start + targets).then_some(())?;
                rows.resize(start + targets, Tap { target: 0, source: 0, weight: 0.0 });
            }
            rows[start + tap.target] = *tap;
            counts[tap.target] += 1;
        }
        Some(rows)
    }
}

/// Replaces `axis` by the term of each tap. A weight of 0 gives 0 even of an infinity.
fn weighted<'g>(x: Tensor<'g>, axis: usize, taps: &[Tap]) -> Recorded<Tensor<'g>> {
    let graph = x.graph();
    let sources = Vec::from_iter(taps.iter().map(|tap| tap.source as i64));
    let weights = Vec::from_iter(taps.iter().map(|tap| tap.weight));
    let mut shape = vec![1; x.ndim() - axis];
    shape[0] = taps.len();
    let mut terms = x.gather_unchecked(axis, graph.constant(&sources, [taps.len()]))?;
    if weights.iter().any(|&weight| weight != 0.0 && weight != 1.0) {
        let typed = HostTensor::collect(x.dtype(), weights.iter().map(|&weight| Value::Float(weight).cast(x.dtype())));
        terms *= graph.host_constant(&typed.reshaped(&shape))?;
    }
    if weights.contains(&0.0) {
        let is_gap = Vec::from_iter(weights.iter().map(|&weight| weight == 0.0));
        terms = graph.constant(&is_gap, shape).if_else(0, terms);
    }
    Ok(terms)
}
