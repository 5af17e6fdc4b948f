//! Ops that all ranks take part in. With one rank, each gives its operand back.

use super::{Backprop, CoarseOp};
use crate::base::{DType, Error, Result, Value};
use crate::graph::infer::{Declared, Inferred, Misfit, exactly, require};
use crate::graph::naive::{ErrorModel, Evaluated};
use crate::graph::{Mistake, Node, Recorded, Setting, SettingReader, Tensor, TensorType};

/// How several values become one: those of all ranks in a collective, or those for one place in a
/// [`scatter_reduce`](Tensor::scatter_reduce).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean, for floats.
    Mean,
    /// The largest. A collective on a GPU may pass over a NaN.
    Max,
    /// The smallest. A collective on a GPU may pass over a NaN.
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
    const WORDS: [&str; 4] = ["all_reduce", "all_gather", "reduce_scatter", "broadcast_from"];

    pub fn reduction(self) -> Option<Reduction> {
        if let Self::AllReduce(how) | Self::ReduceScatter(how) = self { Some(how) } else { None }
    }

    /// Whether the result has the operand's shape, and so may take its bytes.
    pub fn keeps_shape(self) -> bool {
        matches!(self, Self::AllReduce(_) | Self::Broadcast { .. })
    }

    /// Checks that a node of this op can run on so many ranks.
    pub fn expect_ranks(self, result: &Node, operand: &Node, ranks: usize) -> Result<()> {
        let wanted = match self {
            Self::AllGather if result.shape[0] != ranks => format!("{} ranks", result.shape[0]),
            Self::ReduceScatter(_) if operand.shape[0] != ranks => format!("{} ranks", operand.shape[0]),
            Self::Broadcast { root } if root >= ranks => format!("a rank {root}"),
            _ => return Ok(()),
        };
        let reason = format!("it needs {wanted}, and the number of ranks is {ranks}");
        Err(Error::InvalidArgument { what: result.origin.label(), reason, at: result.origin.site.clone() })
    }
}

impl<'g> Tensor<'g> {
    /// The elements reduced over all [ranks](crate::Ranks). Every rank gets the same bits.
    ///
    /// Like every collective, it cannot stand in a [`when`](crate::Graph::when) block.
    #[track_caller]
    pub fn all_reduce(self, how: Reduction) -> Self {
        self.graph().call("all_reduce", || self.collective(Collective::AllReduce(how), &self.dims()?))
    }

    /// This tensor of every rank, along a new first axis. `ranks` has to be their number.
    #[track_caller]
    pub fn all_gather(self, ranks: usize) -> Self {
        self.graph().call("all_gather", || match ranks {
            0 => Err(Mistake::argument("there is at least one rank")),
            _ => self.collective(Collective::AllGather, &[&[ranks], &self.dims()?[..]].concat()),
        })
    }

    /// This rank's slice of the [`all_reduce`](Self::all_reduce). The first axis has one for each rank, and is dropped.
    #[track_caller]
    pub fn reduce_scatter(self, how: Reduction) -> Self {
        self.graph().call("reduce_scatter", || match self.dims()?[..] {
            [ranks, ref rest @ ..] if ranks > 0 => self.collective(Collective::ReduceScatter(how), rest),
            ref found => Err(Mistake::shape("a first axis with a slice for each rank", found)),
        })
    }

    /// This tensor as the rank `root` has it.
    #[track_caller]
    pub fn broadcast_from(self, root: usize) -> Self {
        self.graph().call("broadcast_from", || self.collective(Collective::Broadcast { root }, &self.dims()?))
    }

    pub(in crate::graph) fn collective(self, op: Collective, shape: &[usize]) -> Recorded<Self> {
        if !self.graph().state.borrow().context.blocks.is_empty() {
            return Err(Mistake::argument(
                "a collective cannot stand in a `when` block, since every rank has to run it; reduce before the block, or \
                 replay a step of its own",
            ));
        }
        match op.reduction().filter(|how| !how.accepts(self.dtype())) {
            Some(Reduction::Mean) => Err(Mistake::dtype("a float type", self.dtype())),
            Some(_) => Err(Mistake::dtype("a number type", self.dtype())),
            None => self.graph().push(op, self.dtype(), shape, &[self]),
        }
    }
}

impl CoarseOp for Collective {
    fn name(&self) -> &'static str {
        let [all_reduce, all_gather, reduce_scatter, broadcast] = Self::WORDS;
        match self {
            Self::AllReduce(_) => all_reduce,
            Self::AllGather => all_gather,
            Self::ReduceScatter(_) => reduce_scatter,
            Self::Broadcast { .. } => broadcast,
        }
    }

    fn signature(&self) -> &'static str {
        "takes one operand and keeps its type, which is a number to reduce and a float for a mean; a gather adds a \
         first axis of ranks, and a scatter drops one"
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let [x] = exactly(operands)?;
        require(self.reduction().is_none_or(|how| how.accepts(x.dtype)))?;
        match (self, &x.shape[..]) {
            (Self::AllReduce(_) | Self::Broadcast { .. }, _) => Ok(x.tensor_type()),
            (Self::AllGather, shape) => {
                let ranks = declared.size(0)?;
                require(ranks > 0).map(|()| TensorType::new(x.dtype, &[&[ranks], shape].concat()))
            }
            (Self::ReduceScatter(_), [ranks, shape @ ..]) if *ranks > 0 => Ok(TensorType::new(x.dtype, shape)),
            (Self::ReduceScatter(_), _) => Err(Misfit::Operands),
        }
    }

    fn words() -> Vec<&'static str> {
        Self::WORDS.into()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        let reduction = |settings: &mut R| {
            let chosen = settings.choice("by", &Reduction::ALL.map(Reduction::name))?;
            chosen.map(|number| Reduction::ALL[number]).ok_or_else(|| settings.missing("by"))
        };
        Ok(match Self::WORDS[word] {
            "all_reduce" => Self::AllReduce(reduction(settings)?),
            "all_gather" => Self::AllGather,
            "reduce_scatter" => Self::ReduceScatter(reduction(settings)?),
            _ => Self::Broadcast { root: settings.integer("root")?.ok_or_else(|| settings.missing("root"))? },
        })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        match *self {
            Self::AllReduce(how) | Self::ReduceScatter(how) => vec![("by", Setting::Word(how.name()))],
            Self::AllGather => Vec::new(),
            Self::Broadcast { root } => vec![("root", Setting::Integer(root))],
        }
    }

    /// The loss that is differentiated is the sum of the ranks' losses.
    fn gradient<'g>(&self, node: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        let Backprop { operands, gradient, .. } = node;
        let (gradient, transpose) = match *self {
            Self::AllReduce(Reduction::Sum | Reduction::Mean) => (gradient, *self),
            Self::AllGather => (gradient, Self::ReduceScatter(Reduction::Sum)),
            Self::ReduceScatter(Reduction::Sum) => (gradient, Self::AllGather),
            Self::ReduceScatter(Reduction::Mean) => (gradient / operands[0].size(0) as f64, Self::AllGather),
            _ => {
                let reason = "only sums, means and gathers over ranks have a gradient; `detach` this one";
                return Err(Mistake::argument(reason));
            }
        };
        gradient.collective(transpose, &operands[0].dims()?).map(Some)
    }

    fn evaluate(&self, _: &[Evaluated<'_>], _: &Node) -> Vec<Value> {
        unreachable!("the reference is one rank, which has no collectives")
    }

    fn error_model(&self, _: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Exact
    }

    /// The other ranks have a say in its result.
    fn is_foldable(&self) -> bool {
        false
    }
}
