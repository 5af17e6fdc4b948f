//! Loads and stores. `M` is an element in memory, and `R` one in a register.
//!
//! Every position is checked against its buffer's size, so a bug in the compiler panics here and corrupts no memory.

use bytemuck::Pod;

use super::super::simd::{vectorized, write_each};
use super::CpuArg;
use super::bytecode::{Addressing, Borrowable};
use super::positions::{SpanList, TileAccess, TileSpan};
use super::registers::{CHUNK, Registers};

/// A buffer, and how an instruction finds its positions there.
#[derive(Clone, Copy)]
pub(super) struct AddressedBuffer<'a> {
    pub buffer: CpuArg,
    pub addressing: &'a Addressing,
}

impl TileAccess<'_> {
    /// If it may borrow, `widen` has to be the identity.
    ///
    /// # Safety
    /// The positions may be read, and `borrowable` is true of the buffer.
    pub unsafe fn load<M: Pod, R: Pod>(
        &self,
        registers: &mut Registers<'_>,
        list: &mut SpanList,
        AddressedBuffer { buffer, addressing }: AddressedBuffer<'_>,
        borrowable: Borrowable,
        widen: impl Fn(M) -> R + Copy,
    ) {
        let result = self.instruction.result;
        let len = self.len();
        let memory = buffer.value as usize as *const M;
        let limit = buffer.bytes / size_of::<M>();
        self.materialize_positions(registers, addressing);
        let Some(stride) = addressing.stride() else {
            return registers.write(result, len, |registers, to| {
                let (bases, table, offset) = self.tables(registers, addressing);
                let gather_row = |base: i64, row: &mut [R]| {
                    for (i, slot) in row[..table.len()].iter_mut().enumerate() {
                        // SAFETY: the position lies in the buffer.
                        *slot = widen(unsafe { memory.add(checked(base + offset + table[i], limit)).read() });
                    }
                };
                let Some(windows) = self.windows(registers, addressing) else {
                    return (0..bases.len()).for_each(|row| gather_row(bases[row], &mut to[row * table.len()..]));
                };
                let skip = &mut |row: usize, words: &mut [u32]| gather_row(bases[row], bytemuck::cast_slice_mut(words));
                // SAFETY: only a load that may borrow any element has windows.
                unsafe { windows.gather(buffer, bases, offset, bytemuck::cast_slice_mut(to), skip) }
            });
        };
        // If one span covers the tile, the register can be a splat or a borrow, and nothing is copied.
        let padded_len = len.next_multiple_of(CHUNK);
        let can_skip_copy = |position: usize| match (stride, borrowable) {
            (0, _) => true,
            (1, Borrowable::OwnElements) => padded_len == len,
            (1, Borrowable::AnyElements) => position + padded_len <= limit,
            _ => false,
        };
        let mut uncopied = None;
        let (to, _) = registers.destination::<R>(result, len, false);
        let to = to.cast::<R>();
        self.for_each_span_list(registers, addressing, [stride, limit as i64], list, &mut |spans| match *spans {
            [span] if span.len == len && can_skip_copy(span.position) => uncopied = Some(span.position),
            // SAFETY: each span lies in the buffer and in the register, which is none of the operands.
            _ => vectorized!(unsafe {
                for &TileSpan { start, len, position } in spans {
                    let to = std::slice::from_raw_parts_mut(to.add(start), len);
                    let from = memory.add(position);
                    match stride {
                        0 => {
                            let value = widen(from.read());
                            write_each(to, |_| value)
                        }
                        1 => write_each(
                            to,
                            #[inline(always)]
                            |i| widen(from.add(i).read()),
                        ),
                        -1 => write_each(
                            to,
                            #[inline(always)]
                            |i| widen(from.sub(i).read()),
                        ),
                        _ => load_strided(to, from, stride, widen),
                    }
                }
            }),
        });
        // SAFETY: what is read lies in the buffer, and the caller promises that borrowed memory does not change.
        unsafe {
            match uncopied {
                Some(position) if stride == 0 => registers.splat(result, widen(memory.add(position).read())),
                Some(position) => registers.borrow(result, memory.add(position), padded_len),
                None => registers.pad::<R>(result, len),
            }
        }
    }

    /// # Safety
    /// Nothing else touches the positions.
    pub unsafe fn store<M: Pod, R: Pod>(
        &self,
        registers: &mut Registers<'_>,
        list: &mut SpanList,
        AddressedBuffer { buffer, addressing }: AddressedBuffer<'_>,
        narrow: impl Fn(R) -> M + Copy,
    ) {
        let value = self.instruction.operands[0];
        let memory = buffer.value as usize as *mut M;
        let limit = buffer.bytes / size_of::<M>();
        registers.materialize::<R>(value, self.len());
        self.materialize_positions(registers, addressing);
        let values = registers.elements::<R>(value, self.len());
        let Some(stride) = addressing.stride() else {
            let (bases, table, offset) = self.tables(registers, addressing);
            for (row, base) in bases.iter().enumerate() {
                for (i, &value) in values[row * table.len()..][..table.len()].iter().enumerate() {
                    // SAFETY: the position lies in the buffer.
                    unsafe { memory.add(checked(base + offset + table[i], limit)).write(narrow(value)) };
                }
            }
            return;
        };
        self.for_each_span_list(registers, addressing, [stride, limit as i64], list, &mut |spans| {
            let ends = |span: &TileSpan| (&values[span.start..][..span.len], memory.wrapping_add(span.position));
            if stride != 1 {
                for (from, to) in spans.iter().map(ends) {
                    for (i, &value) in from.iter().enumerate() {
                        // SAFETY: the span lies in the buffer.
                        unsafe { to.offset(i as isize * stride as isize).write(narrow(value)) };
                    }
                }
                return;
            }
            vectorized!(for span in spans {
                let (from, to) = ends(span);
                // SAFETY: the span lies in the buffer, and `write_each` stays below its length.
                unsafe {
                    let to = std::slice::from_raw_parts_mut(to, from.len());
                    write_each(
                        to,
                        #[inline(always)]
                        |i| narrow(*from.get_unchecked(i)),
                    );
                }
            })
        });
    }
}

/// # Safety
/// The elements may be read.
// Wider vectors would not help this loop.
#[inline(never)]
unsafe fn load_strided<M, R>(to: &mut [R], from: *const M, stride: i64, widen: impl Fn(M) -> R) {
    for (i, slot) in to.iter_mut().enumerate() {
        // SAFETY: passed on from the caller.
        *slot = widen(unsafe { from.offset(i as isize * stride as isize).read() });
    }
}

#[inline(always)]
fn checked(position: i64, limit: usize) -> usize {
    assert!((position as usize) < limit, "a kernel stays inside its arguments");
    position as usize
}
