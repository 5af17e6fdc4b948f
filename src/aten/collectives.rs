//! The collectives of `torch.distributed`, as `python/refrain/_collectives.py` records them.
//!
//! Ranks record on their own, with other sizes perhaps, and still have to run the same collectives in the same order. So each
//! collective carries one more element, which it takes from the result of the one before. The compiler can then neither
//! reorder, join nor drop any.

use super::Lowering;
use super::call::Call;
use crate::base::shape;
use crate::graph::{Mistake, Recorded, Reduction, Tensor};

impl<'g> Lowering<'g> {
    /// One collective on the elements of all `tensors`. Its elements fill the call's results in turn.
    pub(super) fn collective(&mut self, call: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
        let graph = self.graph;
        let ranks = self.program.ranks;
        let dtype = call.dtype();
        let kind = call.text("kind").unwrap_or_default();
        let rows = if kind == "reduce_scatter" { ranks } else { 1 };
        let mut parts = Vec::from_iter(call.tensors("tensors")?.into_iter().map(|x| x.reshape((1, -1))));
        if rows > 1 {
            parts = vec![graph.concat(&parts, 1).reshape((rows, -1))];
        }
        parts.push(self.token.unwrap_or_else(|| graph.zeros(dtype, [1, 1])).cast(dtype).broadcast_to([rows, 1]));
        let operand = graph.concat(&parts, 1);
        let how = match call.text("how") {
            Some("mean") => Reduction::Mean,
            Some("max") => Reduction::Max,
            Some("min") => Reduction::Min,
            _ => Reduction::Sum,
        };
        let result = match kind {
            "all_reduce" => operand.all_reduce(how),
            "all_gather" => operand.all_gather(ranks).reshape((ranks, -1)),
            "reduce_scatter" => operand.reduce_scatter(how).reshape((1, -1)),
            "broadcast" => operand.broadcast_from(call.size("root")?),
            _ => return Err(Mistake::argument("there is no such collective")),
        };
        self.token = Some(result.slice(0, ..1).slice(1, -1..));

        let elements = result.slice(1, ..-1).flatten(0);
        let mut end = 0;
        let wanted = (0..).map_while(|number| call.result(number));
        let pieces = wanted.map(|wanted| {
            let count = shape::count(&wanted.shape);
            end += count;
            elements.narrow(0, (end - count) as i64, count).reshape_to(&wanted.shape)
        });
        pieces.collect()
    }
}
