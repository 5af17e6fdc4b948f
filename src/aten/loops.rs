//! Loops, as `python/refrain/_loops.py` records them: a `loop`, the calls of one trip, and a `loop_end`.
//!
//! PyTorch's autograd differentiates a trip, so the gradient arrives as a second loop.

use super::Lowering;
use super::call::Call;
use super::program::RecordedCall;
use crate::base::DType;
use crate::graph::{Recorded, Tensor};

/// The number of calls of the loop that `calls` start with, or else 1.
pub(super) fn extent(calls: &[RecordedCall]) -> usize {
    let mut depth = 0;
    let is_last = |call: &RecordedCall| {
        depth += i32::from(call.op == "loop") - i32::from(call.op == "loop_end");
        depth == 0
    };
    1 + calls.iter().position(is_last).expect("a recording has only whole loops")
}

impl<'g> Lowering<'g> {
    /// The results of `end`: the last carries, the stacks and the totals.
    pub(super) fn scan(
        &mut self,
        start: &'g RecordedCall,
        body: &'g [RecordedCall],
        end: &'g RecordedCall,
    ) -> Recorded<Vec<Tensor<'g>>> {
        let graph = self.graph;
        let call = Call::new(graph, self.program, start, &mut self.buffers)?;
        let stacked = end.args["stacked"].as_array().map_or(0, Vec::len);
        let mut trip = |carries: Vec<_>, row: Vec<_>| {
            let recorded = graph.attempt("scan", || {
                // The first result only ties the end to its start.
                self.write_results(start, [vec![graph.ones(DType::Bool, [])], carries, row].concat())?;
                self.lower_all(body);
                let call = Call::new(graph, self.program, end, &mut self.buffers)?;
                let summed = call.tensors("summed")?.into_iter().map(|term| term.cast(term.dtype().wide()));
                Ok((call.tensors("next")?, call.tensors("stacked")?.into_iter().chain(summed).collect()))
            });
            recorded.unwrap_or_default()
        };
        let [first, rows] = [call.tensors("first")?, call.tensors("rows")?];
        graph.scan_with_totals((call.size("trips")?, call.flag("reverse")?), [&first, &rows], stacked, &mut trip)
    }
}
