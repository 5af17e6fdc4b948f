//! A rough time for a kernel's bytecode, in cycles of one core. It chooses between loops, and sizes the tasks.

use std::cell::Cell;

use super::bytecode::{Action, Addressing, Bytecode, Instruction, TilePhase};
use super::strides::IndexWalker;
use super::tiling::{TileRanges, inner_counter};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Expr, LoopLevel, POINT, STEP};
use crate::graph::Binary;

/// To start an instruction, to evaluate an index, and to start a span or a row.
const DISPATCH: f64 = 50.0;
const EVALUATION: f64 = 40.0;
const SPAN: f64 = 6.0;
/// For each byte of a vectorised loop.
const VECTOR_BYTE: f64 = 0.025;
/// In a compiled loop: to find an argument, and for each element of an op.
const LOOP_ARG: f64 = 15.0;
const LOOP_OP: f64 = 0.02;
/// To load or store an element there costs as much as this many bytes of a vectorised loop.
const LOOP_STREAM_BYTES: f64 = 2.0;
/// The elements that a row's partial vector wastes.
const LOOP_TAIL: f64 = 8.0;
/// To gather through windows and to find them, as multiples of a vectorised loop.
const WINDOW_PASSES: f64 = 3.0;
const WINDOW_SEARCH_PASSES: f64 = 20.0;
/// For each element that is moved on its own, and for each division of integers.
const SCALAR_MOVE: f64 = 1.0;
const DIVISION: f64 = 10.0;
/// Registers beyond this many bytes leave the L1 cache, which makes a vectorised loop slower by this factor.
const L1_BYTES: usize = 48 << 10;
const L2_FACTOR: f64 = 2.0;
/// The usual number of tasks.
const TASKS: usize = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct Cycles {
    /// What each task spends before its first tile.
    pub prologue: usize,
    /// For all tiles together.
    pub tiles: usize,
}

impl Cycles {
    pub fn of(bytecode: &Bytecode) -> Self {
        let tiling = bytecode.tiling;
        let each_byte = VECTOR_BYTE * if bytecode.layout.bytes > L1_BYTES { L2_FACTOR } else { 1.0 };
        let [prologue, before, body, after] = TilePhase::ALL.map(|phase| {
            let tile =
                if phase == TilePhase::Prologue { tiling.prologue_tile() } else { [0..tiling.points, 0..tiling.steps] };
            let instructions = bytecode.phases[phase as usize].iter();
            instructions
                .map(|instruction| DISPATCH + instruction_cycles(instruction, tiling.lanes, &tile, each_byte))
                .sum::<f64>()
        });
        let tile = before + body * tiling.lanes.len.div_ceil(tiling.steps) as f64 + after;
        Self { prologue: prologue as usize, tiles: (tile * tiling.count() as f64) as usize }
    }

    pub fn total(self) -> usize {
        self.tiles.saturating_add(TASKS * self.prologue)
    }
}

fn instruction_cycles(instruction: &Instruction, lanes: Lanes, tile: &TileRanges, each_byte: f64) -> f64 {
    let tile = match instruction.loop_level() {
        LoopLevel::Uniform => return 0.0,
        LoopLevel::Point => [tile[POINT].clone(), 0..1],
        LoopLevel::Element => tile.clone(),
    };
    let [points, steps] = [POINT, STEP].map(|counter| tile[counter].len() as f64);
    let elements = points * steps;
    let one_pass = elements * each_byte * instruction.dtype.size().max(instruction.operand_dtype.size()) as f64;
    let moves = |stride: i64| if stride.abs() <= 1 { one_pass } else { elements * SCALAR_MOVE };
    match &instruction.action {
        Action::Compute(Expr::Binary(Binary::Div | Binary::Rem, ..)) if instruction.dtype == DType::I64 => {
            elements * DIVISION
        }
        Action::Broadcast(LoopLevel::Uniform) => 0.0,
        Action::Compute(Expr::Reduce(..)) | Action::Broadcast(_) => one_pass + SPAN * points.min(steps),
        Action::Compute(_) | Action::RepeatRow | Action::Check => one_pass,
        Action::Superinstruction(superinstruction) => one_pass * superinstruction.len().div_ceil(2) as f64,
        Action::Loop(compiled) => {
            let row_len = tile[inner_counter(lanes, instruction.level)].len() as f64;
            let rows = if compiled.has_rows { elements / row_len } else { 1.0 };
            let args = compiled.arg_count() as f64;
            let each_element =
                compiled.stream_count() as f64 * each_byte * LOOP_STREAM_BYTES + compiled.op_count() as f64 * LOOP_OP;
            args * LOOP_ARG + rows * (SPAN + args) + (elements + rows * LOOP_TAIL) * each_element
        }
        Action::FindWindows(_) => WINDOW_SEARCH_PASSES * one_pass,
        Action::Position { index, lookup_factors } => {
            walk_cycles(&index.walker, &tile, false).0 + one_pass * (1 + 2 * lookup_factors.len()) as f64
        }
        Action::Load { addressing, .. } | Action::Store { addressing, .. } => match addressing {
            Addressing::Strided(index) => {
                let (cycles, spans) = walk_cycles(&index.walker, &tile, true);
                let stride = index.walker.inner.stride;
                let is_uncopied = instruction.has_result() && spans == 1 && matches!(stride, 0 | 1);
                cycles + if is_uncopied { 0.0 } else { moves(stride) }
            }
            Addressing::RowSpans { stride, offsets, .. } => points * offsets.len() as f64 * SPAN + moves(*stride),
            Addressing::Indirect { .. } => elements * SCALAR_MOVE,
            Addressing::RowTable { windows: Some(_), .. } => 2.0 * points * SPAN + WINDOW_PASSES * one_pass,
            Addressing::RowTable { windows: None, .. } => points * SPAN + elements * SCALAR_MOVE,
        },
    }
}

/// The time to find the segments of a tile, or its spans, and their number.
fn walk_cycles(walker: &IndexWalker, tile: &TileRanges, by_spans: bool) -> (f64, usize) {
    let evaluations = Cell::new(0);
    let evaluate = |_, _| {
        evaluations.set(evaluations.get() + 1);
        0
    };
    let mut pieces = 0;
    walker.for_each_segment(tile, evaluate, |segment| match by_spans {
        true => walker.for_each_span(segment, |_, _| pieces += 1),
        false => pieces += 1,
    });
    (f64::from(evaluations.get()) * EVALUATION + pieces as f64 * SPAN, pieces)
}
