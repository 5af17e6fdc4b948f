//! The instructions that follow an index: positions, loads and stores.
//!
//! Every position is checked against its argument, so a fault in the compiler ends here, not in wild memory.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::Pod;

use super::Argument;
use super::registers::{CHUNK, Registers};
use super::routine::{Instruction, Path, Route};
use super::tiling::Tile;
use super::walk::Run;
use crate::compile::{POINT, STEP};

/// An instruction at a tile.
pub(super) struct Access<'a> {
    pub instruction: &'a Instruction,
    pub tile: &'a Tile,
}

impl Access<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.tile[POINT].len() * self.tile[STEP].len()
    }

    #[inline(always)]
    fn runs(&self, registers: &Registers<'_>, path: &Path, visit: impl FnMut(Run)) {
        path.walk.runs(self.tile, |counters, element| self.evaluate(registers, path, counters, element), visit);
    }

    /// The index at one element of the tile, at which the loop counters are `counters`.
    #[inline(never)]
    fn evaluate(&self, registers: &Registers<'_>, path: &Path, counters: [usize; 2], element: usize) -> i64 {
        path.walk.index.evaluate(&counters, &|id| {
            let &(_, operand) = path.values.iter().find(|own| own.0 == id).expect("a path lists its values");
            registers.element(self.instruction.operands[operand], element)
        })
    }

    /// Visits the stretches of a register along which the path has its stride, each with its first address.
    #[inline(always)]
    fn stretches<M>(
        &self,
        registers: &Registers<'_>,
        path: &Path,
        buffer: Argument,
        mut visit: impl FnMut(Range<usize>, *mut M),
    ) {
        self.runs(
            registers,
            path,
            #[inline(always)]
            |run| {
                path.walk.stretches(
                    run,
                    #[inline(always)]
                    |elements, first| {
                        checked::<M>(buffer, first + (elements.len() as i64 - 1) * path.walk.along.stride);
                        visit(elements, checked(buffer, first));
                    },
                )
            },
        );
    }

    /// The register of a [`Route::Listed`], with each position in its own place.
    #[inline(always)]
    fn list(&self, registers: &mut Registers<'_>) -> usize {
        let list = *self.instruction.operands.last().expect("it has a list");
        registers.expand::<i64>(list, self.len());
        list
    }

    #[inline(always)]
    pub fn position(&self, registers: &mut Registers<'_>, path: &Path, factors: &[i64]) {
        let Instruction { result, operands, .. } = self.instruction;
        let walk = &path.walk;
        registers.write(
            *result,
            self.len(),
            #[inline(always)]
            |registers, positions: &mut [i64]| {
                self.runs(
                    registers,
                    path,
                    #[inline(always)]
                    |Run { elements, first, phase }| match &walk.pattern {
                        Some(pattern) => {
                            let origin = first - pattern[phase];
                            convert(&mut positions[elements], &pattern[phase..], |moved| origin + moved);
                        }
                        None => {
                            for (i, slot) in positions[elements].iter_mut().enumerate() {
                                *slot = first + i as i64 * walk.along.stride;
                            }
                        }
                    },
                )
            },
        );
        for (&lookup, &factor) in operands[operands.len() - factors.len()..].iter().zip(factors) {
            let add = |position: i64, value: i64| position.wrapping_add(value.wrapping_mul(factor));
            registers.zip(*result, [*result, lookup], self.len(), add);
        }
    }

    /// With `borrows`, `widen` changes nothing.
    ///
    /// # Safety
    /// The positions may be read, and if it `borrows`, they stay as they are while the value is used.
    #[inline(always)]
    pub unsafe fn load<M: Pod, R: Pod>(
        &self,
        registers: &mut Registers<'_>,
        (buffer, route): (Argument, &Route),
        borrows: bool,
        widen: impl Fn(M) -> R,
    ) {
        let result = self.instruction.result;
        let len = self.len();
        let path = match route {
            Route::Runs(path) => path,
            Route::Listed(offset) => {
                let list = self.list(registers);
                // SAFETY: passed on from the caller.
                return registers.write(result, len, |registers, to| unsafe {
                    gather(to, buffer, registers.elements(list, len), *offset, widen)
                });
            }
        };
        let stride = path.walk.along.stride;
        let mut whole = None;
        let stays = stride == 0 || (stride == 1 && borrows && len.is_multiple_of(CHUNK));
        registers.write(
            result,
            len,
            #[inline(always)]
            |registers, to| {
                self.stretches::<M>(
                    registers,
                    path,
                    buffer,
                    #[inline(always)]
                    // SAFETY: both ends of the stretch lie in the argument.
                    |elements, start| unsafe {
                        match stride {
                            _ if stays && elements.len() == len => whole = Some(start),
                            0 => to[elements].fill(widen(start.read())),
                            1 => convert(&mut to[elements.clone()], from_raw_parts(start, elements.len()), &widen),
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
        // SAFETY: the stretch lies in the argument, and the caller answers for a borrowed one.
        unsafe {
            match whole {
                Some(start) if stride == 0 => registers.repeat(result, widen(start.read())),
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
        (buffer, route): (Argument, &Route),
        narrow: impl Fn(R) -> M,
    ) {
        let value = self.instruction.operands[0];
        let len = self.len();
        registers.expand::<R>(value, len);
        let path = match route {
            Route::Runs(path) => path,
            Route::Listed(offset) => {
                let list = self.list(registers);
                for (position, &value) in
                    registers.elements::<i64>(list, len).iter().zip(registers.elements(value, len))
                {
                    // SAFETY: the position lies in the argument.
                    unsafe { checked::<M>(buffer, position + offset).write(narrow(value)) };
                }
                return;
            }
        };
        let from = registers.elements::<R>(value, len);
        let stride = path.walk.along.stride;
        self.stretches::<M>(
            registers,
            path,
            buffer,
            #[inline(always)]
            // SAFETY: both ends of the stretch lie in the argument.
            |elements, start| unsafe {
                if stride == 1 {
                    convert(from_raw_parts_mut(start, elements.len()), &from[elements], &narrow);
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
// It has no use for wider vectors, and on its own it keeps everything in registers.
#[inline(never)]
unsafe fn gather<M, R>(to: &mut [R], buffer: Argument, list: &[i64], offset: i64, widen: impl Fn(M) -> R) {
    // SAFETY: the position lies in the argument.
    convert(to, list, |position| widen(unsafe { checked::<M>(buffer, position + offset).read() }));
}

#[inline(always)]
fn convert<A: Copy, R>(to: &mut [R], from: &[A], op: impl Fn(A) -> R) {
    for (slot, &a) in to.iter_mut().zip(from) {
        *slot = op(a);
    }
}

#[inline(always)]
fn checked<M>(buffer: Argument, position: i64) -> *mut M {
    assert!((position as u64) < (buffer.bytes / size_of::<M>()) as u64, "a kernel stays inside its arguments");
    (buffer.value as usize as *mut M).wrapping_add(position as usize)
}
