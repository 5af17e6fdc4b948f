//! A kernel as instructions that each work on a whole tile.
//!
//! A tile is some points with all the steps of their lanes, so a reduction is one instruction, and the cost of
//! interpreting is spread over about a thousand elements. The exception is a *streaming* kernel: a column kernel in which
//! no per-element value depends on a reduction. It reads long rows a few at a time, and keeps running totals.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::registers::RegisterLayout;
use super::strides::IndexWalker;
use super::superinstruction::{self, Superinstruction};
use super::tiling::KernelTiling;
use super::translate::{Translator, VirtualRegister};
use crate::base::DType;
use crate::compile::{Expr, FusedKernel, LoopLevel, POINT, ValueId};

/// When an instruction runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TilePhase {
    /// Once in a task, for the values that are the same in every tile.
    Prologue,
    /// In a streaming kernel, before the first steps of a range of points.
    BeforeLane,
    Body,
    /// In a streaming kernel, after the last steps of a range of points.
    AfterLane,
}

pub(in crate::backend::cpu) struct Bytecode {
    pub(super) guard: Vec<usize>,
    pub(super) tiling: KernelTiling,
    pub(super) layout: RegisterLayout,
    /// The instructions of each [`TilePhase`].
    pub(super) phases: [Vec<Instruction>; 4],
}

/// `result` and `operands` are virtual registers until [`allocate_registers`] has run, and real ones after it.
pub(super) struct Instruction {
    pub action: Action,
    /// The level of the result. The operands have it too, except in a broadcast or a reduction.
    pub level: LoopLevel,
    /// The type of the result, or of the first operand if there is no result.
    pub dtype: DType,
    /// The type of the first operand, or of the result if there is no operand.
    pub operand_dtype: DType,
    /// Unused in a store or a check.
    pub result: usize,
    pub operands: SmallVec<[usize; 3]>,
}

pub(super) enum Action {
    /// Any expression without an index. The instruction's operands stand for the expression's, in order.
    Compute(Expr),
    /// It lists its own registers, so the instruction has no operands.
    Superinstruction(Superinstruction),
    /// Repeats a value that has this smaller level.
    Broadcast(LoopLevel),
    /// Evaluates the index, and adds each of the last operands times its factor.
    Position {
        index: StridedIndex,
        lookup_factors: Vec<i64>,
    },
    /// With `may_borrow`, the register may point into the buffer and hold no copy.
    Load {
        buffer: BufferParam,
        addressing: Addressing,
        may_borrow: bool,
    },
    /// The first operand is the value.
    Store {
        buffer: BufferParam,
        addressing: Addressing,
    },
    Check,
}

#[derive(Clone, Copy)]
pub(super) struct BufferParam {
    pub param: usize,
    pub dtype: DType,
}

/// How a load or a store finds its positions.
pub(super) enum Addressing {
    Strided(StridedIndex),
    /// A gather or a scatter. The last operand holds the positions, to which `offset` is added.
    Indirect {
        offset: i64,
    },
}

/// An index that moves at a constant stride for many elements at a time.
pub(super) struct StridedIndex {
    pub walker: IndexWalker,
    /// Each kernel value that the index reads, and which of the instruction's operands holds it.
    pub values: SmallVec<[(ValueId, usize); 2]>,
}

impl Instruction {
    pub fn has_result(&self) -> bool {
        !matches!(self.action, Action::Store { .. } | Action::Check)
    }

    /// For a strided load or store with the points innermost, the number of points between the jumps of its index.
    fn period(&self) -> Option<usize> {
        let (Action::Load { addressing, .. } | Action::Store { addressing, .. }) = &self.action else { return None };
        let Addressing::Strided(StridedIndex { walker, .. }) = addressing else { return None };
        (walker.inner_counter == POINT).then_some(walker.inner.period)
    }
}

