use std::f64::consts::PI;

use super::hyper::claim_state;
use crate::base::DType;
use crate::graph::{Graph, Init, Mistake, Operand, Tensor, Term};

#[derive(Clone, Copy, Debug)]
enum DecayCurve {
    None,
    Linear { to: f64, steps: u64 },
    Cosine { to: f64, steps: u64 },
    Stepwise { factor: f64, every: u64 },
}

/// A learning rate as a function of the step: a linear warm-up to a peak, and then a decay.
///
/// [`rate`](Self::rate) computes the schedule on the device. Its step counter is then part of a checkpoint, and inside
/// a [`when`](Graph::when) block it counts only the steps that are taken.
///
/// ```
/// # use refrain::{DType, Graph, Init, optim::{AdamW, Optimizer, Schedule}};
/// # let g = Graph::new();
/// # let loss = g.param("w", DType::F32, [], Init::Zeros).get();
/// let schedule = Schedule::cosine(3e-3, 3e-4, 900).warm_up(100);
/// AdamW::new(schedule.rate(&g, "schedule")).minimize(loss);
/// assert_eq!(schedule.at(100), 3e-3);
/// # g.check().unwrap();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warm_up: u64,
    decay: DecayCurve,
}

impl Schedule {
    /// The same rate at every step.
    pub fn constant(rate: f64) -> Self {
        Self { peak: rate, warm_up: 0, decay: DecayCurve::None }
    }

    /// A straight line from `peak` to `to` over `steps`, and `to` from then on.
    pub fn linear(peak: f64, to: f64, steps: u64) -> Self {
        Self { decay: DecayCurve::Linear { to, steps }, ..Self::constant(peak) }
    }

    /// Half a cosine from `peak` to `to` over `steps`, and `to` from then on.
    pub fn cosine(peak: f64, to: f64, steps: u64) -> Self {
        Self { decay: DecayCurve::Cosine { to, steps }, ..Self::constant(peak) }
    }

    /// `peak`, times `factor` after every `every` steps. With `every` at 1 it is exponential.
    pub fn stepwise(peak: f64, factor: f64, every: u64) -> Self {
        Self { decay: DecayCurve::Stepwise { factor, every }, ..Self::constant(peak) }
    }

    /// Adds `steps` of warm-up before the decay, in which the rate rises linearly to the peak.
    pub fn warm_up(self, steps: u64) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The rate of a step, counted from 0, for [`Step::set`](crate::Step::set).
    pub fn at(&self, step: u64) -> f64 {
        let Some(decay_step) = step.checked_sub(self.warm_up) else {
            return self.peak * ((step + 1) as f64 / self.warm_up as f64);
        };
        let progress = |steps: u64| if decay_step >= steps { 1.0 } else { decay_step as f64 / steps as f64 };
        match self.decay {
            DecayCurve::None => self.peak,
            DecayCurve::Linear { to, steps } => self.peak + (to - self.peak) * progress(steps),
            DecayCurve::Cosine { to, steps } => {
                self.peak + (to - self.peak) * (0.5 - 0.5 * (PI * progress(steps)).cos())
            }
            DecayCurve::Stepwise { factor, every } => self.peak * factor.powf((decay_step / every.max(1)) as f64),
        }
    }

    /// The `f64` rate of the current step. It counts steps in the variable `<name>.step`.
    #[track_caller]
    pub fn rate<'g>(&self, graph: &'g Graph, name: impl AsRef<str>) -> Tensor<'g> {
        let name = name.as_ref();
        let rate = graph.attempt_in_scope(name, "schedule", || {
            let counter = claim_state(graph.state(format!("{name}.step"), DType::I64, [], Init::Zeros))?;
            let rate = self.rate_at(graph, counter);
            counter.set(counter + 1);
            Ok(rate)
        });
        rate.unwrap_or(Tensor::invalid(graph))
    }

    /// The `f64` rate at `step`, which may be a tensor or a variable.
    #[track_caller]
    pub fn rate_at<'g>(&self, graph: &'g Graph, step: impl Operand<'g>) -> Tensor<'g> {
        let step = Term::of(step);
        graph.call("schedule", || {
            let (end_or_factor, period) = match self.decay {
                DecayCurve::None => (0.0, 1),
                DecayCurve::Linear { to, .. } | DecayCurve::Cosine { to, .. } => (to, 1),
                DecayCurve::Stepwise { factor, every } => (factor, every),
            };
            if period == 0 || ![self.peak, end_or_factor].iter().all(|value| (0.0..f64::INFINITY).contains(value)) {
                return Err(Mistake::argument(format!(
                    "{self:?} needs finite rates of at least 0, and a period of at least 1"
                )));
            }
            let step = step.to(graph, DType::F64)?;
            let decay_step = step - self.warm_up as f64;
            let progress = |steps: u64| decay_step.ge(steps as f64).if_else(1, decay_step / steps as f64);
            let peak = graph.full(DType::F64, [], self.peak);
            let decayed = match self.decay {
                DecayCurve::None => peak,
                DecayCurve::Linear { to, steps } => peak + (to - self.peak) * progress(steps),
                DecayCurve::Cosine { to, steps } => {
                    peak + (to - self.peak) * (0.5 - 0.5 * (PI * progress(steps)).cos())
                }
                DecayCurve::Stepwise { factor, every } => {
                    peak * graph.full(DType::F64, [], factor).pow(decay_step.floor_divide(every as f64))
                }
            };
            Ok(decay_step.lt(0).if_else(peak * ((step + 1) / self.warm_up as f64), decayed))
        })
    }
}
