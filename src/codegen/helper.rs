//! Kernels that the CUDA back end needs, and that no plan holds.

use super::text::{Text, emit};
use super::{Source, finish, rows};
use crate::base::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Helper {
    /// Opens a conditional node if all booleans are true. Arguments: the node's handle, then the booleans.
    Decide { conditions: usize },
    /// Rounds `f32` elements to this type. Arguments: from, to, and their number.
    Recast(DType),
    /// Reads rows of a table. Arguments: the table, the indices, the result, the number of rows, and the bytes of one.
    Gather,
    /// Copies an output, unless the latch is set. Arguments: from, to, the bytes, and 0 or a boolean that has to hold.
    HandOver,
    /// Stands for a memset. Arguments: the address, the number of elements, the bytes of one, and its bits.
    Fill,
}

impl Helper {
    pub fn generate(self) -> Source {
        let mut text = Text::default();
        match self {
            Self::Decide { conditions } => {
                emit!(text, "extern \"C\" __device__ void cudaGraphSetConditional(u64 handle, u32 value);");
                finish(text, "decide".to_owned(), 1 + conditions, [1, 1], |text| {
                    let all: Vec<_> = (1..=conditions).map(|arg| format!("*(const u8*)args.at[{arg}] != 0")).collect();
                    emit!(text, "cudaGraphSetConditional(args.at[0], {});", all.join(" && "));
                })
            }
            Self::Fill => finish(text, "fill".to_owned(), 4, [1, 256], |text| {
                text.block(
                    format_args!("for (u32 i = threadIdx.x; i < args.at[1] * args.at[2]; i += blockDim.x)"),
                    |text| emit!(text, "((u8*)args.at[0])[i] = args.at[3] >> 8 * (i % (u32)args.at[2]);"),
                );
            }),
            Self::Gather => rows::gather(),
            Self::HandOver => rows::hand_over(),
            Self::Recast(dtype) => finish(text, "recast".to_owned(), 3, [1024, 256], |text| {
                let all = format_args!(
                    "for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < args.at[2]; i += gridDim.x * blockDim.x)"
                );
                text.block(all, |text| {
                    emit!(text, "((u16*)args.at[1])[i] = to_{dtype}(((const float*)args.at[0])[i]);")
                });
            }),
        }
    }
}
