//! The kernels that move rows to and from a table in host memory, and outputs into tensors. See `rows.cuh`.

use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::emit;
use crate::compile::{ArgList, RowWrites, Signature, TakesArgs, VECTOR_BYTES, kernel_args};

const THREADS: usize = 256;
/// Enough to keep PCIe busy. Each thread loops over what is left.
const BLOCKS: usize = 1024;

kernel_args! {
    struct GatherRowsArgs {
        table: In,
        indices: In,
        result: Out,
        count: Number,
        row_bytes: Number,
    }
}

kernel_args! {
    struct CopyOutputArgs {
        from: In,
        to: Out,
        bytes: Number,
        /// A boolean that has to be true.
        taken: OptionalIn,
        marks_failure: Number,
    }
}

kernel_args! {
    struct CopyListArgs {
        /// The [`CopyOutputArgs`] of each copy, in host memory.
        entries: In,
        count: Number,
        obeys_latch: Number,
    }
}

fn kernel(name: &str, args: Signature, blocks: usize, statement: &str) -> KernelSource {
    EntryPoint::named(args).include(include_str!("rows.cuh")).finish(name, [blocks, THREADS], |code| {
        emit!(code, "const auto& args = params.args;");
        emit!(code, "{statement};");
    })
}

pub(in crate::codegen) fn write_rows(writes: &RowWrites) -> KernelSource {
    let RowWrites { count, row_bytes, table_rows } = *writes;
    let call = format!(
        "rows::move<true>(args.table.address, args.indices, args.values.address, {count}, {row_bytes}, {table_rows})"
    );
    let blocks = (count * row_bytes).div_ceil(VECTOR_BYTES * THREADS).min(BLOCKS);
    kernel("write_rows", writes.signature(), blocks, &format!("if (params.latch->key == 0) {call}"))
}

pub(super) fn gather_rows() -> KernelSource {
    let call =
        "rows::move<false>(args.table.address, args.indices, args.result.address, args.count, args.row_bytes, ~0ull)";
    kernel("gather_rows", <GatherRowsArgs>::SIGNATURE, BLOCKS, call)
}

pub(super) fn copy_output() -> KernelSource {
    let call = "rows::copy_output(params.latch, args)";
    kernel("copy_output", <CopyOutputArgs>::SIGNATURE, BLOCKS, call)
}

pub(super) fn copy_list() -> KernelSource {
    kernel("copy_list", <CopyListArgs>::SIGNATURE, BLOCKS, "rows::copy_list(params.latch, args)")
}
