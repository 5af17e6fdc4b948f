//! Ops that all ranks take part in. With one rank, each gives its operand back.

use crate::base::{DType, Error, Result, Value};
use crate::graph::{Binary, Dag, Mistake, Node, NodeId, Op, Recorded, Tensor, Trace, View};

/// How the values of all ranks become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean, for floats.
    Mean,
    /// The largest. On a GPU, a NaN may be passed over.
    Max,
    /// The smallest. On a GPU, a NaN may be passed over.
    Min,
}

impl Reduction {
    pub(crate) const ALL: [Self; 4] = [Self::Sum, Self::Mean, Self::Max, Self::Min];

    pub(crate) fn name(self) -> &'static str {
        ["sum", "mean", "max", "min"][self as usize]
    }

    fn accepts(self, dtype: DType) -> bool {
        if self == Self::Mean { dtype.is_float() } else { dtype != DType::Bool }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Collective {
    AllReduce(Reduction),
    /// The result has one more leading axis, of ranks.
    AllGather,
    /// The operand has one more leading axis, of ranks.
    ReduceScatter(Reduction),
    Broadcast {
        root: usize,
    },
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::Broadcast { .. } => "broadcast_from",
        }
    }

    pub fn reduction(self) -> Option<Reduction> {
        if let Self::AllReduce(how) | Self::ReduceScatter(how) = self { Some(how) } else { None }
    }

    /// Whether the result has the operand's shape, and so may take its bytes.
    pub fn keeps_shape(self) -> bool {
        matches!(self, Self::AllReduce(_) | Self::Broadcast { .. })
    }

    pub fn admits(self, result: &Node, operand: &Node) -> bool {
        let is_stack = |all: &Node, one: &Node| {
            all.shape.split_first().is_some_and(|(&ranks, rest)| ranks > 0 && *rest == *one.shape)
        };
        let fits = match self {
            Self::AllGather => is_stack(result, operand),
            Self::ReduceScatter(_) => is_stack(operand, result),
            Self::AllReduce(_) | Self::Broadcast { .. } => result.shape == operand.shape,
        };
        fits && result.dtype == operand.dtype && self.reduction().is_none_or(|how| how.accepts(result.dtype))
    }
}

impl<'g> Tensor<'g> {
    /// The elements reduced over all [ranks](crate::Ranks). Every rank gets the same bits.
    ///
    /// Like every collective, it cannot stand in a [`when`](crate::Graph::when) block.
    #[track_caller]
    pub fn all_reduce(self, how: Reduction) -> Self {
        self.graph().call("all_reduce", || self.collect(Collective::AllReduce(how), &self.dims()?))
    }

    /// This tensor of every rank, along a new first axis. `ranks` has to be their number.
    #[track_caller]
    pub fn all_gather(self, ranks: usize) -> Self {
        self.graph().call("all_gather", || match ranks {
            0 => Err(Mistake::argument("there is at least one rank")),
            _ => self.collect(Collective::AllGather, &[&[ranks], &self.dims()?[..]].concat()),
        })
    }

    /// This rank's slice of the [`all_reduce`](Self::all_reduce). The first axis has one for each rank, and is dropped.
    #[track_caller]
    pub fn reduce_scatter(self, how: Reduction) -> Self {
        self.graph().call("reduce_scatter", || match self.dims()?[..] {
            [ranks, ref rest @ ..] if ranks > 0 => self.collect(Collective::ReduceScatter(how), rest),
            ref found => Err(Mistake::shape("a first axis with a slice for each rank", found)),
        })
    }

    /// This tensor as the rank `root` has it.
    #[track_caller]
    pub fn broadcast_from(self, root: usize) -> Self {
        self.graph().call("broadcast_from", || self.collect(Collective::Broadcast { root }, &self.dims()?))
    }

    pub(in crate::graph) fn collect(self, op: Collective, shape: &[usize]) -> Recorded<Self> {
        if !self.graph().state.borrow().context.blocks.is_empty() {
            return Err(Mistake::argument(
                "a collective cannot stand in a `when` block, since every rank has to run it; reduce before the block, or \
                 replay a step of its own",
            ));
        }
        match op.reduction().filter(|how| !how.accepts(self.dtype())) {
            Some(Reduction::Mean) => Err(Mistake::dtype("a float type", self.dtype())),
            Some(_) => Err(Mistake::dtype("a number type", self.dtype())),
            None => self.derive(Op::Collective(op), shape, &[self]),
        }
    }

    /// The gradient for `x`, if this is that of a collective on it, and the ranks' losses add up.
    pub(in crate::graph) fn through_collective(self, op: Collective, x: Self) -> Recorded<Self> {
        match op {
            Collective::AllReduce(Reduction::Sum | Reduction::Mean) => self.collect(op, &x.dims()?),
            Collective::AllGather => self.collect(Collective::ReduceScatter(Reduction::Sum), &x.dims()?),
            Collective::ReduceScatter(Reduction::Sum) => self.collect(Collective::AllGather, &x.dims()?),
            Collective::ReduceScatter(Reduction::Mean) => {
                (self / x.size(0) as f64).collect(Collective::AllGather, &x.dims()?)
            }
            _ => Err(Mistake::argument("only sums, means and gathers over ranks have a gradient; `detach` this one")),
        }
    }
}

impl Trace {
    pub fn has_collectives(&self) -> bool {
        self.dag.ids().any(|id| matches!(self.dag[id].op, Op::Collective(_)))
    }

    /// The recording as one of `ranks` runs it. Each but the first draws from a seed of its own, and a rank that is alone has
    /// no collectives.
    pub fn for_rank(self, rank: usize, ranks: usize) -> Result<Self> {
        /// Odd, so that no two ranks share a seed.
        const SEED_STRIDE: i64 = 0x61c8_8646_80b5_83eb;
        if rank == 0 && !self.has_collectives() {
            return Ok(self);
        }
        let mut dag = Dag::default();
        let mut renumbered = Vec::<NodeId>::new();
        for id in self.dag.ids() {
            let mut node = self.dag[id].clone();
            let mut operands: Vec<_> =
                self.dag.operands(id).iter().map(|operand| renumbered[operand.index()]).collect();
            if let Op::Collective(op) = node.op {
                expect_ranks(op, &node, &dag[operands[0]], ranks)?;
                node.op = if ranks == 1 { Op::View(View::Reshape) } else { node.op };
            }
            if let (Some(_), 1.., [.., seed, _]) = (node.op.stream(), rank, &mut operands[..]) {
                let like = dag[*seed].clone();
                let shift = dag.push(
                    Node { op: Op::Literal(Value::Int(SEED_STRIDE.wrapping_mul(rank as i64))), ..like.clone() },
                    &[],
                );
                *seed = dag.push(Node { op: Op::Binary(Binary::Add), ..like }, &[*seed, shift]);
            }
            renumbered.push(dag.push(node, &operands));
        }
        Ok(self.with_dag(dag, |id| renumbered[id.index()]))
    }
}

fn expect_ranks(op: Collective, result: &Node, operand: &Node, ranks: usize) -> Result<()> {
    let wanted = match op {
        Collective::AllGather if result.shape[0] != ranks => format!("{} ranks", result.shape[0]),
        Collective::ReduceScatter(_) if operand.shape[0] != ranks => format!("{} ranks", operand.shape[0]),
        Collective::Broadcast { root } if root >= ranks => format!("a rank {root}"),
        _ => return Ok(()),
    };
    let what = result.origin.label();
    let reason = format!("it needs {wanted}, and the number of ranks is {ranks}");
    Err(Error::InvalidArgument { what, reason, at: result.origin.site.clone() })
}
