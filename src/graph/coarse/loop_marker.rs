//! The nodes that mark a loop in a recording, whose body stands among the other nodes. `graph/loops/outline.rs` replaces them.

use super::{Backprop, Coarse, CoarseOp};
use crate::base::{DType, Value, shape};
use crate::graph::infer::{Declared, Inferred, Misfit, exactly, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated};
use crate::graph::{Node, Op, Recorded, Setting, SettingReader, Tensor, TensorType};

/// The body of a loop is all that depends on its `Start`, up to its `End`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LoopMarker {
    /// The number of the trip, as an `i64`. A reversed loop counts down to 0.
    Start { trips: usize, reversed: bool },
    /// Operands: the start, and the value in the first trip. The loop ends before a trip in which a carry that `decides` is false.
    Carry { decides: bool },
    /// Operands: the start, and a tensor with one row for each trip.
    Row,
    /// Operands: the start, and then each carry and its next value. It has no value, but a gradient passes it, and its
    /// shape is `[trips]`.
    End,
    /// The three exits take the end and a value of the body. This one is a carry after the last trip.
    Last,
    /// The value of each trip, along a new first axis. It is zero for trips that did not take place.
    Stack,
    /// The sum over the trips.
    Total,
}

impl LoopMarker {
    const ALL: [Self; 7] = [
        Self::Start { trips: 0, reversed: false },
        Self::Carry { decides: false },
        Self::Row,
        Self::End,
        Self::Last,
        Self::Stack,
        Self::Total,
    ];

    pub fn of(node: &Node) -> Option<Self> {
        if let Op::Coarse(Coarse::LoopMarker(marker)) = node.op { Some(marker) } else { None }
    }

    pub fn is_exit(self) -> bool {
        matches!(self, Self::Last | Self::Stack | Self::Total)
    }
}

fn trips_of(start: &Node) -> Result<usize, Misfit> {
    if let Some(LoopMarker::Start { trips, .. }) = LoopMarker::of(start) { Ok(trips) } else { Err(Misfit::Operands) }
}

fn is_carry(node: &Node) -> bool {
    matches!(LoopMarker::of(node), Some(LoopMarker::Carry { .. }))
}

impl CoarseOp for LoopMarker {
    fn name(&self) -> &'static str {
        match self {
            Self::Start { .. } => "loop",
            Self::Carry { .. } => "loop_carry",
            Self::Row => "loop_row",
            Self::End => "loop_end",
            Self::Last => "loop_last",
            Self::Stack => "loop_stack",
            Self::Total => "loop_total",
        }
    }

    fn signature(&self) -> &'static str {
        match self {
            Self::Start { .. } => "takes nothing, and no more trips than a tensor may have elements",
            Self::Carry { .. } => "takes a `loop` and a first value, which is a bool[] if it decides",
            Self::Row => "takes a `loop` and a tensor with one row for each trip",
            Self::End => "takes a `loop`, and then each `loop_carry` with a next value of its type and shape",
            Self::Last => "takes a `loop_end` and a `loop_carry`",
            Self::Stack => "takes a `loop_end` and a value",
            Self::Total => "takes a `loop_end` and an f32, f64 or i64 value",
        }
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        match *self {
            Self::Start { trips, .. } => {
                require(operands.is_empty() && shape::is_legal(&[trips])).map(|()| TensorType::new(DType::I64, &[]))
            }
            Self::Carry { decides } => {
                let [start, first] = exactly(operands)?;
                trips_of(start)?;
                require(!decides || first.is(DType::Bool, &[])).map(|()| first.tensor_type())
            }
            Self::Row => {
                let [start, rows] = exactly(operands)?;
                require(rows.shape.first() == Some(&trips_of(start)?))?;
                Ok(TensorType::new(rows.dtype, &rows.shape[1..]))
            }
            Self::End => {
                let (start, rest) = operands.split_first().ok_or(Misfit::Operands)?;
                let (pairs, odd) = rest.as_chunks();
                require(
                    odd.is_empty()
                        && pairs.iter().all(|[carry, next]| is_carry(carry) && next.is(carry.dtype, &carry.shape)),
                )?;
                Ok(TensorType::new(DType::F32, &[trips_of(start)?]))
            }
            Self::Last | Self::Stack | Self::Total => {
                let [end, value] = exactly(operands)?;
                require(Self::of(end) == Some(Self::End))?;
                match self {
                    Self::Stack => Ok(TensorType::new(value.dtype, &[&end.shape[..], &value.shape].concat())),
                    Self::Total => require(is_wide_number(value.dtype)).map(|()| value.tensor_type()),
                    _ => require(is_carry(value)).map(|()| value.tensor_type()),
                }
            }
        }
    }

    fn words() -> Vec<&'static str> {
        Self::ALL.iter().map(Self::name).collect()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(match Self::ALL[word] {
            Self::Start { .. } => {
                let trips = settings.integer("trips")?.ok_or_else(|| settings.missing("trips"))?;
                Self::Start { trips, reversed: settings.flag("reversed")? }
            }
            Self::Carry { .. } => Self::Carry { decides: settings.flag("decides")? },
            marker => marker,
        })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        match *self {
            Self::Start { trips, reversed } => {
                [Some(("trips", Setting::Integer(trips))), Setting::flag("reversed", reversed)]
                    .into_iter()
                    .flatten()
                    .collect()
            }
            Self::Carry { decides } => Setting::flag("decides", decides).into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Only a gradient that is taken inside the body gets here, and it stops at a carry. `graph/loops/gradient.rs` has
    /// that of a whole loop.
    fn gradient<'g>(&self, node: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        let (Self::Row, &[trip, rows]) = (self, node.operands) else { return Ok(None) };
        rows.graph()
            .apply(Op::SliceScatter { axis: 0 }, &[rows.zeros_like(), node.gradient.unsqueeze(0), trip])
            .map(Some)
    }

    fn evaluate(&self, _: &[Evaluated<'_>], _: &Node) -> Vec<Value> {
        unreachable!("loops are outlined first")
    }

    fn error_model(&self, _: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Unknown
    }

    fn is_foldable(&self) -> bool {
        false
    }
}
