//! Sorts, and scatters, the large ones of which sort their indices.

use super::{Call, Wholes, memory};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::layout::{ALIGNMENT, append};
use crate::compile::{Arg, Buffer, Scatter, SortPass, Target, Work};
use crate::graph::NodeId;

/// A GPU searches all indices for each row of a scatter's result, up to these numbers of indices, and of pairs.
const SEARCHED_INDICES: usize = 2048;
const SEARCHED_PAIRS: usize = 1 << 21;

impl Wholes<'_> {
    pub(super) fn argsort(&self, id: NodeId, axis: usize, descending: bool) -> Vec<Call> {
        let dag = &self.trace.dag;
        let keys = self.trace.dag.operand(id);
        let dtype = dag[keys].dtype;
        let lanes = Lanes::along(&dag[keys].shape, axis);
        let whole = SortPass { dtype, lanes, descending, from: 1, to: lanes.len, kept: dag[id].shape[axis] };
        self.sort(whole, id, [self.read(keys), self.written(id)])
    }

    pub(super) fn scatter_add(&self, id: NodeId, axis: usize) -> Vec<Call> {
        let dag = &self.trace.dag;
        let dtype = dag[id].dtype;
        let size = dag[id].shape[axis];
        let operands = dag.operands(id);
        let lanes = Lanes::along(&dag[operands[0]].shape, axis);
        let len = lanes.len;
        let given = [self.read(operands[0]), self.read(operands[1])];
        let scatter = Scatter { dtype, lanes, size, shared: dag[operands[1]].count() == len, chunk: None };
        if self.target == Target::Cpu || !scatter.shared || (len <= SEARCHED_INDICES && len * size <= SEARCHED_PAIRS) {
            return vec![(Work::ScatterAdd(scatter), [&given[..], &[self.written(id)]].concat())];
        }
        // A row then adds up to two chunks one by one, and the sums of all others.
        let chunk = (len.isqrt() / 2).next_power_of_two().max(16);
        let scatter = Scatter { chunk: Some(chunk), ..scatter };
        let word = DType::I64.size();
        // The passes of the sort take the start of the scratch memory: two orders, each padded to whole runs.
        let mut end = 4 * len * word;
        let sizes = [len * word, (size + 1) * word, lanes.points() * len.div_ceil(chunk) * dtype.size()];
        let ranges = sizes.map(|bytes| append(&mut end, bytes, ALIGNMENT)..end);
        let scratch = |part: usize, written| memory(Buffer::Scratch(id), ranges[part].clone(), written);

        let indices = Lanes { outer: 1, len, inner: 1 };
        let whole = SortPass { dtype: DType::I64, lanes: indices, descending: false, from: 1, to: len, kept: len };
        let mut calls = self.sort(whole, id, [given[1].clone(), scratch(0, true)]);
        calls.push((
            Work::ScatterChunks(scatter),
            [&given[..], &[scratch(0, false), scratch(1, true), scratch(2, true)]].concat(),
        ));
        calls.push((
            Work::ScatterAdd(scatter),
            [&given[..], &[self.written(id)], &[0, 1, 2].map(|part| scratch(part, false))].concat(),
        ));
        calls
    }

    /// The launches of a sort. A GPU finds an element's place by searching the other runs that it merges
    /// with, so it merges only a few at a time. Passes take turns at two parts of their scratch memory.
    fn sort(&self, whole: SortPass, id: NodeId, [keys, result]: [Arg<Buffer>; 2]) -> Vec<Call> {
        const FIRST_RUN: usize = 128;
        const MERGED: usize = 16;
        let first = if self.target == Target::Cpu { whole.to } else { FIRST_RUN };
        let longer = std::iter::successors(Some(first), |run| Some(run * MERGED)).take_while(|&run| run < whole.to);
        let runs: Vec<_> = [1].into_iter().chain(longer).chain([whole.to]).collect();
        let bytes = |run: usize| whole.runs_of(run).elements() * DType::I64.size();
        let part = runs[1..runs.len() - 1].iter().map(|&run| bytes(run)).max().unwrap_or(0);
        let scratch = |pass: usize, written| {
            let start = (pass + 1) % 2 * part;
            memory(Buffer::Scratch(id), start..start + bytes(runs[pass]), written)
        };
        let passes = (1..runs.len()).map(|pass| {
            let mut args = vec![keys.clone(), if pass + 1 < runs.len() { scratch(pass, true) } else { result.clone() }];
            args.extend((pass > 1).then(|| scratch(pass - 1, false)));
            (Work::Sort(SortPass { from: runs[pass - 1], to: runs[pass], ..whole }), args)
        });
        passes.collect()
    }
}
