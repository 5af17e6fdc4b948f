//! Specialises a recording, which is the same for all ranks, for one rank.

use super::{Binary, Coarse, Dag, Node, NodeId, Op, Trace, View};
use crate::base::{Result, Value};

/// Odd, so that no two ranks share a seed.
const SEED_STRIDE: i64 = 0x61c8_8646_80b5_83eb;

impl Trace {
    pub fn has_collectives(&self) -> bool {
        self.dag.ids().any(|id| self.dag[id].op.is_collective())
    }

    /// The recording as `rank` runs it, out of `ranks`. Each rank but the first offsets the random seed. With a single
    /// rank, collectives become reshapes.
    pub fn for_rank(self, rank: usize, ranks: usize) -> Result<Self> {
        if rank == 0 && !self.has_collectives() {
            return Ok(self);
        }
        let mut dag = Dag::default();
        let mut new_ids = Vec::<NodeId>::new();
        for id in self.dag.ids() {
            let mut node = self.dag[id].clone();
            let mut operands: Vec<_> = self.dag.operands(id).iter().map(|operand| new_ids[operand.index()]).collect();
            if let Op::Coarse(Coarse::Collective(op)) = node.op {
                op.expect_ranks(&node, &dag[operands[0]], ranks)?;
                if ranks == 1 {
                    node.op = Op::View(View::Reshape);
                }
            }
            if rank > 0
                && node.op.stream().is_some()
                && let [.., seed, _counter] = &mut operands[..]
            {
                let like = dag[*seed].clone();
                let shift = Op::Literal(Value::Int(SEED_STRIDE.wrapping_mul(rank as i64)));
                let shift = dag.push(Node { op: shift, ..like.clone() }, &[]);
                *seed = dag.push(Node { op: Op::Binary(Binary::Add), ..like }, &[*seed, shift]);
            }
            new_ids.push(dag.push(node, &operands));
        }
        Ok(self.with_dag(dag, |id| new_ids[id.index()]))
    }
}
