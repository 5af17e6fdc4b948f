//! Runs a routine, tile by tile: the instructions that touch memory or know the tile's shape.
//!
//! Everything here is inlined into one function for each instruction set, which `pulp` picks at run
//! time, so that the plain loops compile to the widest SIMD that the machine has.

use std::ops::Range;

use half::{bf16, f16};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::lanes::{self, Register, each_type};
use super::routine::{Action, Instruction, Routine, Walk, innermost};
use crate::base::DType;
use crate::compile::{Expr, POINT, Reach, STEP};

/// Below this many instructions times elements, waking another thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 17;

/// An address with the bytes that may be touched there, or a number.
#[derive(Clone, Copy)]
pub(super) struct Argument {
    pub value: u64,
    pub bytes: usize,
}

/// The latch's key and witness.
pub(super) type Latch<'a> = Mutex<&'a mut [u64; 2]>;

impl Routine {
    /// # Safety
    /// `args` start with this kernel's, and nothing else writes their bytes, or reads those that it
    /// writes, during the call.
    pub unsafe fn run(&self, args: &[Argument], latch: &Latch<'_>) {
        // SAFETY: a guard's argument is one byte that the kernel may read.
        if self.guard.iter().any(|&param| unsafe { *(args[param].value as *const u8) } == 0) {
            return;
        }
        let tiles = self.lanes.points().div_ceil(self.tile_points);
        let shares = (self.lanes.elements() * self.body.len() / PARALLEL_WORK)
            .clamp(1, tiles.min(2 * rayon::current_num_threads()));
        (0..shares).into_par_iter().for_each(|share| {
            let registers = self.registers.iter().map(|&(dtype, len)| Register::new(dtype, len)).collect();
            let tiles = tiles * share / shares..tiles * (share + 1) / shares;
            pulp::Arch::new().dispatch(Share {
                routine: self,
                args,
                latch,
                registers,
                tiles,
                points: 0..self.tile_points,
            });
        });
    }
}

/// One thread's tiles. Each writes positions of its own, so threads never write the same bytes.
struct Share<'a, 'l> {
    routine: &'a Routine,
    args: &'a [Argument],
    latch: &'a Latch<'l>,
    registers: Vec<Register>,
    tiles: Range<usize>,
    /// The points of the current tile.
    points: Range<usize>,
}

impl pulp::WithSimd for Share<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(mut self, _: S) {
        let (routine, size) = (self.routine, self.routine.tile_points);
        // The prologue runs as one more tile, so that `execute` is inlined only once.
        for tile in std::iter::once(None).chain(self.tiles.clone().map(Some)) {
            if let Some(tile) = tile {
                self.points = tile * size..routine.lanes.points().min((tile + 1) * size);
            }
            for instruction in if tile.is_some() { &routine.body } else { &routine.prologue } {
                self.execute(instruction);
            }
        }
    }
}

impl Share<'_, '_> {
    #[inline(always)]
    fn execute(&mut self, instruction: &Instruction) {
        let mut result =
            instruction.result.map(|register| std::mem::take(&mut self.registers[register])).unwrap_or_default();
        let (lanes, points) = (self.routine.lanes, self.points.len());
        let len = self.routine.len_of(instruction.reach, points);
        let operand = |position: usize| &self.registers[instruction.operands[position]];
        match &instruction.action {
            Action::Compute(Expr::Number(param)) => result.ints_mut()[0] = self.args[*param].value as i64,
            Action::Compute(Expr::Reduce(kind, _)) => lanes::reduce(*kind, &mut result, operand(0), points, lanes),
            Action::Compute(expr) => lanes::compute(expr, &mut result, operand, len),
            Action::Spread(from) => each_type!((&mut result, operand(0)), |to, values| match (from, lanes.inner) {
                (Reach::Uniform, _) => to[..len].fill(values[0]),
                (_, 1) => {
                    for (lane, &value) in to[..len].chunks_exact_mut(lanes.len).zip(values) {
                        lane.fill(value);
                    }
                }
                _ => {
                    for row in to[..len].chunks_exact_mut(points) {
                        row.copy_from_slice(&values[..points]);
                    }
                }
            }),
            Action::Position(walk) => {
                for (run, first) in self.runs(instruction, walk) {
                    for (i, slot) in result.ints_mut()[run].iter_mut().enumerate() {
                        *slot = first + i as i64 * walk.stride;
                    }
                }
            }
            Action::Load { param, dtype, walk } => {
                let place = (instruction, self.args[*param], walk);
                match (dtype, &mut result) {
                    (DType::BF16, Register::F32(to)) => self.load(place, to, bf16::to_f32),
                    (DType::F16, Register::F32(to)) => self.load(place, to, f16::to_f32),
                    (DType::I32, Register::I64(to)) => self.load(place, to, |x: i32| x.into()),
                    (DType::U8, Register::I64(to)) => self.load(place, to, |x: u8| x.into()),
                    (_, Register::F32(to)) => self.load(place, to, |x| x),
                    (_, Register::F64(to)) => self.load(place, to, |x| x),
                    (_, Register::I64(to)) => self.load(place, to, |x| x),
                    (_, Register::Bool(to)) => self.load(place, to, |x: u8| x != 0),
                }
            }
            Action::Store { param, dtype, walk } => {
                let place = (instruction, self.args[*param], walk);
                match (dtype, operand(0)) {
                    (DType::BF16, Register::F32(from)) => self.store(place, from, bf16::from_f32),
                    (DType::F16, Register::F32(from)) => self.store(place, from, f16::from_f32),
                    (DType::I32, Register::I64(from)) => self.store(place, from, |x| x as i32),
                    (DType::U8, Register::I64(from)) => self.store(place, from, |x| x as u8),
                    (_, Register::F32(from)) => self.store(place, from, |x| x),
                    (_, Register::F64(from)) => self.store(place, from, |x| x),
                    (_, Register::I64(from)) => self.store(place, from, |x| x),
                    (_, Register::Bool(from)) => self.store(place, from, |x| x),
                }
            }
            Action::Check => check(&operand(0).bools()[..len], operand(1).ints(), operand(2).ints(), self.latch),
        }
        if let Some(register) = instruction.result {
            self.registers[register] = result;
        }
    }

