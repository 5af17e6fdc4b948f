//! A kernel as instructions that each work on a whole tile.
//!
//! A tile is some points with all the steps of their lanes, so a reduction is one instruction, and the cost of
//! interpreting is spread over about a thousand elements. The exception is a *streaming* kernel: a column kernel in which
//! no per-element value depends on a reduction. It reads long rows a few at a time, and keeps running totals.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::super::simd::InstructionSet;
use super::cost::Cycles;
use super::jit::{self, CodeCache, CompiledLoop, MachineCode};
use super::loop_nest;
use super::registers::RegisterLayout;
use super::strides::IndexWalker;
use super::superinstruction::{self, Superinstruction};
use super::tiling::KernelTiling;
use super::translate::{Translator, VirtualRegister};
use super::windows::TableShape;
use crate::base::DType;
use crate::compile::{Expr, FusedKernel, LoopLevel, POINT, ValueId};

/// For a quicker kernel, trying other loops costs more than they could save in many replays.
const MIN_TUNED_CYCLES: usize = 1 << 12;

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

impl TilePhase {
    pub const ALL: [Self; 4] = [Self::Prologue, Self::BeforeLane, Self::Body, Self::AfterLane];
}

pub(super) struct Bytecode {
    pub(super) guard: Vec<usize>,
    pub(super) tiling: KernelTiling,
    pub(super) layout: RegisterLayout,
    /// The instructions of each [`TilePhase`].
    pub(super) phases: [Vec<Instruction>; 4],
    /// That of each [`CompiledLoop`].
    pub(super) code: Vec<Arc<MachineCode>>,
    pub(super) cycles: Cycles,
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
    /// Unused in a store, a check or a loop.
    pub result: usize,
    pub operands: SmallVec<[usize; 3]>,
}

pub(super) enum Action {
    /// Any expression without an index. The instruction's operands stand for the expression's, in order.
    Compute(Expr),
    /// It lists its own registers, so the instruction has no operands.
    Superinstruction(Superinstruction),
    /// Several instructions as machine code. It lists its own results.
    Loop(CompiledLoop),
    /// Repeats a value that has this smaller level.
    Broadcast(LoopLevel),
    /// Copies a row kernel's first row, which is all that its prologue computes, to each row of a tile.
    RepeatRow,
    /// Describes the [windows](super::windows) of the table that is its operand.
    FindWindows(TableShape),
    /// Evaluates the index, and adds each of the last operands times its factor.
    Position {
        index: StridedIndex,
        lookup_factors: Vec<i64>,
    },
    Load {
        buffer: BufferParam,
        addressing: Addressing,
        borrowable: Borrowable,
    },
    /// The first operand is the value.
    Store {
        buffer: BufferParam,
        addressing: Addressing,
    },
    Check,
}

/// Which elements of a buffer a register may point at, in place of holding a copy. They do not change while it is in use.
#[derive(Clone, Copy)]
pub(super) enum Borrowable {
    Never,
    /// Only those of its own tile, since other tasks write the others.
    OwnElements,
    /// Also those that pad the tile to whole chunks.
    AnyElements,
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
    /// Each row of the tile has the same spans of `len` elements, at `offsets` from its base. The last operand holds the bases.
    RowSpans {
        stride: i64,
        len: usize,
        offsets: Box<[i64]>,
    },
    /// Each row has the same positions from its base, plus `offset`. The last two operands hold those, and the bases. With
    /// `windows`, the operand before them describes the table's.
    RowTable {
        offset: i64,
        windows: Option<TableShape>,
    },
}

impl Addressing {
    /// The distance between the neighbours in a span, if it has spans.
    pub fn stride(&self) -> Option<i64> {
        match self {
            Self::Strided(index) => Some(index.walker.inner.stride),
            Self::RowSpans { stride, .. } => Some(*stride),
            Self::Indirect { .. } | Self::RowTable { .. } => None,
        }
    }
}

/// An index that moves at a constant stride for many elements at a time.
pub(super) struct StridedIndex {
    pub walker: IndexWalker,
    /// Each kernel value that the index reads, and which of the instruction's operands holds it.
    pub values: SmallVec<[(ValueId, usize); 2]>,
}

impl Instruction {
    pub fn has_result(&self) -> bool {
        !matches!(self.action, Action::Store { .. } | Action::Check | Action::Loop(_))
    }

    pub fn is_reduction(&self) -> bool {
        matches!(self.action, Action::Compute(Expr::Reduce(..)))
    }

