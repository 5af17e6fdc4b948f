//! Puts a loop's machine code in executable memory, and calls it on a tile.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};

use super::super::CpuArg;
use super::super::positions::TileAccess;
use super::super::registers::{Registers, typed};
use super::codegen::machine_code;
use super::vector_loop::{ArgForm, ArgPlace, CompiledLoop, MAX_ARGS, MAX_VECTORS, VectorLoop};
use crate::backend::cpu::simd::InstructionSet;
use crate::base::DType;
use crate::compile::{POINT, STEP};

/// What the machine code gets. It moves each argument's `start` from row to row.
#[repr(C)]
pub(super) struct LoopFrame {
    pub rows: usize,
    pub row_len: usize,
    /// Where a row's whole vectors end.
    pub tail_start: usize,
    /// The elements beyond that, as a bit for each, and as a sign bit for each.
    pub tail_mask: u16,
    pub tail_vector: [i32; 8],
    pub args: [ArgRows; MAX_ARGS],
    pub spills: [SpillSlot; MAX_VECTORS],
}

/// The address of an argument's first row, and the bytes from one row to the next.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ArgRows {
    pub start: usize,
    pub pitch: isize,
}

#[repr(C, align(64))]
pub(super) struct SpillSlot([f32; 16]);

pub(in crate::backend::cpu::fused) struct MachineCode {
    memory: Mmap,
    vector_len: usize,
}

#[derive(Default)]
pub(in crate::backend::cpu::fused) struct CodeCache(HashMap<VectorLoop, Arc<MachineCode>>);

impl CodeCache {
    /// It fails where the system forbids executable memory. The machine has to have the instruction set.
    pub fn get(&mut self, compiled: &CompiledLoop, set: InstructionSet) -> std::io::Result<Arc<MachineCode>> {
        if let Some(code) = self.0.get(&compiled.body) {
            return Ok(code.clone());
        }
        let bytes = machine_code(&compiled.body, set);
        let mut memory = MmapMut::map_anon(bytes.len())?;
        memory.copy_from_slice(&bytes);
        let code = Arc::new(MachineCode { memory: memory.make_exec()?, vector_len: set.vector_len() });
        self.0.insert(compiled.body.clone(), code.clone());
        Ok(code)
    }
}

impl TileAccess<'_> {
    /// Like the interpreter, it checks each position against its buffer's size.
    ///
    /// # Safety
    /// `code` is that of `compiled`, which is this instruction. Nothing else writes what it reads, or touches what it writes.
    pub unsafe fn run_loop(
        &self,
        compiled: &CompiledLoop,
        code: &MachineCode,
        row_len: usize,
        registers: &mut Registers<'_>,
        buffers: &[CpuArg],
    ) {
        let len = self.len();
        let rows = len / row_len;
        let mut frame = MaybeUninit::<LoopFrame>::uninit();
        let frame = frame.as_mut_ptr();
        let forms = &compiled.body.args;
        for number in 0..forms.len() {
            let arg = self.locate(compiled, number, [rows, row_len], registers, buffers);
            // SAFETY: the pointer is to a frame, and the index is checked.
            unsafe { (*frame).args[number] = arg };
        }
        let tail_len = row_len & (code.vector_len - 1);
        // SAFETY: the code reads only these fields and the slots that it has written. `locate` has checked the rows of each
        // argument, and a register of booleans has room for a vector beyond its end.
        unsafe {
            (*frame).rows = rows;
            (*frame).row_len = row_len;
            (*frame).tail_start = row_len - tail_len;
            (*frame).tail_mask = (1 << tail_len) - 1;
            (0..8).for_each(|element| (*frame).tail_vector[element] = element as i32 - tail_len as i32);
            std::mem::transmute::<*const u8, unsafe extern "C" fn(*mut LoopFrame)>(code.memory.as_ptr())(frame);
        }
        for (number, place) in compiled.places.iter().enumerate() {
            if let ArgPlace::Result(result) = *place {
                let len = if forms[number].is_scalar { rows } else { len };
                typed!(F32 | Bool: forms[number].dtype, |T| registers.pad::<T>(compiled.results[result], len));
            }
        }
    }

    #[inline(always)]
    fn locate(
        &self,
        compiled: &CompiledLoop,
        arg: usize,
        [rows, row_len]: [usize; 2],
        registers: &mut Registers<'_>,
        buffers: &[CpuArg],
    ) -> ArgRows {
        let ArgForm { dtype, is_scalar } = compiled.body.args[arg];
        let width = if is_scalar { 1 } else { row_len };
        let (start, pitch) = match compiled.places[arg] {
            ArgPlace::Constant(value) => (std::ptr::from_ref(value) as usize, 0),
            ArgPlace::Operand { number, has_rows } => typed!(F32 | Bool: dtype, |T| {
                let register = self.instruction.operands[number];
                let len = if has_rows { rows * width } else { width };
                if !is_scalar {
                    registers.materialize::<T>(register, len);
                }
                let reader = registers.reader::<T>(register, len);
                (reader.start() as usize, if has_rows && !reader.is_splat() { width as i64 } else { 0 })
            }),
            ArgPlace::Result(number) => typed!(F32 | Bool: dtype, |T| {
                (registers.destination::<T>(compiled.results[number], rows * width, false).0 as usize, width as i64)
            }),
            ArgPlace::Buffer { param, ref index, pitch } => {
                let CpuArg { value, bytes } = buffers[param];
                let first = index.evaluate(&[self.tile[POINT].start, self.tile[STEP].start], &|_| 0);
                let last = first + (rows as i64 - 1) * pitch;
                let end = (first.max(last) as usize + width) * dtype.size();
                assert!(first.min(last) >= 0 && end <= bytes, "a kernel stays inside its arguments");
                (value as usize + first as usize * dtype.size(), pitch)
            }
        };
        ArgRows { start, pitch: pitch as isize * dtype.size() as isize }
    }
}