    /// The stretches of a register along which `walk` has its stride, each with its first position.
    #[inline(always)]
    fn runs(&self, instruction: &Instruction, walk: &Walk) -> impl Iterator<Item = (Range<usize>, i64)> {
        let lanes = self.routine.lanes;
        let fast = innermost(lanes, instruction.reach);
        let points = if instruction.reach == Reach::Uniform { 0..1 } else { self.points.clone() };
        let steps = 0..if instruction.reach == Reach::Element { lanes.len } else { 1 };
        let (slow, bounds) = (POINT + STEP - fast, [points, steps]);
        let (mut at, mut lane) = ([bounds[POINT].start, bounds[STEP].start], 0);
        std::iter::from_fn(move || {
            if at[slow] == bounds[slow].end {
                return None;
            }
            let first = walk.index.evaluate(&at, &|value| {
                let position = walk.values.iter().position(|&own| own == value).expect("a walk lists its values");
                self.registers[instruction.operands[position]].ints()[lane]
            });
            let jump = (at[fast] + 1).checked_next_multiple_of(walk.period).unwrap_or(usize::MAX);
            let run = lane..lane + jump.min(bounds[fast].end) - at[fast];
            (lane, at[fast]) = (run.end, at[fast] + run.len());
            if at[fast] == bounds[fast].end {
                (at[fast], at[slow]) = (bounds[fast].start, at[slow] + 1);
            }
            Some((run, first))
        })
    }

    #[inline(always)]
    fn load<M: Copy, R: Copy>(
        &self,
        (instruction, buffer, walk): (&Instruction, Argument, &Walk),
        to: &mut [R],
        widen: impl Fn(M) -> R,
    ) {
        for (run, first) in self.runs(instruction, walk) {
            let (start, to) = (checked_run::<M>(buffer, first, walk.stride, run.len()), &mut to[run]);
            // SAFETY: both ends of the run lie in the argument, which `Routine::run` may read.
            unsafe {
                match walk.stride {
                    0 => to.fill(widen(start.read())),
                    1 => {
                        let from = std::slice::from_raw_parts(start, to.len());
                        lanes::map(to, from, &widen);
                    }
                    stride => {
                        for (i, slot) in to.iter_mut().enumerate() {
                            *slot = widen(start.offset(i as isize * stride as isize).read());
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn store<M: Copy, R: Copy>(
        &self,
        (instruction, buffer, walk): (&Instruction, Argument, &Walk),
        from: &[R],
        narrow: impl Fn(R) -> M,
    ) {
        for (run, first) in self.runs(instruction, walk) {
            let (start, from) = (checked_run::<M>(buffer, first, walk.stride, run.len()), &from[run]);
            // SAFETY: both ends of the run lie in the argument, and no other tile has these positions.
            unsafe {
                if walk.stride == 1 {
                    lanes::map(std::slice::from_raw_parts_mut(start, from.len()), from, &narrow);
                } else {
                    for (i, &value) in from.iter().enumerate() {
                        start.offset(i as isize * walk.stride as isize).write(narrow(value));
                    }
                }
            }
        }
    }
}

/// The address of a run's first element. A fault in the compiler ends here, not in wild memory.
#[inline(always)]
fn checked_run<M>(buffer: Argument, first: i64, stride: i64, len: usize) -> *mut M {
    let inside = 0..(buffer.bytes / size_of::<M>()) as i64;
    assert!(
        inside.contains(&first) && inside.contains(&(first + (len as i64 - 1) * stride)),
        "a kernel stays inside its arguments"
    );
    (buffer.value as usize as *mut M).wrapping_add(first as usize)
}

fn check(failed: &[bool], keys: &[i64], witnesses: &[i64], latch: &Latch<'_>) {
    if !failed.iter().fold(false, |any, &failed| any | failed) {
        return;
    }
    let mut latch = latch.lock();
    for lane in (0..failed.len()).filter(|&lane| failed[lane]) {
        if !keys[lane] as u64 > latch[0] {
            **latch = [!keys[lane] as u64, witnesses[lane] as u64];
        }
    }
}
