//! Finds the positions of an instruction's index in one tile: as a list of spans, or one by one.

use super::super::simd::vectorized;
use super::bytecode::{Addressing, Instruction, StridedIndex};
use super::registers::Registers;
use super::strides::IndexSegment;
use super::tiling::TileRanges;
use super::windows::Windows;
use crate::compile::{POINT, STEP};

/// Neighbouring elements of a register, whose positions follow from the first at a constant stride.
#[derive(Clone, Copy, Default)]
pub(super) struct TileSpan {
    pub start: usize,
    pub len: usize,
    pub position: usize,
}

/// Room for the spans that are found, and then moved, in one go.
pub(super) type SpanList = [TileSpan; 64];

/// An instruction that has an index, applied to one tile.
pub(super) struct TileAccess<'a> {
    pub instruction: &'a Instruction,
    pub tile: &'a TileRanges,
}

impl TileAccess<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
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

    /// The operand that comes this far from the end, and its first `len` positions.
    fn listed<'r>(&self, registers: &'r Registers<'_>, from_end: usize, len: usize) -> &'r [i64] {
        let operands = &self.instruction.operands;
        registers.elements(operands[operands.len() - from_end], len)
    }

    /// Writes out the operands that list positions, should they be splats.
    pub fn materialize_positions(&self, registers: &mut Registers<'_>, addressing: &Addressing) {
        let rows = self.tile[POINT].len();
        let steps = self.tile[STEP].len();
        let lens: &[usize] = match addressing {
            Addressing::Strided(_) => &[],
            Addressing::Indirect { .. } => &[self.len()],
            Addressing::RowSpans { .. } => &[rows],
            Addressing::RowTable { .. } => &[rows, steps],
        };
        for (&operand, &len) in self.instruction.operands.iter().rev().zip(lens) {
            registers.materialize::<i64>(operand, len);
        }
    }

    /// For an addressing without a stride, the positions are each of the bases plus each of the table's entries, in that
    /// order, plus the offset. It returns those three.
    pub fn tables<'r>(&self, registers: &'r Registers<'_>, addressing: &Addressing) -> (&'r [i64], &'r [i64], i64) {
        let rows = self.tile[POINT].len();
        let steps = self.tile[STEP].len();
        match *addressing {
            Addressing::Indirect { offset } => (&[0], self.listed(registers, 1, self.len()), offset),
            Addressing::RowTable { offset, .. } => {
                (self.listed(registers, 1, rows), self.listed(registers, 2, steps), offset)
            }
            Addressing::Strided(_) | Addressing::RowSpans { .. } => unreachable!("it has a stride"),
        }
    }

    /// Those of the addressing's table, if it has any.
    pub fn windows<'r>(&self, registers: &'r Registers<'_>, addressing: &Addressing) -> Option<Windows<'r>> {
        let Addressing::RowTable { windows: Some(shape), .. } = *addressing else { return None };
        shape.windows(self.listed(registers, 3, shape.description_len()))
    }

    /// For an addressing with this `stride`, visits the spans that cover the tile. Each lies within `0..limit`, and within
    /// the tile's elements.
    #[inline(never)]
    pub fn for_each_span_list(
        &self,
        registers: &Registers<'_>,
        addressing: &Addressing,
        [stride, limit]: [i64; 2],
        list: &mut SpanList,
        visit: &mut dyn FnMut(&[TileSpan]),
    ) {
        let mut count = 0;
        let mut add = |start: usize, len: usize, first: i64| {
            let last = first + (len as i64 - 1) * stride;
            assert!((first as u64).max(last as u64) < limit as u64, "a kernel stays inside its arguments");
            if count == list.len() {
                visit(list);
                count = 0;
            }
            list[count] = TileSpan { start, len, position: first as usize };
            count += 1;
        };
        match *addressing {
            Addressing::Strided(ref index) => self.for_each_segment(registers, index, |segment| {
                index.walker.for_each_span(segment, |elements, first| add(elements.start, elements.len(), first));
            }),
            Addressing::RowSpans { len, ref offsets, .. } => {
                let steps = self.tile[STEP].len();
                for (row, base) in self.listed(registers, 1, self.tile[POINT].len()).iter().enumerate() {
                    for (number, offset) in offsets.iter().enumerate() {
                        add(row * steps + number * len, len.min(steps - number * len), base + offset);
                    }
                }
            }
            Addressing::Indirect { .. } | Addressing::RowTable { .. } => unreachable!("it has no stride"),
        }
        visit(&list[..count]);
    }

    /// Runs an [`Action::Position`](super::bytecode::Action::Position).
    pub fn position(&self, registers: &mut Registers<'_>, index: &StridedIndex, lookup_factors: &[i64]) {
        let Instruction { result, operands, .. } = self.instruction;
        let walker = &index.walker;
        vectorized!({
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
                                let offsets = &pattern[phase..][..elements.len()];
                                for (i, slot) in positions[elements].iter_mut().enumerate() {
                                    *slot = origin + offsets[i];
                                }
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
        })
    }
}
