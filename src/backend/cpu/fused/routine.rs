//! Translates a kernel into instructions that each work on a whole tile.
//!
//! A tile is some points with all of their steps, so a reduction is one instruction, and the cost of
//! interpreting is spread over about a thousand elements. A column kernel whose elements need no
//! reduction *streams* instead: it takes long rows a few at a time, and keeps running totals.

use std::collections::{HashMap, HashSet};

use smallvec::{SmallVec, smallvec};

use super::pairs::{self, Pair, Role};
use super::registers::Layout;
use super::tiling::{Tiling, innermost};
use super::walk::{Walk, is_scattered, split_lookups};
use crate::base::DType;
use crate::compile::{Atom, Effect, Expr, Index, Kernel, POINT, Param, Reach, ValueId};

/// When an instruction runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// Once in a task: what is the same in every tile.
    Prologue,
    /// In a kernel that streams, before the first steps of some points.
    Opening,
    Body,
    /// In a kernel that streams, after their last steps.
    Closing,
}

pub(in crate::backend::cpu) struct Routine {
    pub(super) guard: Vec<usize>,
    pub(super) tiling: Tiling,
    pub(super) layout: Layout,
    /// The instructions of each [`Stage`].
    pub(super) stages: [Vec<Instruction>; 4],
}

pub(super) struct Instruction {
    pub action: Action,
    /// That of the result, and of all operands but those of a spread or a reduction.
    pub reach: Reach,
    /// The types of the result and of the first operand. Either stands in if the other is missing.
    pub dtypes: [DType; 2],
    /// Of no meaning in an effect.
    pub result: usize,
    pub operands: SmallVec<[usize; 3]>,
}

pub(super) enum Action {
    /// Anything that does not involve an index. The values that it names are the operands, in order.
    Compute(Expr),
    Pair(Pair),
    /// Repeats a value of this smaller reach.
    Spread(Reach),
    /// The last operands are added to the path, each with its factor.
    Position(Path, Vec<i64>),
    /// If it `borrows`, the value may stay where it is in memory.
    Load {
        buffer: Buffer,
        route: Route,
        borrows: bool,
    },
    /// The first operand is the value.
    Store {
        buffer: Buffer,
        route: Route,
    },
    Check,
}

#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub param: usize,
    pub dtype: DType,
}

pub(super) enum Route {
    Runs(Path),
    /// The last operand holds the positions, less this offset.
    Listed(i64),
}

pub(super) struct Path {
    pub walk: Walk,
    /// Each value that its index reads, with the number of that operand.
    pub values: SmallVec<[(ValueId, usize); 2]>,
}

impl Instruction {
    fn has_result(&self) -> bool {
        !matches!(self.action, Action::Store { .. } | Action::Check)
    }

    /// Its period along the points, if it touches memory in runs.
    fn period(&self) -> Option<usize> {
        let (Action::Load { route, .. } | Action::Store { route, .. }) = &self.action else { return None };
        let Route::Runs(Path { walk, .. }) = route else { return None };
        (walk.fast == POINT).then_some(walk.along.period)
    }
}

impl Routine {
    pub fn new(kernel: &Kernel) -> Self {
        let mut translator = Translator::new(kernel);
        for (id, role) in pairs::find(kernel).into_iter().enumerate() {
            match role {
                Role::Single => translator.value(id),
                Role::Inner => {}
                Role::Outer(pair, operands) => translator.pair(id, pair, operands),
            }
        }
        kernel.effects.iter().for_each(|effect| translator.effect(effect));

        let Translator { results, mut stages, streams, .. } = translator;
        let tiling = Tiling::new(kernel.lanes, stages.iter().flatten().filter_map(Instruction::period), streams);
        let layout = assign_registers(&mut stages, &results, &tiling);
        Self { guard: kernel.guard.clone(), tiling, layout, stages }
    }