impl Bytecode {
    pub fn new(kernel: &FusedKernel) -> Self {
        let Translator { virtual_registers, mut phases, is_streaming, .. } = Translator::translate(kernel);
        let mut use_counts = vec![0; virtual_registers.len()];
        for &operand in phases.iter().flatten().flat_map(|instruction| &instruction.operands) {
            use_counts[operand] += 1;
        }
        let body = &mut phases[TilePhase::Body as usize];
        let groups = superinstruction::find_groups(body, &use_counts);
        let computes = body.iter().filter(|instruction| matches!(instruction.action, Action::Compute(_))).count();
        let compute_loops = computes - groups.iter().map(|group| group.len() - 1).sum::<usize>();
        let periods = phases.iter().flatten().filter_map(Instruction::period);
        let tiling = KernelTiling::new(kernel.lanes, periods, is_streaming, compute_loops);
        let layout = allocate_registers(&mut phases, &virtual_registers, &tiling);
        superinstruction::merge_groups(&mut phases[TilePhase::Body as usize], groups);
        Self { guard: kernel.guard.clone(), tiling, layout, phases }
    }

    /// An estimate of the kernel's time, in instructions times elements.
    pub(super) fn work(&self) -> usize {
        /// Starting an instruction costs as much as this many elements.
        const DISPATCH_COST: usize = 128;
        let elements = |instruction: &Instruction| match instruction.level {
            LoopLevel::Uniform => 0,
            LoopLevel::Point if !matches!(instruction.action, Action::Compute(Expr::Reduce(..))) => {
                self.tiling.lanes.points()
            }
            _ => self.tiling.lanes.elements(),
        };
        let weight = |instruction: &Instruction| match &instruction.action {
            Action::Superinstruction(superinstruction) => superinstruction.len().div_ceil(2),
            _ => 1,
        };
        let instructions = self.phases.iter().flatten();
        instructions.map(|instruction| weight(instruction) * elements(instruction) + DISPATCH_COST).sum()
    }
}

/// Linear-scan register allocation. A register is reused after its value's last use, unless a later phase reads the value.
fn allocate_registers(
    phases: &mut [Vec<Instruction>; 4],
    virtual_registers: &[VirtualRegister],
    tiling: &KernelTiling,
) -> RegisterLayout {
    const NEVER: usize = usize::MAX;
    let mut last_use = vec![0; virtual_registers.len()];
    let mut time = 0;
    for (phase, instructions) in phases.iter().enumerate() {
        for instruction in instructions {
            for &operand in &instruction.operands {
                last_use[operand] = if virtual_registers[operand].phase as usize == phase { time } else { NEVER };
            }
            time += 1;
        }
    }

    let mut layout = RegisterLayout::default();
    let mut assigned = vec![0; virtual_registers.len()];
    let class = |id: usize| (virtual_registers[id].dtype, virtual_registers[id].level);
    let mut free = HashMap::<_, Vec<usize>>::new();
    for (time, instruction) in phases.iter_mut().flatten().enumerate() {
        let mut dead = SmallVec::<[_; 3]>::new();
        for operand in &mut instruction.operands {
            if last_use[*operand] == time {
                // An operand that appears twice is freed once.
                last_use[*operand] = NEVER;
                dead.push((class(*operand), assigned[*operand]));
            }
            *operand = assigned[*operand];
        }
        // Arithmetic may overwrite its operands, which keeps fewer registers in the cache.
        if matches!(instruction.action, Action::Compute(_)) {
            dead.drain(..).for_each(|(class, register)| free.entry(class).or_default().push(register));
        }
        if instruction.has_result() {
            let (dtype, level) = class(instruction.result);
            let reused = free.get_mut(&(dtype, level)).and_then(Vec::pop);
            assigned[instruction.result] = reused.unwrap_or_else(|| layout.add(dtype, tiling.capacity(level)));
            instruction.result = assigned[instruction.result];
        }
        dead.into_iter().for_each(|(class, register)| free.entry(class).or_default().push(register));
    }
    layout
}
