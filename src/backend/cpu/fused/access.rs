//! The instructions that have an index: positions, loads and stores.
//!
//! Every position is checked against its buffer's size, so a bug in the compiler panics here and corrupts no memory.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::Pod;

use super::CpuArg;
use super::bytecode::{Addressing, Instruction, StridedIndex};
use super::registers::{CHUNK, Registers};
use super::strides::IndexSegment;
use super::tiling::TileRanges;
use crate::compile::{POINT, STEP};

/// One such instruction, applied to one tile. In its methods, `M` is an element in memory and `R` one in a register.
pub(super) struct TileAccess<'a> {
    pub instruction: &'a Instruction,
    pub tile: &'a TileRanges,
}

impl TileAccess<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.tile[POINT].len() * self.tile[STEP].len()
    }

    /// The index at one element of the tile, where the loop counters have the values `counters`.
    #[inline(never)]
    fn evaluate(&self, registers: &Registers<'_>, index: &StridedIndex, counters: [usize; 2], element: usize) -> i64 {
        index.walker.index.evaluate(&counters, &|id| {
            let &(_, operand) = index.values.iter().find(|entry| entry.0 == id).expect("an index lists its values");
            registers.element(self.instruction.operands[operand], element)
        })
    }

    #[inline(always)]
    fn for_each_segment(&self, registers: &Registers<'_>, index: &StridedIndex, visit: impl FnMut(IndexSegment)) {
        let evaluate = |counters, element| self.evaluate(registers, index, counters, element);
        index.walker.for_each_segment(self.tile, evaluate, visit);
    }

    /// Visits each range of the register's elements over which the index has a constant stride, with its first address.
    #[inline(always)]
    fn for_each_span<M>(
        &self,
        registers: &Registers<'_>,
        index: &StridedIndex,
        buffer: CpuArg,
        mut visit: impl FnMut(Range<usize>, *mut M),
    ) {
        self.for_each_segment(
            registers,
            index,
            #[inline(always)]
            |segment| {
                index.walker.for_each_span(
                    segment,
                    #[inline(always)]
                    |elements, first| {
                        checked_address::<M>(buffer, first + (elements.len() as i64 - 1) * index.walker.inner.stride);
                        visit(elements, checked_address(buffer, first));
                    },
                )
            },
        );
    }

    /// The register that holds the positions of an [`Addressing::Indirect`], materialised.
    #[inline(always)]
    fn positions_register(&self, registers: &mut Registers<'_>) -> usize {
        let register = *self.instruction.operands.last().expect("an indirect access has its positions");
        registers.materialize::<i64>(register, self.len());
        register
    }

    /// Runs an [`Action::Position`](super::bytecode::Action::Position).
    #[inline(always)]
    pub fn position(&self, registers: &mut Registers<'_>, index: &StridedIndex, lookup_factors: &[i64]) {
        let Instruction { result, operands, .. } = self.instruction;
        let walker = &index.walker;
        registers.write(
            *result,
            self.len(),
            #[inline(always)]
            |registers, positions: &mut [i64]| {
                self.for_each_segment(
                    registers,
                    index,
                    #[inline(always)]
                    |IndexSegment { elements, first, phase }| match &walker.pattern {
                        Some(pattern) => {
                            let origin = first - pattern[phase];
                            map_slice(&mut positions[elements], &pattern[phase..], |offset| origin + offset);
                        }
                        None => {
                            for (i, slot) in positions[elements].iter_mut().enumerate() {
                                *slot = first + i as i64 * walker.inner.stride;
                            }
                        }
                    },
                )
            },
        );
        for (&lookup, &factor) in operands[operands.len() - lookup_factors.len()..].iter().zip(lookup_factors) {
            let add = |position: i64, value: i64| position.wrapping_add(value.wrapping_mul(factor));
            registers.zip(*result, [*result, lookup], self.len(), add);
        }
    }

    /// With `may_borrow`, `widen` has to be the identity.
    ///
    /// # Safety
    /// The positions may be read. With `may_borrow`, nothing writes them while the value is in use.
    #[inline(always)]
    pub unsafe fn load<M: Pod, R: Pod>(
        &self,
        registers: &mut Registers<'_>,
        buffer: CpuArg,
        addressing: &Addressing,
        may_borrow: bool,
        widen: impl Fn(M) -> R,
    ) {
        let result = self.instruction.result;
        let len = self.len();
        let index = match addressing {
            Addressing::Strided(index) => index,
            Addressing::Indirect { offset } => {
                let positions = self.positions_register(registers);
                // SAFETY: passed on from the caller.
                return registers.write(result, len, |registers, to| unsafe {
                    gather(to, buffer, registers.elements(positions, len), *offset, widen)
                });
            }
        };
        let stride = index.walker.inner.stride;
        // If one span covers the tile, the register can be a splat or a borrow, and nothing is copied.
        let can_skip_copy = stride == 0 || (stride == 1 && may_borrow && len.is_multiple_of(CHUNK));
        let mut uncopied = None;
        registers.write(
            result,
            len,
            #[inline(always)]
            |registers, to| {
                self.for_each_span::<M>(
                    registers,
                    index,
                    buffer,
                    #[inline(always)]
                    // SAFETY: both ends of the span lie in the buffer.
                    |elements, start| unsafe {
                        match stride {
                            _ if can_skip_copy && elements.len() == len => uncopied = Some(start),
                            0 => to[elements].fill(widen(start.read())),
                            1 => map_slice(&mut to[elements.clone()], from_raw_parts(start, elements.len()), &widen),
                            _ => {
                                for (i, slot) in to[elements].iter_mut().enumerate() {
                                    *slot = widen(start.offset(i as isize * stride as isize).read());
                                }
                            }
                        }
                    },
                )
            },
        );
        // SAFETY: the span lies in the buffer, and the caller promises that borrowed memory does not change.
        unsafe {
            match uncopied {
                Some(start) if stride == 0 => registers.splat(result, widen(start.read())),
                Some(start) => registers.borrow(result, start, len),
                None => {}
            }
        }
    }

    /// # Safety
    /// Nothing else touches the positions.
    #[inline(always)]
    pub unsafe fn store<M: Pod, R: Pod>(
        &self,
        registers: &mut Registers<'_>,
        buffer: CpuArg,
        addressing: &Addressing,
        narrow: impl Fn(R) -> M,
    ) {
        let value = self.instruction.operands[0];
        let len = self.len();
        registers.materialize::<R>(value, len);
        let index = match addressing {
            Addressing::Strided(index) => index,
            Addressing::Indirect { offset } => {
                let positions = self.positions_register(registers);
                let positions = registers.elements::<i64>(positions, len);
                for (position, &value) in positions.iter().zip(registers.elements(value, len)) {
                    // SAFETY: the position lies in the buffer.
                    unsafe { checked_address::<M>(buffer, position + offset).write(narrow(value)) };
                }
                return;
            }
        };
        let from = registers.elements::<R>(value, len);
        let stride = index.walker.inner.stride;
        self.for_each_span::<M>(
            registers,
            index,
            buffer,
            #[inline(always)]
            // SAFETY: both ends of the span lie in the buffer.
            |elements, start| unsafe {
                if stride == 1 {
                    map_slice(from_raw_parts_mut(start, elements.len()), &from[elements], &narrow);
                } else {
                    for (i, &value) in from[elements].iter().enumerate() {
                        start.offset(i as isize * stride as isize).write(narrow(value));
                    }
                }
            },
        );
    }
}

/// # Safety
/// The positions may be read.
// Wider vectors would not help this loop, and in a function of its own it spills no machine registers.
#[inline(never)]
unsafe fn gather<M, R>(to: &mut [R], buffer: CpuArg, positions: &[i64], offset: i64, widen: impl Fn(M) -> R) {
    // SAFETY: the position lies in the buffer.
    map_slice(to, positions, |position| widen(unsafe { checked_address::<M>(buffer, position + offset).read() }));
}

#[inline(always)]
fn map_slice<A: Copy, R>(to: &mut [R], from: &[A], op: impl Fn(A) -> R) {
    for (slot, &a) in to.iter_mut().zip(from) {
        *slot = op(a);
    }
}

#[inline(always)]
fn checked_address<M>(buffer: CpuArg, position: i64) -> *mut M {
    assert!((position as u64) < (buffer.bytes / size_of::<M>()) as u64, "a kernel stays inside its arguments");
    (buffer.value as usize as *mut M).wrapping_add(position as usize)
}
