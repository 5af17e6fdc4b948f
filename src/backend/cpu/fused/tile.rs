//! Runs a routine, tile by tile.
//!
//! Everything here is inlined into one function for each instruction set, which `pulp` picks at run
//! time, so that the plain loops compile to the widest SIMD that the machine has.

use std::ops::Range;

use half::{bf16, f16};

use super::access::Access;
use super::registers::{Registers, Storage, typed};
use super::routine::{Action, Instruction, Routine, Stage};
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
    let arch = pulp::Arch::new();
    let mut storage = Storage::new(&routine.layout);
    let mut machine = Machine { routine, args, latch, registers: storage.registers() };
    let mut run = |stage: Stage, tile: Tile| {
        let instructions = &routine.stages[stage as usize];
        if !instructions.is_empty() {
            arch.dispatch(Pass { machine: &mut machine, instructions, tile });
        }
    };
    run(Stage::Prologue, [0..tiling.points, 0..tiling.steps]);
    for points in tiling.ranges(tiles) {
        run(Stage::Opening, [points.clone(), 0..tiling.steps]);
        let mut first = 0;
        while first < tiling.lanes.len {
            run(Stage::Body, [points.clone(), first..tiling.lanes.len.min(first + tiling.steps)]);
            first += tiling.steps;
        }
        run(Stage::Closing, [points, 0..tiling.steps]);
    }
}

/// Only [`run`] makes one, and its methods rely on that contract.
struct Machine<'a, 'l> {
    routine: &'a Routine,
    args: &'a [Argument],
    latch: &'a Latch<'l>,
    registers: Registers<'a>,
}

struct Pass<'m, 'a, 'l> {
    machine: &'m mut Machine<'a, 'l>,
    instructions: &'a [Instruction],
    tile: Tile,
}

impl pulp::WithSimd for Pass<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, simd: S) {
        // What a value of each reach covers.
        let tiles = [[0..1, 0..1], [self.tile[POINT].clone(), 0..1], self.tile];
        let lens = tiles.each_ref().map(|[points, steps]| points.len() * steps.len());
        for instruction in self.instructions {
            self.machine.execute(simd, instruction, &tiles, &lens);
        }
    }
}

impl Machine<'_, '_> {
    #[inline(always)]
    fn execute<S: pulp::Simd>(&mut self, simd: S, instruction: &Instruction, tiles: &[Tile; 3], lens: &[usize; 3]) {
        let &Instruction { ref action, reach, dtypes: [dtype, _], result, ref operands } = instruction;
        let registers = &mut self.registers;
        let access = Access { instruction, tile: &tiles[reach as usize] };
        let whole = &tiles[Reach::Element as usize];
        let len = lens[reach as usize];
        let is_column = self.routine.tiling.lanes.inner > 1;
        match action {
            Action::Compute(Expr::Number(param)) => registers.repeat(result, self.args[*param].value as i64),
            Action::Compute(Expr::Reduce(kind, _)) => lanes::reduce(*kind, instruction, registers, whole, is_column),
            Action::Compute(expr) => lanes::compute::<S>(expr, instruction, registers, len),
            Action::Sweep(sweep) => sweep.compute(simd, registers, len),
            Action::Spread(from) => {
                typed!(dtype, |T| match lens[*from as usize] == 1 || registers.repeated::<T>(operands[0]).is_some() {
                    true => registers.repeat(result, registers.element::<T>(operands[0], 0)),
                    false => spread::<T>(registers, [result, operands[0]], whole, is_column),
                })
            }
            Action::Position(path, factors) => access.position(registers, path, factors),
            Action::Load { buffer, route, borrows } => {
                let place = (self.args[buffer.param], route);
                // SAFETY: see the type. Only the kernel's own stores change what it borrows, and they come later.
                unsafe {
                    match buffer.dtype {
                        DType::BF16 => access.load(registers, place, false, bf16::to_f32),
                        DType::F16 => access.load(registers, place, false, f16::to_f32),
                        DType::I32 => access.load(registers, place, false, |x: i32| i64::from(x)),
                        DType::U8 => access.load(registers, place, false, |x: u8| i64::from(x)),
                        DType::Bool => access.load(registers, place, false, |x: u8| u8::from(x != 0)),
                        DType::F32 => access.load(registers, place, *borrows, |x: u32| x),
                        DType::F64 | DType::I64 => access.load(registers, place, *borrows, |x: u64| x),
                    }
                }
            }
            Action::Store { buffer, route } => {
                let place = (self.args[buffer.param], route);
                // SAFETY: see the type.
                unsafe {
                    match buffer.dtype {
                        DType::BF16 => access.store(registers, place, bf16::from_f32),
                        DType::F16 => access.store(registers, place, f16::from_f32),
                        DType::I32 => access.store(registers, place, |x: i64| x as i32),
                        DType::U8 => access.store(registers, place, |x: i64| x as u8),
                        DType::Bool => access.store(registers, place, |x: u8| x),
                        DType::F32 => access.store(registers, place, |x: u32| x),
                        DType::F64 | DType::I64 => access.store(registers, place, |x: u64| x),
                    }
                }
            }
            Action::Check => check(registers, [operands[0], operands[1], operands[2]], len, self.latch),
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