    /// A measure of its time: instructions times elements, where starting an instruction counts for some too.
    pub(super) fn work(&self) -> usize {
        const START: usize = 128;
        let elements = self.stages.iter().flatten().map(|instruction| match instruction.reach {
            Reach::Uniform => 0,
            Reach::Point if !matches!(instruction.action, Action::Compute(Expr::Reduce(..))) => {
                self.tiling.lanes.points()
            }
            _ => self.tiling.lanes.elements(),
        });
        elements.map(|elements| elements + START).sum()
    }
}

/// What an instruction gives.
#[derive(Clone, Copy)]
struct Outcome {
    dtype: DType,
    reach: Reach,
    stage: Stage,
}

/// Maps results to registers. Each is reused after its last reader, unless a later stage has one.
fn assign_registers(stages: &mut [Vec<Instruction>; 4], results: &[Outcome], tiling: &Tiling) -> Layout {
    let mut last_reader = vec![0; results.len()];
    let staged = stages.iter().enumerate().flat_map(|(stage, all)| all.iter().map(move |each| (stage, each)));
    for (place, (stage, instruction)) in staged.enumerate() {
        for &result in &instruction.operands {
            last_reader[result] = if results[result].stage as usize == stage { place } else { usize::MAX };
        }
    }

    let (mut layout, mut assigned) = (Layout::default(), vec![0; results.len()]);
    let (kind, mut free) = (|id: usize| (results[id].dtype, results[id].reach), HashMap::<_, Vec<usize>>::new());
    for (place, instruction) in stages.iter_mut().flatten().enumerate() {
        let mut ended = SmallVec::<[_; 3]>::new();
        for operand in &mut instruction.operands {
            if last_reader[*operand] == place {
                last_reader[*operand] = usize::MAX;
                ended.push((kind(*operand), assigned[*operand]));
            }
            *operand = assigned[*operand];
        }
        // Arithmetic may overwrite its operands, which keeps fewer registers in the cache.
        if matches!(instruction.action, Action::Compute(_) | Action::Pair(_)) {
            ended.drain(..).for_each(|(kind, register)| free.entry(kind).or_default().push(register));
        }
        if instruction.has_result() {
            let (dtype, reach) = kind(instruction.result);
            let reused = free.get_mut(&(dtype, reach)).and_then(Vec::pop);
            assigned[instruction.result] = reused.unwrap_or_else(|| layout.add(dtype, tiling.capacity(reach)));
            instruction.result = assigned[instruction.result];
        }
        ended.into_iter().for_each(|(kind, register)| free.entry(kind).or_default().push(register));
    }
    layout
}

struct Translator<'a> {
    kernel: &'a Kernel,
    streams: bool,
    /// The values that effects read. An earlier store may have overwritten them in memory by then.
    read_late: HashSet<ValueId>,
    results: Vec<Outcome>,
    /// The result that holds a value, spread to some reach.
    forms: HashMap<(ValueId, Reach), usize>,
    /// The result that holds the positions of an index without an offset.
    lists: HashMap<(Index, Reach), usize>,
    stages: [Vec<Instruction>; 4],
}

impl<'a> Translator<'a> {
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
        let (value, mut operands) = (&self.kernel.values[id], SmallVec::new());
        let (dtype, reach) = (value.dtype, value.reach);
        let result = match &value.expr {
            Expr::Position(index) => self.position(index, reach),
            Expr::Load { param, index } => {
                let (buffer, route) = (self.buffer(*param), self.route(index, reach, &mut operands));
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

    fn pair(&mut self, id: ValueId, pair: Pair, operands: [ValueId; 3]) {
        let (dtype, reach) = (self.kernel.values[id].dtype, self.kernel.values[id].reach);
        let operands = operands.map(|operand| self.form(operand, reach)).into();
        let result = self.define(Action::Pair(pair), dtype, reach, operands, false);
        self.forms.insert((id, reach), result);
    }

    fn effect(&mut self, effect: &Effect) {
        let (reach, mut operands) = (effect.reach(), SmallVec::new());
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
        let (result, first) = (self.results.len(), operands.first().map_or(dtype, |&first| self.results[first].dtype));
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
