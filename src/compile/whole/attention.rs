//! Attention. It reads its operands through their views, and writes the parts of a packed gradient in place.

use std::collections::{HashMap, HashSet};

use super::{ABSENT, Call, Wholes};
use crate::base::{DType, random, shape};
use crate::compile::strides::{self, Strided};
use crate::compile::{Arg, Attend, AttendPass, Mask, Rows, Sink, Unit, VECTOR_BYTES, Work};
use crate::graph::{Attention, AttentionPart, Node, NodeId, Op, Trace};

/// The most nodes from a result to its part of a concat.
const MAX_CHAIN: usize = 5;

/// A result whose only use is, through views, as a part of a concat.
pub(super) struct Piece {
    /// The result, and those views.
    pub chain: Vec<NodeId>,
    sink: Sink,
    place: Strided<[usize; 3]>,
}

impl Piece {
    pub fn unit(&self) -> Unit {
        Unit { node: self.chain[self.chain.len() - 1], sink: self.sink }
    }
}

pub(super) fn pieces(trace: &Trace) -> HashMap<NodeId, Piece> {
    let dag = &trace.dag;
    let roots = trace.roots().collect::<HashSet<_>>();
    let is_result = |id: NodeId| matches!(dag[id].op, Op::Attention(op) if op.part != AttentionPart::Statistics);
    let mut pieces = HashMap::new();
    for concat in dag.ids() {
        let (Op::Concat { axis }, mut start) = (&dag[concat].op, 0) else { continue };
        for part in dag.operands(concat) {
            let mut chain: Vec<_> = dag.through_views(part).take(MAX_CHAIN).collect();
            chain.reverse();
            if is_result(chain[0])
                && chain.iter().all(|id| dag.only_user(*id).is_some() && !roots.contains(id))
                && let Some(place) = strides::rows_in(dag, &chain, concat, *axis, start)
            {
                pieces.insert(chain[0], Piece { chain, sink: Sink::Piece { concat, axis: *axis, start }, place });
            }
            start += dag[part].shape[*axis];
        }
    }
    pieces
}

impl Wholes<'_> {
    pub(super) fn attention(&self, id: NodeId, op: Attention) -> Call {
        let dag = &self.trace.dag;
        let all = op.operands(&dag.operands(id)).expect("the node was admitted");
        let q = &dag[all.q].shape;
        let v = &dag[all.v].shape;
        let dtype = dag[all.q].dtype;
        let placed = |Strided { node, elements, layout }, written| {
            let aligned = (elements.start * dtype.size()).is_multiple_of(VECTOR_BYTES);
            (Rows { strides: layout, aligned }, self.elements(node, &elements, written))
        };
        let operand = |id| placed(strides::rows(dag, id), false);
        let part = |wanted| {
            self.parts(id).into_iter().find(|&id| matches!(dag[id].op, Op::Attention(op) if op.part == wanted))
        };
        let result = |wanted| {
            let own = |id: NodeId| {
                let strides = shape::strides(&dag[id].shape);
                Strided { node: id, elements: 0..dag[id].count(), layout: [strides[0], strides[1], strides[2]] }
            };
            part(wanted)
                .map(|id| placed(self.pieces.get(&id).map_or_else(|| own(id), |piece| piece.place.clone()), true))
        };
        let (pass, results) = match op.part {
            AttentionPart::Values | AttentionPart::Statistics => {
                (AttendPass::Forward, [result(AttentionPart::Values), None])
            }
            AttentionPart::QueryGradient => (AttendPass::Queries, [result(op.part), None]),
            _ => (AttendPass::Keys, [AttentionPart::KeyGradient, AttentionPart::ValueGradient].map(result)),
        };
        let operands = [all.q, all.k, all.v].map(operand);
        let gradient = all.backward.map(|[gradient, ..]| operand(gradient));
        let statistics = all
            .backward
            .map(|[_, known, _]| self.read(known))
            .or_else(|| Some(self.written(part(AttentionPart::Statistics)?)));
        let mask = all.mask.map(|mask| strides::any(dag, mask));
        let attend = Attend {
            pass,
            dtype,
            tf32: self.target.uses_tf32(&Node { dtype, ..dag[id].clone() }),
            batch: q[0],
            heads: q[2],
            kv_heads: v[2],
            queries: q[1],
            keys: v[1],
            key_size: q[3],
            value_size: v[3],
            scale: op.scale,
            causal: op.causal,
            mask: mask
                .as_ref()
                .map(|mask| Mask { additive: dag[mask.node].dtype != DType::Bool, strides: mask.layout }),
            dropout: op.stream.is_some(),
            q: operands[0].0,
            k: operands[1].0,
            v: operands[2].0,
            gradient: gradient.as_ref().map(|gradient| gradient.0),
            statistics: statistics.is_some(),
            results: results.each_ref().map(|result| result.as_ref().map(|result| result.0)),
        };
        let numbers = [1, 2, 0].map(|place| all.dropout.map(|numbers| self.read(numbers[place])));
        let args = (operands.map(|(_, arg)| Some(arg)).into_iter())
            .chain([mask.map(|mask| self.elements(mask.node, &mask.elements, false))])
            .chain(numbers)
            .chain([op.stream.map(|stream| Arg::Number(random::first_place(stream))), statistics])
            .chain([gradient.map(|(_, arg)| arg), all.backward.map(|[.., products]| self.read(products))])
            .chain(results.map(|result| result.map(|(_, arg)| arg)));
        (Work::Attention(Box::new(attend)), args.map(|arg| arg.unwrap_or(ABSENT)).collect())
    }
}
