//! Translates a kernel's values and effects into instructions, each at the earliest stage that can run it.

use std::collections::{HashMap, HashSet};

use smallvec::{SmallVec, smallvec};

use super::routine::{Action, Buffer, Instruction, Path, Route, Stage};
use super::tiling::innermost;
use super::walk::{Walk, is_scattered, split_lookups};
use crate::base::DType;
use crate::compile::{Atom, Effect, Expr, Index, Kernel, POINT, Param, Reach, ValueId};

/// What an instruction gives.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub dtype: DType,
    pub reach: Reach,
    pub stage: Stage,
}

pub(super) struct Translator<'a> {
    kernel: &'a Kernel,
    pub streams: bool,
    /// The values that effects read. An earlier store may have overwritten them in memory by then.
    read_late: HashSet<ValueId>,
    pub results: Vec<Outcome>,
    /// The result that holds a value, spread to some reach.
    forms: HashMap<(ValueId, Reach), usize>,
    /// The result that holds the positions of an index without an offset.
    lists: HashMap<(Index, Reach), usize>,
    pub stages: [Vec<Instruction>; 4],
}

impl<'a> Translator<'a> {
    /// Translates all of a kernel. Instructions name results, which have no registers yet.
    pub fn finished(kernel: &'a Kernel) -> Self {
        let mut translator = Self::new(kernel);
        (0..kernel.values.len()).for_each(|id| translator.value(id));
        kernel.effects.iter().for_each(|effect| translator.effect(effect));
        translator
    }

    fn new(kernel: &'a Kernel) -> Self {
        let passes = kernel.passes();
        let of_values = kernel.values.iter().zip(&passes).map(|(value, &pass)| match value.expr {
            Expr::Reduce(..) => (Reach::Element, pass - 1),
            _ => (value.reach, pass),
        });
        let mut all = of_values.chain(kernel.effects.iter().map(|effect| (effect.reach(), effect.pass(&passes))));
        let is_column = kernel.lanes.len > 1 && kernel.lanes.inner > 1;
        let streams = is_column && all.all(|(reach, pass)| reach != Reach::Element || pass == 0);
        let read_late = kernel.effects.iter().flat_map(Effect::operands).collect();
        let (results, forms, lists, stages) = Default::default();
        Self { kernel, streams, read_late, results, forms, lists, stages }
    }

    fn value(&mut self, id: ValueId) {
        let value = &self.kernel.values[id];
        let mut operands = SmallVec::new();
        let dtype = value.dtype;
        let reach = value.reach;
        let result = match &value.expr {
            Expr::Position(index) => self.position(index, reach),
            Expr::Load { param, index } => {
                let buffer = self.buffer(*param);
                let route = self.route(index, reach, &mut operands);
                let action = Action::Load { buffer, route, borrows: !self.read_late.contains(&id) };
                self.define(action, dtype, reach, operands, self.moves(index, reach))
            }
            expr => {
                let wanted = if matches!(expr, Expr::Reduce(..)) { Reach::Element } else { reach };
                operands.extend(expr.operands().into_iter().map(|operand| self.form(operand, wanted)));
                self.define(Action::Compute(expr.clone()), dtype, reach, operands, wanted != reach)
            }
        };
        self.forms.insert((id, reach), result);
    }

    fn effect(&mut self, effect: &Effect) {
        let reach = effect.reach();
        let mut operands = SmallVec::new();
        let action = match effect {
            Effect::Check { .. } => {
                operands.extend(effect.operands().into_iter().map(|operand| self.form(operand, reach)));
                Action::Check
            }
            Effect::Store { param, index, value, .. } => {
                operands.push(self.form(*value, reach));
                Action::Store { buffer: self.buffer(*param), route: self.route(index, reach, &mut operands) }
            }
        };
        let stage = if self.streams && reach != Reach::Element { Stage::Closing } else { Stage::Body };
        let dtypes = [self.results[operands[0]].dtype; 2];
        self.stages[stage as usize].push(Instruction { action, reach, dtypes, result: 0, operands });
    }

