//! A step as the device ran it: when each launch started and ended, and the driver's view of the graph.

use std::ops::Range;

use crate::backend::{Times, cuda};
use crate::base::{Error, Result};
use crate::compile::Target;
use crate::runtime::{Device, Step};

/// CUPTI's default buffer is 3.2 MB, so at this multiple each takes 0.8 GB of device memory.
pub(in crate::runtime) const MAX_BUFFER_MULTIPLE: usize = 256;

/// When each launch of a plan ran, in some replays.
#[derive(Clone, Debug)]
pub(crate) struct Timings {
    /// For each replay, for each launch of the plan: start and end in nanoseconds since that replay's
    /// first start. `None` if it was skipped (untaken `when`) or its record was lost.
    ///
    /// On a GPU, a guarded kernel outside a conditional node is never skipped. It starts, exits at once, and has a time
    /// for that.
    pub replays: Vec<Vec<Option<Range<u64>>>>,
    /// Records that CUPTI dropped, or could not give a time. Unless it is zero, the rest may be wrong too.
    pub dropped: u64,
}

impl Timings {
    /// Scales the three buffers that CUPTI allocates when it is attached. [`Step::timed`] is too late for those.
    ///
    /// It has to precede the process's first engine on `device`. It does nothing on the CPU.
    #[track_caller]
    pub(crate) fn reserve(device: &Device, buffer_multiple: usize) -> Result<()> {
        check_multiple(buffer_multiple)?;
        if device.target() == Target::Cpu { Ok(()) } else { cuda::scale_trace_buffers(buffer_multiple) }
    }
}

impl Step {
    /// Waits for earlier launches, and then times `replays` real replays, which are queued back to back.
    ///
    /// `feed` is called before each replay with its number, and must not replay the step itself. `buffer_multiple`
    /// scales the device buffers that CUPTI adds meanwhile. [`Timings::reserve`] scales the initial ones.
    #[track_caller]
    pub(crate) fn timed(
        &mut self,
        replays: usize,
        buffer_multiple: usize,
        feed: &mut dyn FnMut(&mut Step, usize) -> Result<()>,
    ) -> Result<Timings> {
        check_multiple(buffer_multiple)?;
        self.finish()?;
        self.engine.sync()?;
        let timer = self.ring.frames[0].executable.start_timer(buffer_multiple)?;
        let mut queued = Ok(());
        // A loop, since `#[track_caller]` does not pass through a closure to `replay`.
        for number in 0..replays {
            queued = feed(self, number);
            if queued.is_ok() {
                queued = self.replay().map(drop);
            }
            if queued.is_err() {
                break;
            }
        }
        // Even after an error, the timer must outlast the launches that it watches.
        self.finish().and(queued)?;
        let (replays, dropped) = timer.stop()?;
        Ok(Timings { replays: replays.into_iter().map(relative_to_first_start).collect(), dropped })
    }

    /// The step's CUDA graph as the driver describes it, in Graphviz's DOT language.
    ///
    /// Unlike the plan, it shows the kernels that cuBLASLt chose, and the conditional nodes. It is an
    /// error on the CPU and with [`Execution::Stream`](crate::Execution::Stream), which have no such graph.
    #[track_caller]
    pub fn driver_dot(&self) -> Result<String> {
        self.engine.ensure_alive()?;
        self.ring.frames[0].executable.driver_dot()
    }
}

#[track_caller]
fn check_multiple(multiple: usize) -> Result<()> {
    if (1..=MAX_BUFFER_MULTIPLE).contains(&multiple) {
        return Ok(());
    }
    let reason = format!("it must be from 1 to {MAX_BUFFER_MULTIPLE}, not {multiple}");
    Err(Error::argument("the buffer multiple", reason))
}

fn relative_to_first_start(times: Times) -> Times {
    let first = times.iter().flatten().map(|time| time.start).min().unwrap_or(0);
    times.into_iter().map(|time| time.map(|time| time.start - first..time.end - first)).collect()
}
