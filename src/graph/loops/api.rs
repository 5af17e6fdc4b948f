//! `scan` and `while_loop`, as users call them.

use super::record::{LoopSettings, Trip};
use super::tensors::{Tensors, flatten, unflatten};
use crate::graph::{Graph, Mistake, Origin, Recorded, Tensor, Term};

/// The settings of a [`scan`](Graph::scan).
///
/// ```
/// # use refrain::{DType, Graph, Loop};
/// # let g = Graph::new();
/// let rewards = g.input("rewards", DType::F32, [1000, 16]);
/// let (_, returns) = Loop::new().reverse().scan(&g, g.zeros(DType::F32, [16]), rewards, |later, reward| {
///     let total = reward + 0.99 * later;
///     (total, total)
/// });
/// assert_eq!(returns.shape(), [1000, 16]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Loop {
    reversed: bool,
    kept_every: Option<usize>,
}

impl Loop {
    /// Forwards, and with every carry kept for a gradient.
    pub fn new() -> Self {
        Self::default()
    }

    /// Goes from the last row to the first. Each result still has the position of its row.
    pub fn reverse(self) -> Self {
        Self { reversed: true, ..self }
    }

    /// Keeps only every `trips`-th carry for a gradient, and computes the others again. That takes a second forward pass,
    /// and changes no result. `trips` has to divide the length; its square root saves the most memory.
    pub fn checkpoint_every(self, trips: usize) -> Self {
        Self { kept_every: Some(trips), ..self }
    }

    /// [`Graph::scan`] with these settings.
    #[track_caller]
    pub fn scan<'g, C: Tensors<'g>, X: Tensors<'g>, Y: Tensors<'g>>(
        self,
        graph: &'g Graph,
        first: C,
        rows: X,
        body: impl FnOnce(C, X) -> (C, Y),
    ) -> (C, Y) {
        let origin = graph.origin_in_scope("", "scan");
        let mut body = Some(body);
        let mut results = None;
        let mut trip = |carries, row| {
            let (next, own) =
                body.take().expect("a body is recorded once")(unflatten(&first, carries), unflatten(&rows, row));
            (flatten(&next), flatten(results.insert(own)))
        };
        let recorded = self.record(graph, &origin, flatten(&first), flatten(&rows), &mut trip);
        let (last, stacks) = graph.attempt_from(origin, || recorded).unwrap_or_default();
        // After a mistake, only the body can say what its results look like.
        let results = results.unwrap_or_else(|| {
            body.expect("it has not been called")(unflatten(&first, Vec::new()), unflatten(&rows, Vec::new())).1
        });
        (unflatten(&first, last), unflatten(&results, stacks))
    }

    fn record<'g>(
        self,
        graph: &'g Graph,
        origin: &Origin,
        first: Vec<Tensor<'g>>,
        rows: Vec<Tensor<'g>>,
        body: Trip<'_, 'g>,
    ) -> Recorded<(Vec<Tensor<'g>>, Vec<Tensor<'g>>)> {
        let trips = common_length(&rows)?;
        let settings = LoopSettings { trips, reversed: self.reversed, decides: false, subdivides: false };
        let Some(part) = self.kept_every else { return graph.record_scan(origin, settings, &first, &rows, body) };
        if part == 0 || !trips.is_multiple_of(part) {
            return Err(Mistake::argument(format!(
                "`checkpoint_every` needs a divisor of the length {trips}, not {part}"
            )));
        }
        // The gradient of a loop computes the loops inside it again.
        let reshaped = |all: Vec<Tensor<'g>>, old_axes: usize, new_axes: &[usize]| {
            let each = all.into_iter().map(|x| x.reshape_to(&[new_axes, &x.dims()?[old_axes..]].concat()));
            graph.with_origin(origin.clone(), || each.collect::<Recorded<Vec<_>>>())
        };
        let mut inner = |carries: Vec<_>, rows: Vec<_>| {
            let recorded = graph.record_scan(
                origin,
                LoopSettings { trips: part, subdivides: true, ..settings },
                &carries,
                &rows,
                body,
            );
            graph.attempt_from(origin.clone(), || recorded).unwrap_or((carries, Vec::new()))
        };
        let rows = reshaped(rows, 1, &[trips / part, part])?;
        let (last, stacks) =
            graph.record_scan(origin, LoopSettings { trips: trips / part, ..settings }, &first, &rows, &mut inner)?;
        Ok((last, reshaped(stacks, 2, &[trips])?))
    }
}

