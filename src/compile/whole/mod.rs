//! The launches of the ops that are not fused.

mod attention;
mod conv;
mod ordered;
mod product;

use std::collections::HashMap;
use std::ops::Range;

use self::attention::Piece;
pub(super) use self::product::describe;
use super::layout::{ALIGNMENT, append};
use super::lower::{Buffer, Sink, Unit};
use super::strides::{self, unreshaped};
use super::{Arg, Exchange, Launch, Region, Target, Work};
use crate::base::shape::Lanes;
use crate::graph::{Attention, AttentionPart, Custom, Dag, Epilogue, EpiloguePart, NodeId, Op, Trace};

const ABSENT: Arg<Buffer> = Arg::Number(0);

pub(super) fn memory(space: Buffer, bytes: Range<usize>, written: bool) -> Arg<Buffer> {
    Arg::Memory(Region { space, bytes, written })
}

/// The node from whose buffer the launches of `id` take its operand at `position`.
pub(super) fn source(dag: &Dag, id: NodeId, position: usize, operand: NodeId) -> NodeId {
    match &dag[id].op {
        Op::Matmul(_) | Op::Epilogue(_) if position < 2 => strides::matrix(dag, operand).node,
        Op::Attention(op) if position < 3 + usize::from(op.part.is_gradient()) => strides::rows(dag, operand).node,
        Op::Attention(op) if op.masked && position == if op.part.is_gradient() { 6 } else { 3 } => {
            strides::any(dag, operand).node
        }
        _ => unreshaped(dag, operand),
    }
}

/// The part that stands for all those which one launch gives.
fn family(op: &Op) -> Option<Op> {
    use AttentionPart::{KeyGradient, Statistics, ValueGradient, Values};
    match *op {
        Op::Attention(op @ Attention { part: Values | Statistics, .. }) => {
            Some(Op::Attention(Attention { part: Values, ..op }))
        }
        Op::Attention(op @ Attention { part: KeyGradient | ValueGradient, .. }) => {
            Some(Op::Attention(Attention { part: KeyGradient, ..op }))
        }
        Op::Epilogue(op) => Some(Op::Epilogue(Epilogue { part: EpiloguePart::Sum, ..op })),
        Op::Custom { ref op, .. } => Some(Op::Custom { op: op.clone(), part: 0 }),
        _ => None,
    }
}

pub(super) struct Wholes<'a> {
    trace: &'a Trace,
    target: Target,
    /// For the first of the parts that share a launch, all of them. For the others, none.
    parts: HashMap<NodeId, Vec<NodeId>>,
    /// Results that are written straight into a concat.
    pieces: HashMap<NodeId, Piece>,
}

impl<'a> Wholes<'a> {
    pub fn new(trace: &'a Trace, target: Target) -> Self {
        let dag = &trace.dag;
        let mut parts = HashMap::<_, Vec<_>>::new();
        let mut firsts = HashMap::new();
        for (id, family) in dag.ids().filter_map(|id| Some((id, family(&dag[id].op)?))) {
            let first = *firsts.entry((family, dag.operands(id), dag[id].origin.pass.round)).or_insert(id);
            parts.entry(id).or_default();
            parts.entry(first).or_default().push(id);
        }
        Self { trace, target, parts, pieces: attention::pieces(trace) }
    }

    /// The nodes that the launches of `id` compute. There are none if an earlier node's launches compute it.
    pub fn parts(&self, id: NodeId) -> Vec<NodeId> {
        self.parts.get(&id).cloned().unwrap_or_else(|| vec![id])
    }

    /// Each view that lies between a result and the concat that it is written into, with that result.
    pub fn passed_views(&self) -> impl Iterator<Item = (NodeId, NodeId)> {
        self.pieces.iter().flat_map(|(&id, piece)| piece.chain.iter().map(move |&view| (view, id)))
    }

    /// What the last launch of `id` stores.
    pub fn results(&self, id: NodeId) -> impl Iterator<Item = Unit> {
        self.parts(id)
            .into_iter()
            .map(|node| self.pieces.get(&node).map_or(Unit { node, sink: Sink::Own }, Piece::unit))
    }

    /// The launches that compute a node and its other parts, in order.
    pub fn launches(&self, id: NodeId) -> Vec<Launch<Buffer>> {
        let node = &self.trace.dag[id];
        let calls = match node.op {
            Op::Matmul(_) | Op::Epilogue(_) => vec![self.product(id)],
            Op::Attention(op) => vec![self.attention(id, op)],
            Op::Conv(op) => self.conv(id, op),
            Op::Cumsum { axis } => {
                let args = vec![self.read(self.trace.dag.operand(id)), self.written(id)];
                vec![(Work::Cumsum { dtype: node.dtype, lanes: Lanes::along(&node.shape, axis) }, args)]
            }
            Op::Argsort { axis, descending } => self.argsort(id, axis, descending),
            Op::ScatterAdd { axis } => self.scatter_add(id, axis),
            Op::Collective(op) => {
                let operand = self.trace.dag.operand(id);
                let parts = vec![(node.dtype, node.count().min(self.trace.dag[operand].count()))];
                vec![(Work::Collective(Exchange { op, parts }), vec![self.read(operand), self.written(id)])]
            }
            Op::Custom { ref op, .. } => vec![self.custom(id, op)],
            _ => unreachable!("`{}` is fused", node.op.name()),
        };
        let chain = |part| self.pieces.get(&part).map_or_else(|| vec![part], |piece| piece.chain.clone());
        let mut nodes: Vec<_> = self.parts(id).into_iter().flat_map(chain).collect();
        nodes.sort_unstable();
        calls.into_iter().map(|(work, args)| Launch::new(work, args, nodes.clone())).collect()
    }

    /// An output that nothing needs goes to scratch memory.
    fn custom(&self, id: NodeId, op: &Custom) -> Call {
        let dag = &self.trace.dag;
        let parts = self.parts(id);
        let mut end = 0;
        let outputs = op.outputs.iter().enumerate().map(|(number, port)| {
            match parts.iter().find(|&&own| matches!(dag[own].op, Op::Custom { part, .. } if part == number)) {
                Some(&own) => self.written(own),
                None => memory(Buffer::Scratch(id), append(&mut end, port.bytes(), ALIGNMENT)..end, true),
            }
        });
        (Work::Custom(op.clone()), dag.operands(id).into_iter().map(|input| self.read(input)).chain(outputs).collect())
    }

    fn elements(&self, of: NodeId, elements: &Range<usize>, written: bool) -> Arg<Buffer> {
        let size = self.trace.dag[of].dtype.size();
        memory(Buffer::of(self.trace, of), elements.start * size..elements.end * size, written)
    }

    fn read(&self, operand: NodeId) -> Arg<Buffer> {
        self.elements(unreshaped(&self.trace.dag, operand), &(0..self.trace.dag[operand].count()), false)
    }

    fn written(&self, id: NodeId) -> Arg<Buffer> {
        self.elements(id, &(0..self.trace.dag[id].count()), true)
    }
}

/// A launch's work and arguments.
type Call = (Work, Vec<Arg<Buffer>>);
