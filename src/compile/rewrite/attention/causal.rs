//! Works out what a mask holds on each side of the diagonal, from the ops that make it and whatever its size.

use super::score_ops::HIDING_SCORE;
use crate::base::{DType, HostTensor, Value};
use crate::compile::rewrite::rewriter::Rewriter;
use crate::compile::{Atom, Index};
use crate::graph::{AttentionOp, AttentionOperands, Binary, Coarse, Compare, Dag, Node, NodeId, Op};
use crate::reference;

/// The most nodes of a mask's expression that are looked at, counted once for each path.
const MAX_VISITS: usize = 128;
/// Positions and their offsets stay below this, so no sum of them overflows.
const MAX_OFFSET: i64 = 1 << 24;
const QUERY: usize = 2;
const KEY: usize = 3;

/// The one value that a tensor of `[batch, heads, queries, keys]` has in each triangle, where that is known.
#[derive(Clone, Copy, Default)]
pub(super) struct Triangles {
    /// For the keys up to the query's own position.
    earlier: Option<Value>,
    later: Option<Value>,
}

pub(super) fn causal_mask(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let Op::Coarse(Coarse::Attention(op)) = node.op else { return None };
    let operands = op.operands(operands).expect("the node was admitted");
    let mask = Triangles::of(&rewriter.dag, operands.mask?);
    let is_redundant = mask.shows_earlier_keys();
    let hides_later_keys = mask.later.is_some_and(|value| match value {
        // Beside a key that is shown, a huge finite bias hides one as well as an infinite one does.
        Value::Float(bias) => bias == f64::NEG_INFINITY || (is_redundant && bias <= HIDING_SCORE),
        Value::Int(_) => !value.is_true(),
    });
    let causal = op.causal || hides_later_keys;
    let masked = !(is_redundant && (causal || mask.later == mask.earlier));
    let new = AttentionOp { causal, masked, ..op };
    let operands = AttentionOperands { mask: operands.mask.filter(|_| masked), ..operands };
    (new != op).then(|| rewriter.like(node, new.into(), &operands.list()))
}

impl Triangles {
    pub fn of(dag: &Dag, mask: NodeId) -> Self {
        let sizes = dag[mask].dims::<4>().expect("a mask has four axes");
        let mut analysis = MaskAnalysis { dag, queries: sizes[QUERY], keys: sizes[KEY], visits: 0 };
        analysis.triangles(mask, &Index::row_major(&sizes)).unwrap_or_default()
    }

    /// Whether, as a mask, it leaves the scores of the earlier keys as they are.
    pub fn shows_earlier_keys(self) -> bool {
        self.earlier.is_some_and(|value| value.is_true() == matches!(value, Value::Int(_)))
    }
}

struct MaskAnalysis<'d> {
    dag: &'d Dag,
    queries: usize,
    keys: usize,
    visits: usize,
}

