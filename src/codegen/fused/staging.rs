//! Rows that are too long for registers wait in shared memory between a kernel's passes.
//!
//! Otherwise each pass of a softmax over a vocabulary would read its row again, and the rows of all blocks overflow the L2 cache.
//! A thread copies just the vectors that it takes itself, all at once, so it needs no barrier.

use super::loops::LoopWriter;
use super::reduction::loads_of_several_passes;
use super::tiling::ThreadTiling;
use super::vectorize::{AccessPattern, Vectorizer};
use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{Expr, FusedKernel, GpuSpec, Index, POINT, VECTOR_BYTES, ValueId};

/// For the partial results of the reductions, and what CUDA takes of each block.
const OTHER_SHARED_BYTES: usize = 4 << 10;

/// A load whose row is in shared memory.
pub(super) struct StagedRow<'a> {
    id: ValueId,
    param: usize,
    index: &'a Index,
    pub bytes: usize,
}

/// As many rows as fit, if a block has one row of each load to itself.
pub(super) fn choose(kernel: &FusedKernel, tiling: ThreadTiling, gpu: GpuSpec) -> Vec<StagedRow<'_>> {
    let lanes = kernel.lanes;
    if lanes.inner > 1 || tiling.groups > 1 || tiling.is_unrolled(lanes) || !gpu.has_async_copies() {
        return Vec::new();
    }
    let vectorizer = Vectorizer::new(kernel, tiling.vector);
    let mut room = gpu.shared_bytes.saturating_sub(OTHER_SHARED_BYTES);
    let rows = loads_of_several_passes(kernel).filter_map(|id| {
        let Expr::Load { param, ref index } = kernel.values[id].expr else { return None };
        let size = kernel.params[param].dtype().size();
        // What all rows share, such as a norm's weights, stays in the cache.
        let is_own = index.depends_on(POINT) && index.values().is_empty();
        let is_vector = vectorizer.is_vector() && vectorizer.of_access(param, index) == AccessPattern::Contiguous;
        (is_own && is_vector && tiling.vector * size >= 4).then_some(())?;
        let bytes = (lanes.len * size).next_multiple_of(VECTOR_BYTES);
        room = room.checked_sub(bytes)?;
        Some(StagedRow { id, param, index, bytes })
    });
    rows.collect()
}

impl LoopWriter<'_> {
    /// Copies the rows, and lets later loads take them from there.
    pub fn stage_rows(&mut self, code: &mut CodeWriter, rows: &[StagedRow<'_>]) {
        if rows.is_empty() {
            return;
        }
        code.note_generator();
        emit!(code, "extern __shared__ __align__({VECTOR_BYTES}) u8 staged_rows[];");
        let mut offset = 0;
        for &StagedRow { id, param, index, bytes } in rows {
            let dtype = self.kernel.params[param].dtype();
            emit!(code, "{0}* const row{id} = ({0}*)(staged_rows + {offset});", CppType::from(dtype));
            offset += bytes;
            let from = self.printer.element(param, &self.printer.index(index));
            self.iterate(code, |code| {
                emit!(code, "const idx j = 0, r = r0;");
                emit!(code, "start_copy<{}>(&row{id}[r], &{from});", self.tiling.vector * dtype.size());
            });
            self.staged.insert(id, Cpp::atom(format_args!("row{id}[r]"), dtype));
        }
        emit!(code, "finish_copies();");
    }
}
