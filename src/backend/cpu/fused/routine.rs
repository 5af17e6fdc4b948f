//! A kernel as instructions that each work on a whole tile.
//!
//! A tile is some points with all of their steps, so a reduction is one instruction, and the cost of
//! interpreting is spread over about a thousand elements. A column kernel whose elements need no
//! reduction *streams* instead: it takes long rows a few at a time, and keeps running totals.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::registers::Layout;
use super::sweep::{self, Sweep};
use super::tiling::Tiling;
use super::translate::{Outcome, Translator};
use super::walk::Walk;
use crate::base::DType;
use crate::compile::{Expr, Kernel, POINT, Reach, ValueId};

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
    /// It names its own registers.
    Sweep(Sweep),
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
    pub fn has_result(&self) -> bool {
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
        let Translator { results, mut stages, streams, .. } = Translator::finished(kernel);
        let mut readers = HashMap::new();
        for &operand in stages.iter().flatten().flat_map(|instruction| &instruction.operands) {
            *readers.entry(operand).or_default() += 1;
        }
        let stretches = sweep::gather(&mut stages[Stage::Body as usize], &readers);
        let computes = stages[Stage::Body as usize].iter().filter(|each| matches!(each.action, Action::Compute(_)));
        let passes = computes.count() - stretches.iter().map(|stretch| stretch.links() - 1).sum::<usize>();
        let tiling =
            Tiling::new(kernel.lanes, stages.iter().flatten().filter_map(Instruction::period), streams, passes);
        let layout = assign_registers(&mut stages, &results, &tiling);
        sweep::join(&mut stages[Stage::Body as usize], stretches);
        Self { guard: kernel.guard.clone(), tiling, layout, stages }
    }

    /// A measure of its time: instructions times elements, where starting an instruction counts for some too.
    pub(super) fn work(&self) -> usize {
        const START: usize = 128;
        let elements = |instruction: &Instruction| match instruction.reach {
            Reach::Uniform => 0,
            Reach::Point if !matches!(instruction.action, Action::Compute(Expr::Reduce(..))) => {
                self.tiling.lanes.points()
            }
            _ => self.tiling.lanes.elements(),
        };
        let passes = |instruction: &Instruction| match &instruction.action {
            Action::Sweep(sweep) => sweep.links().div_ceil(2),
            _ => 1,
        };
        self.stages.iter().flatten().map(|instruction| passes(instruction) * elements(instruction) + START).sum()
    }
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

    let mut layout = Layout::default();
    let mut assigned = vec![0; results.len()];
    let kind = |id: usize| (results[id].dtype, results[id].reach);
    let mut free = HashMap::<_, Vec<usize>>::new();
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
        if matches!(instruction.action, Action::Compute(_)) {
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