impl MaskAnalysis<'_> {
    /// The node beneath the views of `id` and the position in it, if that is a plain sum of the counters.
    fn visit(&mut self, mut id: NodeId, index: &Index) -> Option<(NodeId, Index)> {
        let mut index = index.clone();
        loop {
            self.visits += 1;
            let is_plain = index.terms().iter().all(|(atom, _)| matches!(atom, Atom::Axis { .. }));
            (is_plain && self.visits <= MAX_VISITS).then_some(())?;
            let Op::View(view) = &self.dag[id].op else { return Some((id, index)) };
            let source = self.dag.operand(id);
            index = index.through(view, &self.dag[id].shape, &self.dag[source].shape);
            id = source;
        }
    }

    fn triangles(&mut self, id: NodeId, index: &Index) -> Option<Triangles> {
        let (id, index) = self.visit(id, index)?;
        let node = &self.dag[id];
        let operands = self.dag.operands(id);
        if let Op::Compare(op @ (Compare::Lt | Compare::Le)) = node.op
            && let Some(left) = self.integer(operands[0], &index)
            && let Some(right) = self.integer(operands[1], &index)
        {
            return Some(self.is_not_negative(&right.plus(&left, -1).shifted(-i64::from(op == Compare::Lt))));
        }
        match &node.op {
            &Op::Literal(value) => Some(Triangles { earlier: Some(value), later: Some(value) }),
            Op::Constant(values) => self.of_constant(values, &index),
            op if op.is_elementwise() => {
                let known = Vec::from_iter(operands.iter().map(|&x| self.triangles(x, &index).unwrap_or_default()));
                let earlier = self.folded(id, &Vec::from_iter(known.iter().map(|operand| operand.earlier)));
                let later = self.folded(id, &Vec::from_iter(known.iter().map(|operand| operand.later)));
                Some(Triangles { earlier, later })
            }
            _ => None,
        }
    }

    /// An integer tensor as a sum of the counters.
    fn integer(&mut self, id: NodeId, index: &Index) -> Option<Index> {
        let (id, index) = self.visit(id, index)?;
        let node = &self.dag[id];
        let operands = self.dag.operands(id);
        let small = |value: Value| Some(value.int()).filter(|number| (-MAX_OFFSET..MAX_OFFSET).contains(number));
        let sum = match &node.op {
            _ if !matches!(node.dtype, DType::I32 | DType::I64) => return None,
            Op::Iota => index,
            &Op::Literal(value) => Index::default().shifted(small(value)?),
            Op::Constant(values) => {
                let first = small(values.values().next()?)?;
                values.values().zip(first..).all(|(value, count)| value.int() == count).then(|| index.shifted(first))?
            }
            Op::Cast => self.integer(operands[0], &index)?,
            Op::Binary(op @ (Binary::Add | Binary::Sub)) => {
                let left = self.integer(operands[0], &index)?;
                left.plus(&self.integer(operands[1], &index)?, if *op == Binary::Add { 1 } else { -1 })
            }
            _ => return None,
        };
        (-MAX_OFFSET < sum.lower_bound() && sum.upper_bound() < MAX_OFFSET).then_some(sum)
    }

    fn is_not_negative(&self, sum: &Index) -> Triangles {
        let decided = |a: i64, b: i64| ((a < 0) == (b < 0)).then_some(Value::Int((a >= 0).into()));
        let Some([slope, _]) = steps(sum).filter(|&[down, across]| down == -across) else {
            let everywhere = decided(sum.lower_bound(), sum.upper_bound());
            return Triangles { earlier: everywhere, later: everywhere };
        };
        let at = |distance: i64| sum.offset() + slope * distance;
        Triangles {
            earlier: decided(at(0), at(self.queries as i64 - 1)),
            later: decided(at(-1), at(1 - self.keys as i64)),
        }
    }

    fn of_constant(&self, values: &HostTensor, index: &Index) -> Option<Triangles> {
        let [down, across] = steps(index).filter(|steps| !steps.contains(&0))?;
        let size = values.dtype().size();
        let element = |query: usize, key: usize| {
            let position = (index.offset() + down * query as i64 + across * key as i64) as usize;
            &values.bytes()[position * size..][..size]
        };
        let uniform = |is_later: bool| {
            let first = element(0, is_later.into());
            let holds = |query: usize| {
                let diagonal = self.keys.min(query + 1);
                if is_later { diagonal..self.keys } else { 0..diagonal }.all(|key| element(query, key) == first)
            };
            (0..self.queries).all(holds).then(|| Value::read(values.dtype(), first))
        };
        Some(Triangles { earlier: uniform(false), later: uniform(true) })
    }

    /// The value of an elementwise op, if the operands that are known decide it.
    fn folded(&self, id: NodeId, values: &[Option<Value>]) -> Option<Value> {
        let node = &self.dag[id];
        let absorbing = match node.op {
            Op::Select => return values[0].and_then(|mask| values[if mask.is_true() { 1 } else { 2 }]),
            Op::Binary(Binary::And) => Some(Value::Int(0)),
            Op::Binary(Binary::Or) => Some(Value::Int(1)),
            Op::Binary(Binary::Add) => Some(Value::Float(f64::NEG_INFINITY)),
            _ => None,
        };
        let Some(values) = values.iter().copied().collect::<Option<Vec<_>>>() else {
            return absorbing.filter(|_| values.contains(&absorbing));
        };
        Some(reference::evaluate_element(node, &values))
    }
}

/// What a step to the next query and one to the next key add to `sum`, if it depends on nothing else.
fn steps(sum: &Index) -> Option<[i64; 2]> {
    let mut steps = [0; 2];
    for &(ref atom, factor) in sum.terms() {
        let Atom::Axis { axis: axis @ (QUERY | KEY), .. } = *atom else { return None };
        steps[axis - QUERY] = factor;
    }
    Some(steps)
}
