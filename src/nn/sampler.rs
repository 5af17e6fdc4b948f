use crate::base::DType;
use crate::graph::{Mistake, Operand, Recorded, Tensor, Term};

/// Top-p searches for its cut among logits that are up to this far below the largest. Any lower one has a probability under 1e-13.
const WIDEST_GAP: f64 = 32.0;
/// Each round of that search tries this many cuts at once. All rounds together resolve what an `f32` can.
const CUTS: usize = 64;
const ROUNDS: i32 = 4;

/// Draws tokens from logits, with transformers' temperature, top-k and top-p, in that order. Only a top-k of over 1,024 sorts the vocabulary.
///
/// ```
/// # use refrain::{DType, Graph, nn::Sampler};
/// let g = Graph::new();
/// let logits = g.input("logits", DType::F32, [4, 50_000]);
/// let tokens = Sampler::new().temperature(g.scalar("temperature", DType::F32)).top_p(0.9).sample(logits);
/// assert_eq!(tokens.shape(), [4]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[doc(alias = "nucleus")]
pub struct Sampler<'g> {
    temperature: Option<Term<'g>>,
    top_k: Option<usize>,
    top_p: Option<Term<'g>>,
}

impl<'g> Sampler<'g> {
    /// A sampler that draws from the softmax of the logits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits by `temperature`, which broadcasts to `[.., 1]`. With 0, the most likely token is drawn.
    pub fn temperature(self, temperature: impl Operand<'g>) -> Self {
        Self { temperature: Some(Term::of(temperature)), ..self }
    }

    /// Draws only from the `k` most likely tokens.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Draws a token only if those that are more likely have less than the probability `p` together, which broadcasts to `[.., 1]`.
    /// The most likely token always stays. Logits within 2e-6 of each other may count as equal, and equal ones stay or go together.
    pub fn top_p(self, p: impl Operand<'g>) -> Self {
        Self { top_p: Some(Term::of(p)), ..self }
    }

    /// An `i64` token for each row of `logits`, which are `[.., tokens]`.
    ///
    /// The launch fails if a row's largest logit is not finite, or if the temperature is negative or not finite.
    #[track_caller]
    pub fn sample(self, logits: Tensor<'g>) -> Tensor<'g> {
        let graph = logits.graph();
        graph.call("sample", || {
            let tokens = logits.expect_float()?.dims()?[logits.axis(-1)?];
            let kept = self.top_k.unwrap_or(tokens).min(tokens);
            if kept == 0 {
                return Err(Mistake::argument("there is no token to draw: top-k or the last axis is 0"));
            }
            let logits = logits.detach().cast(DType::F32);
            let likeliest = (kept < tokens).then(|| logits.topk(kept, -1));
            let logits = likeliest.map_or(logits, |(logits, _)| logits);
            let largest = logits.amax_keepdim(-1);
            graph.require(largest.isfinite().all_all(), "a row of logits needs a finite maximum, and no NaN");
            let mut gaps = largest - logits;
            if let Some(temperature) = self.temperature {
                let temperature = for_each_row(temperature, largest)?;
                graph.require(
                    (temperature.ge(0) & temperature.isfinite()).all_all(),
                    "the temperature must be at least 0, and finite",
                );
                gaps = gaps.eq(0).if_else(0, gaps / temperature.abs());
            }
            if let Some(p) = self.top_p {
                gaps = gaps.le(cut(gaps, for_each_row(p, largest)?)).if_else(gaps, f64::INFINITY);
            }
            // The Gumbel-max trick. In `f32`, the noise would have too short a tail for a large vocabulary.
            let exponential = -(-graph.uniform(DType::F64, gaps.shape())).log1p().cast(DType::F32);
            let drawn = (gaps + exponential.clamp_min(f64::from(f32::MIN_POSITIVE)).log()).argmin_keepdim(-1);
            Ok(match likeliest {
                Some((_, tokens)) => tokens.gather_unchecked(logits.axis(-1)?, drawn)?.squeeze(-1),
                None => drawn.squeeze(-1),
            })
        })
    }
}

fn for_each_row<'g>(setting: Term<'g>, like: Tensor<'g>) -> Recorded<Tensor<'g>> {
    setting.to(like.graph(), DType::F32)?.expand_to(&like.dims()?)
}

/// For each row of gaps below the largest logit, the least gap within which the tokens have the probability `p`.
fn cut<'g>(gaps: Tensor<'g>, p: Tensor<'g>) -> Tensor<'g> {
    let graph = gaps.graph();
    let weights = (-gaps).exp();
    let wanted = p * weights.sum_keepdim(-1);
    // The cut lies from `least` to `CUTS` steps above it.
    (1..=ROUNDS).fold(p.zeros_like(), |least, round| {
        let step = WIDEST_GAP / (CUTS as f64).powi(round);
        let cuts = least + graph.arange(CUTS).cast(DType::F32) * step;
        let within = gaps.unsqueeze(-2).le(cuts.unsqueeze(-1)).if_else(weights.unsqueeze(-2), 0).sum(-1);
        let too_low = within.lt(wanted).cast(DType::F32).sum_keepdim(-1);
        least + if round < ROUNDS { (too_low - 1).clamp_min(0) } else { too_low } * step
    })
}
