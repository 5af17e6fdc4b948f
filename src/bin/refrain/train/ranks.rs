//! Training on the ranks of a launcher. Each takes a share of every batch, and rank 0 alone evaluates, prints and saves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use refrain::{DType, Engine, Graph, Ranks, Reduction, Step, Tensor};

use crate::{CommandError, CommandResult};

/// The ranks agree so often on whether a signal has come. Each time, they wait for their launches.
const STEPS_PER_VOTE: usize = 16;

/// The launcher's ranks, if there are several and they have a place to meet. Tasks without one, as in a sweep under srun, train alone.
pub fn of_launcher() -> CommandResult<Option<Ranks>> {
    let has_address = ["MASTER_ADDR", "NCCL_COMM_ID"].iter().any(|name| std::env::var_os(name).is_some());
    Ok(has_address.then(Ranks::from_env).transpose()?.filter(|ranks| ranks.count() > 1))
}

/// This rank's `loss`, which is the mean of `count` terms, scaled so that the mean over the ranks is that of all their terms.
pub fn weighted<'g>(loss: Tensor<'g>, count: Tensor<'g>, ranks: usize) -> Tensor<'g> {
    let total = count.all_reduce(Reduction::Sum).clamp_min(1);
    loss * (count * ranks as i64).cast(loss.dtype()) / total.cast(loss.dtype())
}

/// What the hosts of all ranks have to decide alike.
pub struct Agreement {
    /// Set by a signal to this process.
    pub is_interrupted: Arc<AtomicBool>,
    /// A step that gives the greatest of the ranks' numbers. One rank needs none.
    vote: Option<Step>,
}

impl Agreement {
    pub fn new(engine: &Engine) -> refrain::Result<Self> {
        let g = Graph::new();
        g.output("greatest", g.scalar("own", DType::I64).all_reduce(Reduction::Max));
        let vote = (engine.ranks().count() > 1).then(|| engine.capture(&g)).transpose()?;
        Ok(Self { is_interrupted: Arc::default(), vote })
    }

    fn greatest(&mut self, own: i64) -> refrain::Result<i64> {
        let Some(vote) = &mut self.vote else { return Ok(own) };
        vote.set("own", own)?;
        vote.replay()?.item("greatest")
    }

    /// Whether to stop before this step.
    pub fn stops_at(&mut self, step: usize) -> refrain::Result<bool> {
        let is_due = self.vote.is_none() || step.is_multiple_of(STEPS_PER_VOTE);
        Ok(is_due && self.greatest(self.is_interrupted.load(Ordering::Relaxed).into())? != 0)
    }

    pub fn expect_same_start(&mut self, steps_done: usize) -> CommandResult {
        let [most, fewest] = [self.greatest(steps_done as i64)?, -self.greatest(-(steps_done as i64))?];
        if most == fewest {
            return Ok(());
        }
        Err(CommandError::Failed(format!(
            "one rank resumes after step {most}, and another after step {fewest}; all have to see the same --checkpoint"
        )))
    }
}
