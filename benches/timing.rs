//! The time of a step that needs no inputs.

use std::time::Instant;

use refrain::{Engine, Result, Step};

/// The median of five rounds of about `seconds` each, in microseconds.
pub fn step_us(engine: &Engine, step: &mut Step, seconds: f64) -> Result<f64> {
    let mut seconds_per_step = |count: usize| -> Result<f64> {
        let begin = Instant::now();
        (0..count).try_for_each(|_| step.replay().map(drop))?;
        engine.sync().map(|()| begin.elapsed().as_secs_f64() / count as f64)
    };
    let count = ((seconds / seconds_per_step(3)?) as usize).max(1);
    let mut rounds = (0..5).map(|_| seconds_per_step(count)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok((1e7 * rounds[2]).round() / 10.0)
}
