//! Random tensors. Each op draws fresh values at every launch, with the same bits on every device.

use std::f64::consts::TAU;

use crate::base::random::{self, DIGITS, Packing};
use crate::base::{DType, IntoShape, Shape};
use crate::graph::{
    Binary, DRAWS, Graph, Init, Mistake, NodeId, Op, Operand, Port, Recorded, Role, SEED, Tensor, Term, Unary, View,
};

impl Graph {
    /// Values drawn uniformly from `[0, 1)`.
    #[track_caller]
    #[doc(alias = "rand")]
    pub fn uniform(&self, dtype: DType, shape: impl IntoShape) -> Tensor<'_> {
        let shape = shape.into_shape();
        self.call("uniform", || self.uniform_from(None, Packing::None, dtype, &shape))
    }

    /// Values from the given stream of the generator, or else from one that no op has used.
    pub(crate) fn uniform_from(
        &self,
        stream: Option<u32>,
        packing: Packing,
        dtype: DType,
        shape: &[usize],
    ) -> Recorded<Tensor<'_>> {
        if !dtype.is_float() {
            return Err(Mistake::dtype("a float type", dtype).advise("`randint` draws integers"));
        }
        if packing != Packing::None && dtype != DType::F32 {
            return Err(Mistake::dtype("f32 for packed values", dtype));
        }
        if packing == Packing::Scores && shape.len() < 2 {
            return Err(Mistake::argument("scores need an axis of queries and one of keys"));
        }
        let (stream, generator) = self.random_stream(stream)?;
        self.push(Op::Uniform { stream, packing }, dtype, shape, &generator)
    }

    /// The given stream, or else one that no op has used, with the generator's seed and counter.
    pub(crate) fn random_stream(&self, stream: Option<u32>) -> Recorded<(u32, [Tensor<'_>; 2])> {
        let used = self.state.borrow().random_streams;
        let stream = stream.unwrap_or(used);
        if stream >= random::MAX_STREAMS {
            return Err(Mistake::argument(format!("a graph holds at most {} random ops", random::MAX_STREAMS)));
        }
        let [seed, counter] = self.generator(used == 0)?;
        let generator = [self.salt().map_or(seed, |salt| seed + salt), counter];
        self.state.borrow_mut().random_streams = used.max(stream + 1);
        Ok((stream, generator))
    }

    /// Records `body` with a seed and a counter of the caller's. Its random ops take the streams from `first_stream` on.
    pub(crate) fn with_generator<R>(
        &self,
        [seed, counter]: [Tensor<'_>; 2],
        first_stream: u32,
        body: impl FnOnce() -> Recorded<R>,
    ) -> Recorded<R> {
        self.state.borrow_mut().generator = Some([seed.id()?, counter.id()?]);
        self.state.borrow_mut().random_streams = first_stream;
        let result = body();
        self.state.borrow_mut().generator = None;
        result
    }

    /// The probability of a dropout as `f64`, or `None` if it drops nothing.
    pub(in crate::graph) fn dropout_probability<'g>(&'g self, p: Term<'g>) -> Recorded<Option<Tensor<'g>>> {
        if let Some(p) = p.literal().filter(|p| !(0.0..=1.0).contains(p)) {
            return Err(Mistake::argument(format!("the probability {p} is outside 0..=1")));
        }
        let drops = self.is_training()? && p.literal() != Some(0.0);
        drops.then(|| Ok(p.to(self, DType::F64)?.detach())).transpose()
    }

    /// Values drawn from the normal distribution with mean 0 and variance 1.
    #[track_caller]
    #[doc(alias = "randn")]
    pub fn normal(&self, dtype: DType, shape: impl IntoShape) -> Tensor<'_> {
        let shape = shape.into_shape();
        self.call("normal", || {
            let source = if dtype.is_float() { dtype.wide() } else { dtype };
            // The Box-Muller transform.
            let radius = self.uniform(source, &shape);
            let angle = self.uniform(source, &shape);
            Ok(((-2.0 * (-radius).log1p()).sqrt() * (TAU * angle).cos()).cast(dtype))
        })
    }

    /// The generator's seed, and its counter at the start of the launch. The generator is ordinary state, so it
    /// advances only if the launch commits.
    fn generator(&self, first_use: bool) -> Recorded<[Tensor<'_>; 2]> {
        if let Some(given) = self.state.borrow().generator {
            return Ok(given.map(|id| Tensor::new(self, id)));
        }
        let declare = |name: &str| {
            self.variable(
                Port { name: name.to_owned(), dtype: DType::I64, shape: Shape::new() },
                Init::Zeros,
                Role::State,
            )
        };
        let seed = declare(SEED)?;
        let draws = declare(DRAWS)?;
        if first_use {
            self.unconditionally(|| draws.set(draws + 1));
        }
        Ok([self.unconditionally(|| seed.get()), Tensor::new(self, draws.first_read()?)])
    }
}

impl<'g> Tensor<'g> {
    /// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.
    ///
    /// Under [`Mode::Eval`](crate::Mode::Eval) it returns its input. Outside any
    /// [`with_mode`](Graph::with_mode) it is a mistake.
    ///
    /// After a softmax of three or more axes, a literal `p` is rounded to a multiple of 2^-13, as in
    /// [`Attention`](crate::nn::Attention). The compiler can then fuse attention that is spelled out.
    #[track_caller]
    pub fn dropout(self, p: impl Operand<'g>) -> Self {
        self.dropout_with(Term::of(p), Packing::None)
    }

    /// A dropout whose random numbers are packed like this, if `p` is a literal that allows it.
    #[track_caller]
    pub(crate) fn dropout_with(self, p: Term<'g>, packing: Packing) -> Self {
        let graph = self.graph();
        let packing = if p.literal().is_some_and(random::is_worth_packing) { packing } else { Packing::None };
        graph.call("dropout", || {
            _ = self.expect_float()?;
            let of_scores = p.literal().and_then(|p| self.rate_for_scores(p));
            let Some(p) = graph.dropout_probability(of_scores.map_or(p, Term::of))? else { return Ok(self) };
            let packing = if of_scores.is_some() { Packing::Scores } else { packing };
            self.widened(|x| {
                let kept = graph.uniform_from(None, packing, DType::F32, &x.shape())?.ge(p.cast(DType::F32));
                let scale = p.lt(1).if_else((1.0 - p).reciprocal(), 0).cast(x.dtype());
                Ok(kept.if_else(x * scale, 0))
            })
        })
    }

    /// If these may be attention's weights, the dropout rate nearest to `p` that fused attention has. A wrong guess only
    /// changes which elements are dropped.
    pub(crate) fn rate_for_scores(self, p: f64) -> Option<f64> {
        /// The casts, views and selects that may follow the softmax.
        const MAX_BETWEEN: usize = 8;
        let id = self.id().ok().filter(|_| self.shape().len() > 2 && random::is_worth_packing(p))?;
        let state = self.graph().state.borrow();
        let dag = &state.trace.dag;
        let before = |&x: &NodeId| {
            let passes_on = matches!(dag[x].op, Op::Cast | Op::Select | Op::Detach | Op::View(View::Reshape));
            dag.operands(x).last().copied().filter(|_| passes_on)
        };
        let product = std::iter::successors(Some(id), before).take(MAX_BETWEEN).last()?;
        let is_softmax =
            dag[product].op == Op::Binary(Binary::Mul) && dag[dag.operands(product)[0]].op == Op::Unary(Unary::Exp);
        is_softmax.then(|| (p * DIGITS as f64).round() / DIGITS as f64)
    }
}
