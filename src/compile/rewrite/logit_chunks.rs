//! The `logit-chunks` pass: computes an output layer, its loss and their gradients for some rows at a time.
//!
//! With a large vocabulary and a small model, the logits are most of a step's memory. All that reads them either keeps to one
//! row, or sums over the rows, as the weight's gradient does. So each chunk of rows can be finished before the next begins.

use std::collections::{HashMap, HashSet};

use super::RuleLog;
use super::rewriter::{Rewriter, order_with};
use crate::base::shape::Lanes;
use crate::compile::{Assignment, Machine};
use crate::graph::{Binary, Dag, Node, NodeId, Op, Reduce, Round, Trace, View};

/// On the CPU, smaller logits stay whole, and no chunk has fewer rows.
const CPU_MIN_BYTES: usize = 64 << 20;
const CPU_MIN_ROWS: usize = 512;
const MAX_CHUNKS: usize = 16;

/// How a node is made of the chunks' results.
#[derive(Clone, Copy, PartialEq)]
enum Split {
    /// Each chunk has its own rows of it, and of what reads it.
    Rows,
    /// The same, but its users take it whole. It is the gradient of the layer's input.
    LastRows,
    /// The transpose of such rows, which only matmuls read.
    Columns,
    /// It is the sum of the chunks' results.
    Sum,
}

struct Chunked {
    rows: usize,
    splits: HashMap<NodeId, Split>,
    /// The keys of `splits` in order, and those of them that other nodes read.
    nodes: Vec<NodeId>,
    results: Vec<NodeId>,
}

pub(in crate::compile) fn logit_chunks(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let matmuls =
        dag.ids().filter(|&id| dag[id].op.is_matmul() && dag[id].shape.len() == 2 && dag[id].round == Round::NONE);
    let logits = matmuls.rev().max_by_key(|&id| dag[id].bytes())?;
    let chunk = chunk_rows(trace, logits, machine)?;
    let chunked = Chunked::find(trace, logits)?;
    log.fired("chunk-logits", &dag[logits]);
    let operands = chunked.nodes.iter().flat_map(|&id| dag.operands(id));
    let inputs = Vec::from_iter(operands.filter(|x| !chunked.splits.contains_key(x)));
    let order = order_with(dag, &|id| if chunked.results.contains(&id) { inputs.clone() } else { Vec::new() })?;
    let mut built = None;
    Some(Rewriter::new(trace, machine, log).rebuild_in_order(trace, &order, &mut |rewriter, id| {
        let position = chunked.results.iter().position(|&result| result == id)?;
        Some(built.get_or_insert_with(|| chunked.build(rewriter, chunk))[position])
    }))
}

/// The rows of a chunk, if the logits are as large as the variables and the forward pass before them together.
fn chunk_rows(trace: &Trace, logits: NodeId, machine: Machine) -> Option<usize> {
    let dag = &trace.dag;
    let earlier = dag.ids().filter(|&id| id < logits && (dag[id].op.coarse().is_some() || dag.is_leaf(id)));
    let is_stored = |&id: &NodeId| !matches!(dag[id].op, Op::Read(_) | Op::Literal(_) | Op::Iota);
    let variables = trace.variables.iter().map(|variable| variable.port.bytes());
    let others = earlier.filter(is_stored).map(|id| dag[id].bytes()).chain(variables).fold(0, usize::saturating_add);
    // Each chunk reads and writes the weight's gradient once more, which its matmuls have to outweigh.
    let (min_bytes, min_rows) = machine
        .gpu()
        .map_or((CPU_MIN_BYTES, CPU_MIN_ROWS), |gpu| (4 * gpu.negligible_bytes(), 16 * gpu.blocks_to_fill()));
    let [rows, bytes] = [dag[logits].shape[0], dag[logits].bytes()];
    let chunks = bytes.div_ceil((others / 4).max(min_bytes / 4)).min(MAX_CHUNKS).min(rows / min_rows);
    (bytes >= others.max(min_bytes) && chunks > 1).then(|| rows.div_ceil(chunks).next_multiple_of(min_rows.min(128)))
}

impl Chunked {
    /// It is `None` if a tensor as wide as the logits is needed whole, or if a chunk would need another's results.
    fn find(trace: &Trace, logits: NodeId) -> Option<Self> {
        let dag = &trace.dag;
        let rows = dag[logits].shape[0];
        let mut chunked =
            Self { rows, splits: HashMap::from([(logits, Split::Rows)]), nodes: vec![logits], results: Vec::new() };
        let mut follows_logits = HashSet::from([logits]);
        let mut needed_whole = HashSet::<_>::from_iter(trace.roots());
        for id in dag.ids().filter(|&id| id > logits) {
            let operands = dag.operands(id);
            if !operands.iter().any(|x| follows_logits.contains(x)) {
                continue;
            }
            let is_ready = |x: &NodeId| {
                !follows_logits.contains(x) || matches!(chunked.splits.get(x), Some(Split::Rows | Split::Columns))
            };
            match chunked.split_of(dag, id).filter(|_| operands.iter().all(is_ready) && dag[id].round == Round::NONE) {
                Some(split) => {
                    chunked.splits.insert(id, split);
                    chunked.nodes.push(id);
                }
                None => needed_whole.extend(operands),
            }
            follows_logits.insert(id);
        }
        chunked.results = chunked.nodes.iter().copied().filter(|id| needed_whole.contains(id)).collect();
        let is_small = |id: &NodeId| match chunked.splits[id] {
            Split::Columns => false,
            Split::Sum => true,
            Split::Rows | Split::LastRows => 4 * dag[*id].count() <= dag[logits].count(),
        };
        chunked.results.iter().all(is_small).then_some(chunked)
    }

