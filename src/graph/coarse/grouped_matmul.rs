//! Matmuls over groups of rows whose sizes are known only on the device, as for a mixture of experts.

use std::ops::Range;

use super::matmul::is_transposed;
use super::{Backprop, CoarseOp, Cost};
use crate::base::{DType, Value};
use crate::graph::infer::{Declared, Inferred, exactly, require};
use crate::graph::naive::{ErrorModel, Evaluated, floats, tabulate};
use crate::graph::{Mistake, Node, Precision, Recorded, Setting, SettingReader, Tensor, TensorType};

/// Its operands are two floats, and the `i64` end of each group. A group starts where the one before ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupedMatmul {
    pub grouped: Grouped,
    pub precision: Precision,
}

/// What a group's rows are to its matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grouped {
    /// `[rows, k]` and `[groups, k, n]` give `[rows, n]`, with zeros in the rows that are in no group.
    Rows,
    /// `[rows, m]`, transposed, and `[rows, n]` give `[groups, m, n]`. This is the gradient of the weights.
    Terms,
}

impl Grouped {
    const ALL: [Self; 2] = [Self::Rows, Self::Terms];

    pub fn name(self) -> &'static str {
        ["grouped_matmul", "grouped_matmul_dw"][self as usize]
    }
}

/// The rows of each group. Whatever `ends` hold, these are in order and within `rows`.
pub(crate) fn group_rows(ends: impl IntoIterator<Item = i64>, rows: usize) -> impl Iterator<Item = Range<usize>> {
    ends.into_iter().scan(0, move |start, end| {
        let end = end.clamp(*start as i64, rows as i64) as usize;
        Some(std::mem::replace(start, end)..end)
    })
}

impl<'g> Tensor<'g> {
    /// Multiplies each group of these `[rows, k]` by its own matrix of `weights`, which are `[groups, k, n]`.
    ///
    /// `ends` has an integer for each group, in ascending order: the row after its last. They may change with each launch, and a group
    /// may be empty. Rows after the last group give zeros. An end beyond the rows fails the launch with
    /// [`Error::CapacityExceeded`](crate::Error::CapacityExceeded).
    ///
    /// ```
    /// # use refrain::{DType, Graph};
    /// # let g = Graph::new();
    /// let tokens = g.input("tokens", DType::F32, [100, 16]);
    /// let experts = g.input("experts", DType::F32, [4, 16, 32]);
    /// let ends = g.input("counts", DType::I64, [4]).cumsum(0);
    /// assert_eq!(tokens.grouped_matmul(experts, ends).shape(), [100, 32]);
    /// ```
    #[track_caller]
    #[doc(alias("grouped_mm", "ragged_dot"))]
    pub fn grouped_matmul(self, weights: Self, ends: Self) -> Self {
        let graph = self.graph();
        graph.call("grouped_matmul", || {
            let [x, weights] = [self.expect_float()?.autocast(), graph.own(weights)?.autocast()];
            let [rows, depth] = x.dims()?[..] else { return Err(Mistake::shape("rows of [rows, k]", &x.dims()?)) };
            let [groups] = graph.own(ends)?.dims()?[..] else {
                return Err(Mistake::shape("one end for each group", &ends.dims()?));
            };
            if !matches!(weights.dims()?[..], [first, k, _] if [first, k] == [groups, depth]) {
                let wanted = format!("weights of [{groups}, {depth}, n], for {groups} groups of rows of {depth}");
                return Err(Mistake::shape(wanted, &weights.dims()?));
            }
            if weights.dtype() != x.dtype() {
                return Err(Mistake::dtype(format!("{}, the type of the rows", x.dtype()), weights.dtype()));
            }
            let op = GroupedMatmul { grouped: Grouped::Rows, precision: graph.precision().of_matmuls() };
            graph.apply(op, &[x, weights, ends.checked_offsets(rows)?])
        })
    }
}

impl CoarseOp for GroupedMatmul {
    fn name(&self) -> &'static str {
        self.grouped.name()
    }

    fn signature(&self) -> &'static str {
        match self.grouped {
            Grouped::Rows => "takes floats of one type, [rows, k] and [groups, k, n], and an i64[groups]",
            Grouped::Terms => "takes floats of one type, [rows, m] and [rows, n], and an i64[groups]",
        }
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let [left, right, ends] = exactly(operands)?;
        let [rows, width] = left.dims()?;
        let [groups] = ends.dims()?;
        require(left.dtype.is_float() && right.dtype == left.dtype && ends.dtype == DType::I64)?;
        match self.grouped {
            Grouped::Rows => {
                let [matrices, k, n] = right.dims()?;
                require([matrices, k] == [groups, width])?;
                left.tensor_type().resized(1, n)
            }
            Grouped::Terms => {
                let [terms, n] = right.dims()?;
                require(terms == rows)?;
                TensorType::new(left.dtype, &[groups, width, 0]).resized(2, n)
            }
        }
    }

    /// It counts every row as part of a group.
    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results).with_flops(super::matmul::flops(operands[0], operands[1]))
    }

    fn words() -> Vec<&'static str> {
        Grouped::ALL.map(Grouped::name).into()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { grouped: Grouped::ALL[word], precision: settings.precision()? })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        Vec::from_iter(Setting::precision(self.precision))
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>> {
        let Backprop { operands: &[left, right, ends], gradient, .. } = node else { unreachable!("it was admitted") };
        let apply = |grouped, a, b| ends.graph().apply(Self { grouped, ..*self }, &[a, b, ends]);
        Ok(Some(match (self.grouped, position) {
            (Grouped::Rows, 0) => apply(Grouped::Rows, gradient, right.t())?,
            // As for a matmul, a weight's gradient gets the weight's own layout.
            (Grouped::Rows, _) if is_transposed(right)? => apply(Grouped::Terms, gradient, left)?.t(),
            (Grouped::Rows, _) => apply(Grouped::Terms, left, gradient)?,
            (Grouped::Terms, 0) => apply(Grouped::Rows, right, gradient.t())?,
            (Grouped::Terms, _) => apply(Grouped::Rows, left, gradient)?,
        }))
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let &[(left, a), (_, b), (_, ends)] = operands else { unreachable!("it was admitted") };
        let [rows, width] = [left.shape[0], left.shape[1]];
        let n = result.shape[result.shape.len() - 1];
        let groups = Vec::from_iter(group_rows(ends.iter().map(|end| end.cast(DType::I64).int()), rows));
        let lines = tabulate(result.count() / n.max(1), result.count().max(b.len()), |line| {
            // The position of each factor in the left operand, and the row of the right one that it multiplies.
            let terms: Vec<_> = match self.grouped {
                Grouped::Rows => {
                    let group = groups.partition_point(|rows| rows.end <= line);
                    let depth = if group < groups.len() { width } else { 0 };
                    (0..depth).map(|k| (line * width + k, group * width + k)).collect()
                }
                Grouped::Terms => groups[line / width].clone().map(|row| (row * width + line % width, row)).collect(),
            };
            let mut sums = vec![0.0; n];
            for (factor, row) in terms {
                sums.iter_mut().zip(&b[row * n..]).for_each(|(sum, term)| *sum += a[factor].float() * term.float());
            }
            sums
        });
        floats(lines.concat())
    }

    fn error_model(&self, operands: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Dot { depth: operands[0].0.shape[usize::from(self.grouped == Grouped::Rows)] }
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }
}
