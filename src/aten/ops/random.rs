//! Random numbers. An op draws from at most four streams, which is what `python/refrain/_random.py` reserves for it.
//!
//! A graph has no loop that ends on a value, so rejection sampling makes a fixed number of tries.

use std::f64::consts::PI;

use super::Lower::{Many, One};
use super::OpTable;
use crate::aten::call::{Call, at_least_1d};
use crate::base::DType;
use crate::base::random::{self, Packing};
use crate::graph::{Mistake, Recorded, Tensor, Term};

/// All tries fail for fewer than one draw in 10^8, which then gets a value at the centre of its distribution.
const GAMMA_TRIES: usize = 7;
const COUNT_TRIES: usize = 16;
/// A count whose mean is below this is drawn by inversion. It reaches `MOST_INVERTED` in fewer than one draw in 10^14.
const SMALL_MEAN: f64 = 10.0;
const MOST_INVERTED: usize = 44;

pub(super) const OPS: OpTable = &[
    ("rand rand_like", One(|c| Ok(c.graph.uniform(c.dtype(), c.shape())))),
    ("randn randn_like", One(|c| Ok(c.graph.normal(c.dtype(), c.shape())))),
    ("uniform", One(|c| between(c, "from", "to"))),
    ("normal normal_functional", One(normal)),
    ("log_normal", One(|c| Ok(normal(c)?.exp()))),
    ("exponential", One(|c| Ok(exponential(c) / c.term("lambd")?))),
    ("geometric", One(|c| Ok((exponential(c) / -(-c.tensor("p")?).log1p()).ceil()))),
    ("cauchy", One(|c| Ok((PI * (uniform(c) - 0.5)).tan() * c.term("sigma")? + c.term("median")?))),
    ("bernoulli", One(|c| Ok(uniform(c).lt(c.tensor(if c.has("p") { "p" } else { "self" })?)))),
    ("randint randint_like", One(randint)),
    ("randperm", One(|c| Ok(c.graph.randperm(c.size("n")?)))),
    ("multinomial", One(multinomial)),
    ("_standard_gamma", One(|c| Ok(log_gamma_variate(c)?.exp().clamp_min(least_normal(c.dtype()))))),
    ("_sample_dirichlet", One(dirichlet)),
    ("poisson", One(poisson)),
    ("binomial", One(binomial)),
    ("rrelu_with_noise rrelu_with_noise_functional", Many(rrelu)),
    ("native_dropout", Many(dropout)),
    ("native_dropout_backward", One(|c| Ok(c.tensor("mask")?.if_else(c.wide("grad_output")? * c.term("scale")?, 0)))),
];

fn uniform<'g>(c: &Call<'g>) -> Tensor<'g> {
    c.graph.uniform(if c.dtype() == DType::F64 { DType::F64 } else { DType::F32 }, c.shape())
}

/// A value that rounds up to the open end of the range goes to its other end.
fn between<'g>(c: &Call<'g>, low: &str, high: &str) -> Recorded<Tensor<'g>> {
    if c.literal(low).zip(c.literal(high)).is_some_and(|(low, high)| low > high) {
        return Err(Mistake::argument(format!("`{low}` is above `{high}`")));
    }
    let drawn = (uniform(c) * (c.wide(high)? - c.wide(low)?) + c.wide(low)?).cast(c.dtype());
    Ok(drawn.eq(c.exact(high)?).if_else(c.exact(low)?, drawn))
}

fn normal<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    if let Some(deviation) = c.optional("std") {
        c.graph.require(deviation.ge(0).all_all(), "a standard deviation is negative");
    }
    Ok(c.graph.normal(c.dtype().wide(), c.shape()) * c.term("std")? + c.term("mean")?)
}

fn exponential<'g>(c: &Call<'g>) -> Tensor<'g> {
    -(-uniform(c)).log1p().clamp_max(-least_normal(DType::F32))
}

fn least_normal(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::MIN_POSITIVE,
        DType::F16 => half::f16::MIN_POSITIVE.into(),
        DType::F32 | DType::BF16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => f32::MIN_POSITIVE.into(),
    }
}

fn randint<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let bound =
        |name| Ok(c.optional(name).map_or(Term::of(c.int(name).unwrap_or(0)), |live| Term::of(live.cast(DType::I64))));
    Ok(c.graph.randint(bound("low")?, bound("high")?, c.shape()))
}

fn multinomial<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let count = c.size("num_samples")?;
    Ok(if c.flag("replacement")? { c.x()?.multinomial_with_replacement(count) } else { c.x()?.multinomial(count) })
}

fn dropout<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let p = if c.literal("train") == Some(0.0) { 0.0 } else { c.float("p")? };
    // Packed values are cheap enough for the backward pass to draw them again. They round `p` up to a multiple of 2^-16.
    let (packing, rate) = match c.tensor("input")?.rate_for_scores(p) {
        Some(rate) => (Packing::Scores, rate),
        None => (if random::is_worth_packing(p) { Packing::Neighbours } else { Packing::None }, p),
    };
    let is_kept = c.graph.uniform_from(None, packing, DType::F32, c.shape())?.ge(rate);
    Ok(vec![is_kept.if_else(c.wide("input")? * if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 }, 0), is_kept])
}

/// The results are the activations and their slopes.
fn rrelu<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let x = c.x()?;
    if !c.flag("training")? {
        return Ok(vec![x.leaky_relu((c.wide("lower")? + c.wide("upper")?) * 0.5), c.tensor("noise")?]);
    }
    let slopes = x.le(0).if_else(between(c, "lower", "upper")?, 1);
    Ok(vec![x * slopes, slopes])
}