    fn split_of(&self, dag: &Dag, id: NodeId) -> Option<Split> {
        let node = &dag[id];
        let operands = dag.operands(id);
        let [first, second] = [0, 1].map(|side| operands.get(side).and_then(|x| self.splits.get(x)).copied());
        // Whether all axes but the last count the rows.
        let has_rows = |node: &Node| node.shape.last().is_some_and(|&width| width * self.rows == node.count());
        let source = &dag[operands[0]];
        let is_along_rows = |axis: usize| has_rows(source) && has_rows(node) && axis + 1 == node.shape.len();
        if operands.iter().any(|x| self.splits.get(x) == Some(&Split::Columns)) {
            return (node.op.is_matmul() && [first, second] == [Some(Split::Columns), None]).then_some(Split::Sum);
        }
        match node.op {
            Op::View(View::Reshape) => Some(Split::Rows),
            Op::View(View::Broadcast) => {
                (source.count() == self.rows && has_rows(source) && has_rows(node)).then_some(Split::Rows)
            }
            Op::View(View::Slice { axis, .. }) => is_along_rows(axis).then_some(Split::Rows),
            Op::View(View::Permute(_)) => (source.shape.len() == 2 && has_rows(source)).then_some(Split::Columns),
            Op::Gather { axis } => (is_along_rows(axis) && dag[operands[1]].shape == node.shape).then_some(Split::Rows),
            Op::Reduce { kind, .. } => match Assignment::realized(id).lanes(dag) {
                Lanes { outer, inner: 1, .. } if outer == self.rows => Some(Split::Rows),
                Lanes { outer: 1, len, inner: 2.. } if len == self.rows && kind == Reduce::Sum => Some(Split::Sum),
                _ => None,
            },
            _ if node.op.is_matmul() && node.shape.len() == 2 => match [first, second] {
                [Some(_), None] if has_rows(source) => Some(Split::LastRows),
                [None, Some(_)] if has_rows(&dag[operands[1]]) => Some(Split::Sum),
                _ => None,
            },
            _ => node.op.is_elementwise().then_some(Split::Rows),
        }
    }

    /// What stands for each of `results`.
    fn build(&self, rewriter: &mut Rewriter<'_>, chunk: usize) -> Vec<NodeId> {
        let old = rewriter.old;
        let mut parts = vec![Vec::new(); self.results.len()];
        for start in (0..self.rows).step_by(chunk) {
            let mut made = HashMap::new();
            for &id in &self.nodes {
                let own = self.chunk_of(rewriter, &made, id, start, chunk.min(self.rows - start));
                made.insert(id, own);
            }
            // Storing each result at once ends the life of what it is made of.
            for (&id, parts) in self.results.iter().zip(&mut parts) {
                let node = &old[id];
                let mut part = made[&id];
                if self.splits[&id] == Split::Sum {
                    let term = rewriter.cast(node, node.dtype.wide(), part);
                    part = parts.pop().map_or(term, |sum| rewriter.apply(node, Op::Binary(Binary::Add), &[sum, term]));
                }
                let is_stored = rewriter.dag[part].op.coarse().is_some();
                parts.push(if is_stored { part } else { rewriter.apply(node, Op::Materialize, &[part]) });
            }
        }
        let whole = self.results.iter().zip(parts).map(|(&id, parts)| {
            let all = rewriter.apply(&old[id], Op::Concat { axis: 0 }, &parts);
            let all = rewriter.cast(&old[id], old[id].dtype, all);
            rewriter.reshape(&old[id], &old[id].shape, all)
        });
        whole.collect()
    }

    /// A node for `len` rows from `start` on, as a matrix.
    fn chunk_of(
        &self,
        rewriter: &mut Rewriter<'_>,
        made: &HashMap<NodeId, NodeId>,
        id: NodeId,
        start: usize,
        len: usize,
    ) -> NodeId {
        let old = rewriter.old;
        let node = &old[id];
        let split = self.splits[&id];
        let operands = Vec::from_iter(old.operands(id).into_iter().enumerate().map(|(side, x)| {
            let whole = || rewriter.new_id(x);
            match (made.get(&x), node.op.is_matmul(), split, side) {
                (Some(&own), ..) => own,
                (None, true, Split::Rows | Split::LastRows, 1) => whole(),
                (None, true, Split::Sum, 0) => {
                    let x = whole();
                    rewriter.view(node, View::Slice { axis: 1, start, step: 1 }, &[node.shape[0], len], x)
                }
                (None, ..) => {
                    let width = old[x].count() / self.rows;
                    let x = whole();
                    let matrix = rewriter.reshape(node, &[self.rows, width], x);
                    rewriter.view(node, View::Slice { axis: 0, start, step: 1 }, &[len, width], matrix)
                }
            }
        }));
        let op = match node.op {
            Op::View(View::Reshape) => return operands[0],
            Op::View(View::Slice { start, step, .. }) => Op::View(View::Slice { axis: 1, start, step }),
            Op::Gather { .. } => Op::Gather { axis: 1 },
            Op::Reduce { kind, .. } => Op::Reduce { kind, axes: if split == Split::Sum { 0..1 } else { 1..2 } },
            ref op => op.clone(),
        };
        let shape = match split {
            Split::Rows | Split::LastRows => [len, node.count() / self.rows],
            Split::Columns => [node.shape[0], len],
            Split::Sum if node.op.is_matmul() => [node.shape[0], node.shape[1]],
            Split::Sum => [1, node.count()],
        };
        rewriter.declare(node, op, node.dtype, &shape, &operands)
    }
}
