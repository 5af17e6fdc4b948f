//! Runs a kernel's bytecode, tile by tile.

use std::ops::Range;

use half::{bf16, f16};

use super::super::math::Numeric;
use super::super::simd::{vectorized, write_each};
use super::access::AddressedBuffer;
use super::bytecode::{Action, Borrowable, Bytecode, Instruction, TilePhase};
use super::positions::{SpanList, TileAccess, TileSpan};
use super::registers::{RegisterFile, Registers, typed};
use super::tiling::{TileRanges, inner_counter};
use super::{CpuArg, Latch, arithmetic, reduction};
use crate::base::DType;
use crate::base::Value;
use crate::compile::{Expr, LoopLevel, POINT, STEP};

/// Runs the tiles with the indices `tiles`.
///
/// # Safety
/// `args` start with the kernel's arguments. Nothing else writes what these tiles read, or touches what they write.
pub(super) unsafe fn run(
    bytecode: &Bytecode,
    tiles: Range<usize>,
    args: &[CpuArg],
    latch: &Latch<'_>,
    scratch: &mut [u8],
) {
    // SAFETY: a guard's argument is one byte that the kernel may read.
    if bytecode.guard.iter().any(|&param| unsafe { *(args[param].value as *const u8) } == 0) {
        return;
    }
    let tiling = bytecode.tiling;
    let mut register_file = RegisterFile::new(&bytecode.layout, scratch);
    let mut interpreter = TileInterpreter {
        bytecode,
        args,
        latch,
        registers: register_file.registers(),
        spans: [TileSpan::default(); _],
    };
    interpreter.run(TilePhase::Prologue, tiling.prologue_tile());
    for points in tiling.point_ranges(tiles) {
        interpreter.run(TilePhase::BeforeLane, [points.clone(), 0..tiling.steps]);
        let mut first_step = 0;
        while first_step < tiling.lanes.len {
            let steps = first_step..tiling.lanes.len.min(first_step + tiling.steps);
            interpreter.run(TilePhase::Body, [points.clone(), steps]);
            first_step += tiling.steps;
        }
        interpreter.run(TilePhase::AfterLane, [points, 0..tiling.steps]);
    }
}

/// Only [`run`] makes one, and the methods rely on that function's safety contract.
struct TileInterpreter<'a, 'l> {
    bytecode: &'a Bytecode,
    args: &'a [CpuArg],
    latch: &'a Latch<'l>,
    registers: Registers<'a>,
    spans: SpanList,
}

impl TileInterpreter<'_, '_> {
    fn run(&mut self, phase: TilePhase, tile: TileRanges) {
        let instructions = &self.bytecode.phases[phase as usize];
        if instructions.is_empty() {
            return;
        }
        let points = tile[POINT].len();
        let steps = tile[STEP].len();
        // Both are indexed by `LoopLevel`: the part of the tile that a value covers, and its number of elements.
        let tiles = [[0..1, 0..1], [tile[POINT].clone(), 0..1], tile];
        let lens = [1, points, points * steps];
        for instruction in instructions {
            self.execute(instruction, &tiles, &lens);
        }
    }