fn common_length(rows: &[Tensor<'_>]) -> Recorded<usize> {
    let none = || Mistake::argument("it needs a tensor to take rows of; `g.arange(n)` gives `n` trips");
    let length = rows.first().ok_or_else(none)?.dims()?.first().copied();
    for x in rows {
        let shape = x.dims()?;
        match length {
            None => return Err(Mistake::shape("a first axis, with one row for each trip", &shape)),
            Some(length) if shape.first() != Some(&length) => {
                return Err(Mistake::shape(format!("{length} rows, as in the first tensor"), &shape));
            }
            Some(_) => {}
        }
    }
    length.ok_or_else(none)
}

impl Graph {
    /// A scan of so many `trips`, whose body's first `stacked` results are stacked, and whose others are summed. It gives the
    /// last carries, and then those.
    #[cfg(feature = "aten")]
    pub(crate) fn scan_with_totals<'g>(
        &'g self,
        (trips, reversed): (usize, bool),
        [first, rows]: [&[Tensor<'g>]; 2],
        stacked: usize,
        body: Trip<'_, 'g>,
    ) -> Recorded<Vec<Tensor<'g>>> {
        use crate::graph::LoopMarker;
        let settings = LoopSettings { trips, reversed, decides: false, subdivides: false };
        let closed = self.record_loop(&self.origin(), settings, first, rows, body)?;
        let exits = closed.results.into_iter().enumerate().map(|(number, result)| {
            self.mark(if number < stacked { LoopMarker::Stack } else { LoopMarker::Total }, &[closed.end, result])
        });
        closed.last.into_iter().map(Ok).chain(exits).collect()
    }

    /// A loop over the first axis of `rows`, as JAX's `scan`. `body` gets the carry and one row, and gives the next carry
    /// and a result. The loop gives the last carry, and the results along a new first axis.
    ///
    /// `body` is recorded once, so the length does not add to the time of a capture. Each trip draws new random numbers, and
    /// may `set` variables, which still change only if the whole launch succeeds. Gradients of any order pass the loop.
    /// Loops nest, up to 8 deep. [`Loop`] has more settings.
    ///
    /// ```
    /// # use refrain::{DType, Graph, nn::{Layer, Linear}, optim::{Optimizer, Sgd}};
    /// # let g = Graph::new();
    /// let (input, hidden) = (Linear::new("input", 8, 32), Linear::new("hidden", 32, 32));
    /// let xs = g.input("xs", DType::F32, [500, 4, 8]);
    /// let (last, all) = g.scan(g.zeros(DType::F32, [4, 32]), xs, |h, x| {
    ///     let h = (input.forward(x) + hidden.forward(h)).tanh();
    ///     (h, h)
    /// });
    /// assert_eq!((last.shape(), all.shape()), (vec![4, 32], vec![500, 4, 32]));
    /// Sgd::new(0.1).minimize(all.square().mean_all());
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn scan<'g, C: Tensors<'g>, X: Tensors<'g>, Y: Tensors<'g>>(
        &'g self,
        first: C,
        rows: X,
        body: impl FnOnce(C, X) -> (C, Y),
    ) -> (C, Y) {
        Loop::new().scan(self, first, rows, body)
    }

    /// Repeats `body` while `condition` holds of the carry, but at most `max_trips` times, and gives the last carry. The
    /// device decides. `condition` is recorded twice: for the first carry, and for the next one.
    ///
    /// The body may do all that a [`scan`](Self::scan)'s may, but no gradient passes this loop.
    ///
    /// ```
    /// # use refrain::{DType, Graph};
    /// # let g = Graph::new();
    /// let a = g.input("a", DType::F32, [8]);
    /// let is_off = |root| (a - refrain::Tensor::square(root)).abs().gt(1e-4).any_all();
    /// let root = g.while_loop(50, a.ones_like(), |&root| is_off(root), |root| (root + a / root) / 2);
    /// g.require(!is_off(root), "Newton's method has not converged");
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn while_loop<'g, C: Tensors<'g>>(
        &'g self,
        max_trips: usize,
        first: C,
        condition: impl Fn(&C) -> Tensor<'g>,
        body: impl FnOnce(C) -> C,
    ) -> C {
        let origin = self.origin_in_scope("", "while_loop");
        let with_condition = |carry: &C| {
            let holds = Term::of(condition(carry));
            let holds = self.attempt_from(origin.clone(), || self.single_mask(holds)).unwrap_or(Tensor::invalid(self));
            [vec![holds], flatten(carry)].concat()
        };
        let mut body = Some(body);
        let mut trip = |carries: Vec<_>, _| {
            let next = body.take().expect("a body is recorded once")(unflatten(&first, carries[1..].to_vec()));
            (with_condition(&next), Vec::new())
        };
        let settings = LoopSettings { trips: max_trips, reversed: false, decides: true, subdivides: false };
        let recorded = self.record_scan(&origin, settings, &with_condition(&first), &[], &mut trip);
        unflatten(
            &first,
            self.attempt_from(origin.clone(), || recorded).map_or(Vec::new(), |(last, _)| last[1..].to_vec()),
        )
    }
}