    fn form(&mut self, id: ValueId, reach: Reach) -> usize {
        if let Some(&result) = self.forms.get(&(id, reach)) {
            return result;
        }
        let value = &self.kernel.values[id];
        let own = smallvec![self.forms[&(id, value.reach)]];
        let result = self.define(Action::Spread(value.reach), value.dtype, reach, own, false);
        self.forms.insert((id, reach), result);
        result
    }

    /// Whether the counters in `index` differ between tiles.
    fn moves(&self, index: &Index, reach: Reach) -> bool {
        let mut moves = reach == Reach::Element && self.kernel.lanes.inner > 1;
        index.visit(&mut |atom| moves |= matches!(atom, Atom::Axis { axis: POINT, .. }));
        moves
    }

    /// Adds an instruction at the earliest stage that has its operands. One that `moves` depends on the tile.
    fn define(
        &mut self,
        action: Action,
        dtype: DType,
        reach: Reach,
        operands: SmallVec<[usize; 3]>,
        moves: bool,
    ) -> usize {
        let is_reduced = |&operand: &usize| self.results[operand].stage >= Stage::Body;
        let stage = match &action {
            _ if !moves && operands.iter().all(|&operand| self.results[operand].stage == Stage::Prologue) => {
                Stage::Prologue
            }
            _ if !self.streams => Stage::Body,
            Action::Compute(Expr::Reduce(..)) => Stage::Body,
            Action::Spread(_) if reach == Reach::Element => Stage::Opening,
            _ if reach == Reach::Element => Stage::Body,
            _ if operands.iter().any(is_reduced) => Stage::Closing,
            _ => Stage::Opening,
        };
        let result = self.results.len();
        let first = operands.first().map_or(dtype, |&first| self.results[first].dtype);
        self.results.push(Outcome { dtype, reach, stage });
        self.stages[stage as usize].push(Instruction { action, reach, dtypes: [dtype, first], result, operands });
        result
    }

    fn buffer(&self, param: usize) -> Buffer {
        let Param::Buffer { dtype, .. } = self.kernel.params[param] else { unreachable!("only buffers are indexed") };
        Buffer { param, dtype }
    }

    /// Adds the values that `index` reads to `operands`.
    fn path(&mut self, index: Index, reach: Reach, operands: &mut SmallVec<[usize; 3]>) -> Path {
        let values = index.values().into_iter().map(|id| {
            operands.push(self.form(id, reach));
            (id, operands.len() - 1)
        });
        let values = values.collect();
        Path { values, walk: Walk::new(self.kernel, index, innermost(self.kernel.lanes, reach)) }
    }

    fn position(&mut self, index: &Index, reach: Reach) -> usize {
        let (rest, lookups) = split_lookups(self.kernel, index, innermost(self.kernel.lanes, reach));
        let mut operands = SmallVec::new();
        let path = self.path(rest, reach, &mut operands);
        operands.extend(lookups.iter().map(|&(id, _)| self.form(id, reach)));
        let factors = lookups.into_iter().map(|(_, factor)| factor).collect();
        self.define(Action::Position(path, factors), DType::I64, reach, operands, self.moves(index, reach))
    }

    fn route(&mut self, index: &Index, reach: Reach, operands: &mut SmallVec<[usize; 3]>) -> Route {
        if !is_scattered(self.kernel, index, innermost(self.kernel.lanes, reach)) {
            return Route::Runs(self.path(index.clone(), reach, operands));
        }
        // Neighbouring slices, such as the taps of a window, share one list.
        let key = (index.clone().shifted(-index.offset()), reach);
        let list = self.lists.get(&key).copied().unwrap_or_else(|| self.position(&key.0, reach));
        self.lists.insert(key, list);
        operands.push(list);
        Route::Listed(index.offset())
    }
}
