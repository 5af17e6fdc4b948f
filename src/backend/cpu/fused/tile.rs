//! Runs a routine, tile by tile.

use std::ops::Range;

use half::{bf16, f16};

use super::access::Access;
use super::registers::{Registers, Storage, typed};
use super::routine::{Action, Instruction, Routine, Stage};
use super::simd::vectorized;
use super::tiling::Tile;
use super::{Argument, Latch, lanes};
use crate::base::DType;
use crate::compile::{Expr, POINT, Reach, STEP};

/// Runs the ranges of points that have the numbers `tiles`.
///
/// # Safety
/// `args` start with the kernel's. Nothing else writes what these tiles read, or touches what they write.
pub(super) unsafe fn run(routine: &Routine, tiles: Range<usize>, args: &[Argument], latch: &Latch<'_>) {
    // SAFETY: a guard's argument is one byte that the kernel may read.
    if routine.guard.iter().any(|&param| unsafe { *(args[param].value as *const u8) } == 0) {
        return;
    }
    let tiling = routine.tiling;
    let mut storage = Storage::new(&routine.layout);
    let mut machine = Machine { routine, args, latch, registers: storage.registers() };
    machine.run(Stage::Prologue, [0..tiling.points, 0..tiling.steps]);
    for points in tiling.ranges(tiles) {
        machine.run(Stage::Opening, [points.clone(), 0..tiling.steps]);
        let mut first = 0;
        while first < tiling.lanes.len {
            machine.run(Stage::Body, [points.clone(), first..tiling.lanes.len.min(first + tiling.steps)]);
            first += tiling.steps;
        }
        machine.run(Stage::Closing, [points, 0..tiling.steps]);
    }
}

/// Only [`run`] makes one, and its methods rely on that contract.
struct Machine<'a, 'l> {
    routine: &'a Routine,
    args: &'a [Argument],
    latch: &'a Latch<'l>,
    registers: Registers<'a>,
}

impl Machine<'_, '_> {
    fn run(&mut self, stage: Stage, tile: Tile) {
        let instructions = &self.routine.stages[stage as usize];
        if instructions.is_empty() {
            return;
        }
        // What a value of each reach covers.
        let tiles = [[0..1, 0..1], [tile[POINT].clone(), 0..1], tile];
        let lens = tiles.each_ref().map(|[points, steps]| points.len() * steps.len());
        for instruction in instructions {
            self.execute(instruction, &tiles, &lens);
        }
    }

    fn execute(&mut self, instruction: &Instruction, tiles: &[Tile; 3], lens: &[usize; 3]) {
        let &Instruction { ref action, reach, dtypes: [dtype, _], result, ref operands } = instruction;
        let registers = &mut self.registers;
        let access = Access { instruction, tile: &tiles[reach as usize] };
        let whole = &tiles[Reach::Element as usize];
        let len = lens[reach as usize];
        let is_column = self.routine.tiling.lanes.inner > 1;
        match action {
            Action::Compute(Expr::Number(param)) => registers.repeat(result, self.args[*param].value as i64),
            Action::Compute(Expr::Reduce(kind, _)) => lanes::reduce(*kind, instruction, registers, whole, is_column),
            Action::Compute(expr) => lanes::compute(expr, instruction, registers, len),
            Action::Sweep(sweep) => sweep.compute(registers, len),
            Action::Spread(from) => {
                typed!(dtype, |T| match lens[*from as usize] == 1 || registers.repeated::<T>(operands[0]).is_some() {
                    true => registers.repeat(result, registers.element::<T>(operands[0], 0)),
                    false => vectorized!(spread::<T>(registers, [result, operands[0]], whole, is_column)),
                })
            }
            Action::Position(path, factors) => vectorized!(access.position(registers, path, factors)),
            Action::Load { buffer, route, borrows } => {
                let place = (self.args[buffer.param], route);
                // SAFETY: see the type. Only the kernel's own stores change what it borrows, and they come later.
                unsafe {
                    match buffer.dtype {
                        DType::BF16 => vectorized!(access.load(registers, place, false, bf16::to_f32)),
                        DType::F16 => vectorized!(access.load(registers, place, false, f16::to_f32)),
                        DType::I32 => vectorized!(access.load(registers, place, false, |x: i32| i64::from(x))),
                        DType::U8 => vectorized!(access.load(registers, place, false, |x: u8| i64::from(x))),
                        DType::Bool => vectorized!(access.load(registers, place, false, |x: u8| u8::from(x != 0))),
                        DType::F32 => vectorized!(access.load(registers, place, *borrows, |x: u32| x)),
                        DType::F64 | DType::I64 => vectorized!(access.load(registers, place, *borrows, |x: u64| x)),
                    }
                }
            }
            Action::Store { buffer, route } => {
                let place = (self.args[buffer.param], route);
                // SAFETY: see the type.
                unsafe {
                    match buffer.dtype {
                        DType::BF16 => vectorized!(access.store(registers, place, bf16::from_f32)),
                        DType::F16 => vectorized!(access.store(registers, place, f16::from_f32)),
                        DType::I32 => vectorized!(access.store(registers, place, |x: i64| x as i32)),
                        DType::U8 => vectorized!(access.store(registers, place, |x: i64| x as u8)),
                        DType::Bool => vectorized!(access.store(registers, place, |x: u8| x)),
                        DType::F32 => vectorized!(access.store(registers, place, |x: u32| x)),
                        DType::F64 | DType::I64 => vectorized!(access.store(registers, place, |x: u64| x)),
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

#[inline(always)]
fn spread<T: bytemuck::Pod>(registers: &mut Registers<'_>, [to, from]: [usize; 2], tile: &Tile, is_column: bool) {
    let points = tile[POINT].len();
    let steps = tile[STEP].len();
    registers.write(
        to,
        points * steps,
        #[inline(always)]
        |registers, to: &mut [T]| {
            let values = registers.elements(from, points);
            for number in 0..if is_column { steps } else { points } {
                match is_column {
                    true => to[number * points..][..points].copy_from_slice(values),
                    false => to[number * steps..][..steps].fill(values[number]),
                }
            }
        },
    );
}

#[inline(always)]
fn check(registers: &mut Registers<'_>, [failed, keys, witnesses]: [usize; 3], len: usize, latch: &Latch<'_>) {
    registers.expand::<u8>(failed, len);
    let failed = registers.elements::<u8>(failed, len);
    if failed.iter().fold(0, |any, &failed| any | failed) == 0 {
        return;
    }
    let mut latch = latch.lock();
    for lane in (0..len).filter(|&lane| failed[lane] != 0) {
        let key = !registers.element::<u64>(keys, lane);
        if key > latch[0] {
            **latch = [key, registers.element(witnesses, lane)];
        }
    }
}
