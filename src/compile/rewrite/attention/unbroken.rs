//! Tells from a mask's ops whether the true elements of each row lie side by side, whatever the step's inputs are.
//!
//! They do in a comparison of numbers that only rise or only fall along the row, such as positions or a running count of
//! documents, and in the conjunction of such comparisons. Sums of positions are taken not to overflow.

use crate::base::DType;
use crate::compile::Index;
use crate::graph::{Binary, Coarse, Compare, Dag, Fold, NodeId, Op, Scan, ScanKind, Unary};

/// The most nodes that are looked at, counted once for each path.
const MAX_VISITS: usize = 128;

pub(super) fn is_unbroken(dag: &Dag, mask: NodeId, axis: usize) -> bool {
    dag[mask].dtype == DType::Bool
        && Row { dag, axis, visits: 0 }.is_unbroken(mask, &Index::row_major(&dag[mask].shape))
}

struct Row<'d> {
    dag: &'d Dag,
    /// The loop counter that goes along it.
    axis: usize,
    visits: usize,
}

impl Row<'_> {
    fn visit(&mut self, id: NodeId, index: &Index) -> Option<(NodeId, Index)> {
        self.visits += 1;
        let (id, index) = (self.visits <= MAX_VISITS).then(|| index.beneath_views(self.dag, id))?;
        index.slope(self.axis).map(|_| (id, index))
    }

    fn is_unbroken(&mut self, id: NodeId, index: &Index) -> bool {
        let Some((id, index)) = self.visit(id, index) else { return false };
        let operands = self.dag.operands(id);
        match self.dag[id].op {
            Op::Binary(Binary::And) => operands.iter().all(|&x| self.is_unbroken(x, &index)),
            Op::Compare(Compare::Eq) => self.trend_of_sum([operands[0], operands[1]], -1, &index).is_some(),
            _ => self.trend(id, &index).is_some(),
        }
    }

    /// 1 if an integer or a boolean never falls along the row, -1 if it never rises, and 0 if it stays as it is.
    fn trend(&mut self, id: NodeId, index: &Index) -> Option<i64> {
        let (id, index) = self.visit(id, index)?;
        let dag = self.dag;
        let node = &dag[id];
        let operands = dag.operands(id);
        let slope = index.slope(self.axis)?.signum();
        let is_position = |x: NodeId| matches!(dag[x].dtype, DType::I32 | DType::I64);
        match node.op {
            _ if slope == 0 => Some(0),
            Op::Literal(_) => Some(0),
            _ if node.dtype.is_float() => None,
            Op::Iota => Some(slope),
            Op::Constant(ref values) => values.values().map(|value| value.int()).is_sorted().then_some(slope),
            Op::Cast if is_position(id) && dag[operands[0]].dtype.size() <= node.dtype.size() => {
                self.trend(operands[0], &index)
            }
            Op::Unary(Unary::Not) => self.trend(operands[0], &index).map(|trend| -trend),
            Op::Binary(Binary::Add) if is_position(id) => self.trend_of_sum([operands[0], operands[1]], 1, &index),
            Op::Binary(Binary::Sub) if is_position(id) => self.trend_of_sum([operands[0], operands[1]], -1, &index),
            Op::Compare(Compare::Lt | Compare::Le) => self.trend_of_sum([operands[1], operands[0]], -1, &index),
            Op::Coarse(Coarse::Scan(Scan { kind: ScanKind::Fold(Fold::Sum), axis, reversed: false })) => {
                let counts = dag[operands[0]].op == Op::Cast && dag[dag.operand(operands[0])].dtype == DType::Bool;
                let coordinates = index.coordinates(&node.shape);
                let leaves_lane =
                    (0..coordinates.len()).any(|other| other != axis && coordinates[other].depends_on(self.axis));
                (counts && !leaves_lane).then_some(slope)
            }
            _ => None,
        }
    }

    /// That of `a + sign * b`.
    fn trend_of_sum(&mut self, [a, b]: [NodeId; 2], sign: i64, index: &Index) -> Option<i64> {
        let first = self.trend(a, index)?;
        let second = sign * self.trend(b, index)?;
        (first * second >= 0).then_some((first + second).signum())
    }
}
