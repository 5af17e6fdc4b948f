//! The kernels that move rows to and from a table in host memory, and outputs into tensors. See `rows.cuh`.

use super::text::{Text, emit};
use super::{Source, finish};
use crate::compile::{Put, VECTOR_BYTES};

const THREADS: usize = 256;
/// Enough to keep the link busy. Each thread loops over what is left.
const BLOCKS: usize = 1024;

fn kernel(name: &str, args: usize, blocks: usize, statement: &str) -> Source {
    let mut text = Text::default();
    emit!(text, "{}", include_str!("rows.cuh"));
    finish(text, name.to_owned(), args, [blocks, THREADS], |text| emit!(text, "{statement};"))
}

pub(super) fn put(Put { count, row_bytes, size }: Put) -> Source {
    let call = format!("rows::move<true>(args.at[2], args.at[1], args.at[0], {count}, {row_bytes}, {size})");
    let blocks = (count * row_bytes).div_ceil(VECTOR_BYTES * THREADS).min(BLOCKS);
    kernel("put", 3, blocks, &format!("if (args.latch->key == 0) {call}"))
}

pub(super) fn gather() -> Source {
    kernel(
        "gather_rows",
        5,
        BLOCKS,
        "rows::move<false>(args.at[0], args.at[1], args.at[2], args.at[3], args.at[4], ~0ull)",
    )
}

pub(super) fn hand_over() -> Source {
    let call = "rows::hand_over(args.latch, (const u8*)args.at[0], (u8*)args.at[1], args.at[2], (const u8*)args.at[3])";
    kernel("hand_over", 4, BLOCKS, call)
}
