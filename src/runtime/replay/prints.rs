//! Shows the tensors that a launch has printed.

use std::io::Write;

use super::ring::Ring;
use crate::backend::Backend;
use crate::base::{HostTensor, Result};
use crate::graph::{printed_label, taken_flag};

/// A tensor of more elements is shown in part, so it gets statistics too.
const MAX_LISTED: usize = 32;

impl Ring {
    /// Writes the prints of the frame's launch to standard error.
    ///
    /// # Safety
    /// The launch has finished, and the frame has not been handed out again.
    pub unsafe fn show_prints(&self, frame: usize, launch: u64, backend: &dyn Backend) -> Result<()> {
        let outputs = &self.plan.trace.outputs;
        // SAFETY: passed on from the caller.
        let read = |number: usize| unsafe {
            self.frames[frame].read_port(&outputs[number].0, self.plan.frame.outputs[number], backend)
        };
        for (number, (port, _)) in outputs.iter().enumerate() {
            let Some(label) = printed_label(&port.name) else { continue };
            if self.output_numbers.get(&taken_flag(&port.name)).map_or(Ok(vec![1]), |&flag| read(flag))? != [0] {
                let tensor = HostTensor::from_bytes(port.dtype, &port.shape, read(number)?);
                let line = format!("launch {launch}: {} = {tensor:?}{}\n", label.escape_debug(), statistics(&tensor));
                _ = std::io::stderr().write_all(line.as_bytes());
            }
        }
        Ok(())
    }
}

fn statistics(tensor: &HostTensor) -> String {
    if tensor.len() <= MAX_LISTED {
        return String::new();
    }
    let finite = || tensor.values().map(|value| value.float()).filter(|x| x.is_finite());
    let count = finite().count();
    let [min, max] = [f64::min, f64::max].map(|pick| finite().fold(f64::NAN, pick) as f32);
    let mean = (finite().sum::<f64>() / count as f64) as f32;
    format!(", min {min:?}, max {max:?}, mean {mean:?}, {} not finite", tensor.len() - count)
}