    #[inline(always)]
    fn execute(&mut self, instruction: &Instruction, tiles: &[TileRanges; 3], lens: &[usize; 3]) {
        let &Instruction { ref action, level, dtype, result, ref operands, .. } = instruction;
        let registers = &mut self.registers;
        let access = TileAccess { instruction, tile: &tiles[level as usize] };
        let tile = &tiles[LoopLevel::Element as usize];
        let len = lens[level as usize];
        let is_column = self.bytecode.tiling.lanes.inner > 1;
        match action {
            Action::Compute(Expr::Number(param)) => {
                let value = Value::read(dtype, &self.args[*param].value.to_le_bytes()[..dtype.size()]);
                typed!(dtype, |T| registers.splat(result, T::from_value(value)))
            }
            Action::Compute(Expr::Reduce(kind, _)) => reduction::reduce(*kind, instruction, registers, tile, is_column),
            Action::Compute(expr) => arithmetic::compute(expr, instruction, registers, len),
            Action::Superinstruction(superinstruction) => superinstruction.compute(registers, len),
            Action::Loop(compiled) => {
                let inner = inner_counter(self.bytecode.tiling.lanes, level);
                let row_len = if compiled.has_rows { access.tile[inner].len() } else { len };
                // SAFETY: see the type.
                unsafe {
                    access.run_loop(compiled, &self.bytecode.code[compiled.number], row_len, registers, self.args)
                }
            }
            Action::Broadcast(from_level) => typed!(dtype, |T| {
                let from = operands[0];
                if lens[*from_level as usize] == 1 || registers.splat_value::<T>(from).is_some() {
                    registers.splat(result, registers.element::<T>(from, 0))
                } else {
                    vectorized!(broadcast_points::<T>(registers, result, from, tile, is_column))
                }
            }),
            Action::RepeatRow => typed!(dtype, |T| match registers.splat_value::<T>(operands[0]) {
                Some(value) => registers.splat(result, value),
                None => registers.write::<T>(result, self.bytecode.tiling.points * len, |registers, rows| {
                    let row = registers.elements(operands[0], len);
                    rows.chunks_exact_mut(len).for_each(|to| to.copy_from_slice(row));
                }),
            }),
            Action::FindWindows(shape) => {
                registers.materialize::<i64>(operands[0], len);
                registers.write(result, shape.description_len(), |registers, description| {
                    vectorized!(shape.find_windows(registers.elements(operands[0], len), description))
                })
            }
            Action::Position { index, lookup_factors } => access.position(registers, index, lookup_factors),
            Action::Load { buffer, addressing, borrowable } => {
                let from = AddressedBuffer { buffer: self.args[buffer.param], addressing };
                macro_rules! load {
                    ($borrowable:expr, $widen:expr) => {
                        access.load(registers, &mut self.spans, from, $borrowable, $widen)
                    };
                }
                // SAFETY: see the type. Only the kernel's own stores change borrowed memory, and they come after its users.
                unsafe {
                    match buffer.dtype {
                        DType::BF16 => load!(Borrowable::Never, bf16::to_f32),
                        DType::F16 => load!(Borrowable::Never, f16::to_f32),
                        DType::I32 => load!(Borrowable::Never, |x: i32| i64::from(x)),
                        DType::U8 => load!(Borrowable::Never, |x: u8| i64::from(x)),
                        DType::Bool => load!(Borrowable::Never, |x: u8| u8::from(x != 0)),
                        DType::F32 => load!(*borrowable, |x: u32| x),
                        DType::F64 | DType::I64 => load!(*borrowable, |x: u64| x),
                    }
                }
            }
            Action::Store { buffer, addressing } => {
                let to = AddressedBuffer { buffer: self.args[buffer.param], addressing };
                macro_rules! store {
                    ($narrow:expr) => {
                        access.store(registers, &mut self.spans, to, $narrow)
                    };
                }
                // SAFETY: see the type.
                unsafe {
                    match buffer.dtype {
                        DType::BF16 => store!(bf16::from_f32),
                        DType::F16 => store!(f16::from_f32),
                        DType::I32 => store!(|x: i64| x as i32),
                        DType::U8 => store!(|x: i64| x as u8),
                        DType::Bool => store!(|x: u8| x),
                        DType::F32 => store!(|x: u32| x),
                        DType::F64 | DType::I64 => store!(|x: u64| x),
                    }
                }
            }
            Action::Check => {
                let latch = self.latch;
                vectorized!(check(registers, [operands[0], operands[1], operands[2]], len, latch))
            }
        }
    }
}

/// Repeats each point's value along the point's lane.
#[inline(always)]
fn broadcast_points<T: bytemuck::Pod>(
    registers: &mut Registers<'_>,
    to: usize,
    from: usize,
    tile: &TileRanges,
    is_column: bool,
) {
    let points = tile[POINT].len();
    let steps = tile[STEP].len();
    registers.write(
        to,
        points * steps,
        #[inline(always)]
        |registers, to: &mut [T]| {
            let values = registers.elements(from, points);
            for row in 0..if is_column { steps } else { points } {
                match is_column {
                    true => to[row * points..][..points].copy_from_slice(values),
                    false => {
                        let value = values[row];
                        write_each(&mut to[row * steps..][..steps], |_| value)
                    }
                }
            }
        },
    );
}

/// Offers each failed element to the latch, which keeps the least key.
#[inline(always)]
fn check(registers: &mut Registers<'_>, [failed, keys, witnesses]: [usize; 3], len: usize, latch: &Latch<'_>) {
    registers.materialize::<u8>(failed, len);
    let failed = registers.elements::<u8>(failed, len);
    if failed.iter().fold(0, |any, &failed| any | failed) == 0 {
        return;
    }
    let mut latch = latch.lock();
    for element in (0..len).filter(|&element| failed[element] != 0) {
        let inverted_key = !registers.element::<u64>(keys, element);
        if inverted_key > latch[0] {
            **latch = [inverted_key, registers.element(witnesses, element)];
        }
    }
}
