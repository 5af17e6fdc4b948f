//! The JIT: turns runs of elementwise instructions and row reductions, on `f32` and booleans, into loops of x86-64 code.
//!
//! The interpreter makes one pass over the tile for each instruction, and only its loads and stores touch memory, so
//! arithmetic and waiting take turns. A compiled loop keeps its values in vector registers, reads and writes the buffers
//! itself, and needs no copy of a broadcast value. Each elementwise op rounds as it does in the interpreter, which
//! still runs all that lies between the loops, and everything on other machines.

mod assembler;
mod call;
mod codegen;
mod grouping;
mod lowering;
mod vector_loop;

pub(super) use self::call::{CodeCache, MachineCode};
pub(super) use self::grouping::form_loops;
pub(super) use self::vector_loop::CompiledLoop;