/// The shape of the result, with an axis for the tries before it.
fn for_each_try(c: &Call<'_>, tries: usize) -> Vec<usize> {
    [&[tries], c.shape()].concat()
}

/// The first candidate along axis 0 that is accepted.
fn first_accepted<'g>(candidates: Tensor<'g>, is_accepted: Tensor<'g>, otherwise: Tensor<'g>) -> Tensor<'g> {
    let choose = |later, each: usize| is_accepted.select(0, each).if_else(candidates.select(0, each), later);
    (0..candidates.size(0)).rev().fold(otherwise, choose)
}

/// The logarithm of a draw from the gamma distribution with the shape `self`, by the method of Marsaglia and Tsang.
fn log_gamma_variate<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let alpha = c.x()?.cast(DType::F64);
    // A shape below 1 is raised by 1, and the draw is then scaled by `uniform^(1 / alpha)`.
    let is_raised = alpha.lt(1);
    let centre = is_raised.if_else(alpha + 1, alpha) - 1.0 / 3.0;
    let shape = for_each_try(c, GAMMA_TRIES);
    let normal = c.graph.normal(DType::F64, &shape[..]);
    let log_cube = 3.0 * (normal * (9.0 * centre).rsqrt()).log1p();
    let bound = 0.5 * normal.square() + centre * (log_cube - log_cube.expm1());
    let is_accepted = c.graph.uniform(DType::F64, &shape[..]).log().lt(bound);
    let log_scale = is_raised.if_else((-c.graph.uniform(DType::F64, c.shape())).log1p() / alpha, 0);
    Ok(centre.log() + first_accepted(log_cube, is_accepted, alpha.zeros_like()) + log_scale)
}

/// As in PyTorch, no share is 0 or 1.
fn dirichlet<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let digits = random::precision(c.dtype());
    let shares = at_least_1d(log_gamma_variate(c)?).softmax(-1);
    Ok(shares.clamp(least_normal(c.dtype()), 1.0 - 0.5_f64.powi(digits as i32)))
}

/// A count by inversion, from the chance of 0 and the ratio of the chances of `count + 1` and `count`.
fn inverted<'g>(c: &Call<'g>, chance_of_zero: Tensor<'g>, ratio: impl Fn(f64) -> Tensor<'g>) -> Tensor<'g> {
    let mut rest = c.graph.uniform(DType::F64, c.shape());
    let mut chance = chance_of_zero;
    let mut drawn = rest.zeros_like();
    for count in 0..MOST_INVERTED {
        rest -= chance;
        drawn += (rest.ge(0) & chance.gt(0)).cast(DType::F64);
        chance *= ratio(count as f64);
    }
    drawn
}

/// The envelope of Hörmann's transformed rejection, with the names of his papers.
struct Envelope<'g> {
    a: Tensor<'g>,
    b: Tensor<'g>,
    centre: Tensor<'g>,
    height: Tensor<'g>,
}

impl<'g> Envelope<'g> {
    /// `log_chance` has to be minus infinity or NaN for a count that cannot occur.
    fn draw(&self, c: &Call<'g>, log_chance: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        let Self { a, b, centre, height } = *self;
        let [u, v] = [(); 2].map(|()| c.graph.uniform(DType::F64, for_each_try(c, COUNT_TRIES)));
        let to_edge = 0.5 - (u - 0.5).abs();
        let counts = ((2.0 * a / to_edge + b) * (u - 0.5) + centre).floor();
        let is_accepted = counts.ge(0) & (v * height / (a / to_edge.square() + b)).log().lt(log_chance(counts));
        first_accepted(counts, is_accepted, centre.floor())
    }
}

fn log_factorial(count: Tensor<'_>) -> Tensor<'_> {
    (count + 1).lgamma()
}

fn poisson<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let rate = c.x()?.cast(DType::F64);
    c.graph.require(rate.ge(0).all_all(), "the rate of a Poisson distribution is negative or NaN");
    let b = 0.931 + 2.53 * rate.sqrt();
    let envelope = Envelope { a: 0.02483 * b - 0.059, b, centre: rate + 0.43, height: 1.1239 + 1.1328 / (b - 3.4) };
    let large = envelope.draw(c, |count| count * rate.log() - rate - log_factorial(count));
    Ok(rate.lt(SMALL_MEAN).if_else(inverted(c, (-rate).exp(), |count| rate / (count + 1.0)), large))
}

/// It counts the rarer of the two outcomes.
fn binomial<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let trials = c.tensor("count")?.cast(DType::F64).clamp_min(0);
    let success = c.tensor("prob")?.cast(DType::F64).clamp(0, 1);
    let chance = success.minimum(1.0 - success);
    let odds = chance / (1.0 - chance);
    let mean = trials * chance;
    let deviation = (mean * (1.0 - chance)).sqrt();
    let b = 1.15 + 2.53 * deviation;
    let a = 0.0248 * b + 0.01 * chance - 0.0873;
    let envelope = Envelope { a, b, centre: mean + 0.5, height: (2.83 + 5.1 / b) * deviation };
    let log_weight = |count: Tensor<'g>| count * odds.log() - log_factorial(count) - log_factorial(trials - count);
    let at_mode = log_weight((mean + chance).floor());
    let large = envelope.draw(c, |count| count.le(trials).if_else(log_weight(count) - at_mode, f64::NAN));
    let small = inverted(c, (trials * (-chance).log1p()).exp(), |count| odds * (trials - count) / (count + 1.0));
    let rare = mean.lt(SMALL_MEAN).if_else(small.minimum(trials), large);
    Ok(success.gt(0.5).if_else(trials - rare, rare))
}