    /// The level of the elements that it goes through.
    pub fn loop_level(&self) -> LoopLevel {
        if self.is_reduction() { LoopLevel::Element } else { self.level }
    }

    fn results_mut(&mut self) -> &mut [usize] {
        let count = usize::from(self.has_result());
        match &mut self.action {
            Action::Loop(compiled) => &mut compiled.results,
            _ => &mut std::slice::from_mut(&mut self.result)[..count],
        }
    }

    /// Which of the operands are the table of an [`Addressing::RowTable`], and its windows.
    pub fn row_table(&self) -> Range<usize> {
        let Some(Addressing::RowTable { windows, .. }) = self.addressing() else { return 0..0 };
        let bases = self.operands.len() - 1;
        bases - 1 - usize::from(windows.is_some())..bases
    }

    fn addressing(&self) -> Option<&Addressing> {
        let (Action::Load { addressing, .. } | Action::Store { addressing, .. }) = &self.action else { return None };
        Some(addressing)
    }

    /// For a strided load or store with the points innermost, the number of points between the jumps of its index.
    fn period(&self) -> Option<usize> {
        let Addressing::Strided(StridedIndex { walker, .. }) = self.addressing()? else { return None };
        (walker.inner_counter == POINT).then_some(walker.inner.period)
    }
}

impl Bytecode {
    /// With an instruction set, which the machine has to have, it compiles what loops it can.
    pub(super) fn new(kernel: &FusedKernel, set: Option<InstructionSet>, cache: &mut CodeCache) -> Self {
        let translate = |kernel| Self::with_own_loops(kernel, set);
        let plain = translate(kernel);
        let others = if plain.cycles.total() < MIN_TUNED_CYCLES { Vec::new() } else { loop_nest::alternatives(kernel) };
        let all = [plain].into_iter().chain(others.iter().map(translate));
        let best = all.min_by_key(|bytecode| bytecode.cycles.total()).expect("there is the plain one");
        let code = best.phases[TilePhase::Body as usize].iter().filter_map(|instruction| match &instruction.action {
            Action::Loop(compiled) => Some(cache.get(compiled, set?)),
            _ => None,
        });
        match code.collect() {
            Ok(code) => Self { code, ..best },
            Err(error) => {
                tracing::debug!(%error, "no executable memory, so a kernel is interpreted");
                Self::new(kernel, None, cache)
            }
        }
    }

    fn with_own_loops(kernel: &FusedKernel, set: Option<InstructionSet>) -> Self {
        let Translator { virtual_registers, mut phases, is_streaming, .. } = Translator::translate(kernel, set);
        let periods = Vec::from_iter(phases.iter().flatten().filter_map(Instruction::period));
        let tiling = |compute_loops| KernelTiling::new(kernel.lanes, &periods, is_streaming, compute_loops);
        if set.is_some() {
            jit::form_loops(kernel, &tiling(0), &mut phases, virtual_registers.len());
        }
        let use_counts = use_counts(&phases, virtual_registers.len());
        let body = &mut phases[TilePhase::Body as usize];
        let groups = superinstruction::find_groups(body, &use_counts);
        let computes =
            body.iter().filter(|instruction| matches!(instruction.action, Action::Compute(_) | Action::Loop(_)));
        let tiling = tiling(computes.count() - groups.iter().map(|group| group.len() - 1).sum::<usize>());
        let layout = allocate_registers(&mut phases, &virtual_registers, &tiling);
        superinstruction::merge_groups(&mut phases[TilePhase::Body as usize], groups);
        let guard = kernel.guard.clone();
        let bytecode = Self { guard, tiling, layout, phases, code: Vec::new(), cycles: Cycles::default() };
        Self { cycles: Cycles::of(&bytecode), ..bytecode }
    }
}

/// How often each virtual register is an operand.
pub(super) fn use_counts(phases: &[Vec<Instruction>; 4], register_count: usize) -> Vec<usize> {
    let mut counts = vec![0; register_count];
    phases.iter().flatten().flat_map(|instruction| &instruction.operands).for_each(|&operand| counts[operand] += 1);
    counts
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
        for result in instruction.results_mut() {
            let (dtype, level) = class(*result);
            let reused = free.get_mut(&(dtype, level)).and_then(Vec::pop);
            assigned[*result] = reused.unwrap_or_else(|| layout.add(dtype, tiling.capacity(level)));
            *result = assigned[*result];
        }
        dead.into_iter().for_each(|(class, register)| free.entry(class).or_default().push(register));
    }
    layout
}
