//! Kernels that the CUDA back end needs, and that no plan holds.

use super::rows;
use crate::base::{DType, RandomFill, random};
use crate::codegen::cpp::Cpp;
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::emit;
use crate::compile::{ArgList, kernel_args};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Helper {
    /// Opens a conditional node if all of so many booleans are true. It takes the node's handle, and then their addresses.
    SetConditional { conditions: usize },
    /// Rounds a parameter into its copy of this type. It takes [`RecastArgs`].
    Recast(DType),
    /// Reads rows of a table. It takes [`GatherRowsArgs`](super::GatherRowsArgs).
    GatherRows,
    /// Copies an output, unless the latch is set. It takes [`CopyOutputArgs`](super::CopyOutputArgs).
    CopyOutput,
    /// Makes a list of such copies. It takes [`CopyListArgs`](super::CopyListArgs).
    CopyList,
    /// Stands for a memset node. It takes [`FillArgs`].
    Fill,
    /// Draws a variable's initial values. It takes [`DrawArgs`].
    Draw,
}

kernel_args! {
    struct DrawArgs {
        to: Out,
        count: Number,
        /// The width of the type's significand, which tells the float types apart. One kernel serves them all.
        precision: Number,
        seed: Number,
        counter: Number,
        distribution: Number,
        /// The rest are the bits of an `f64`.
        offset: Number,
        scale: Number,
        low: Number,
        high: Number,
        start: Number,
        width: Number,
    }
}

impl DrawArgs {
    pub fn new(
        to: u64,
        bytes: usize,
        &RandomFill { dtype, seed, counter, distribution, offset, scale, truncation }: &RandomFill,
    ) -> Self {
        Self {
            to,
            count: (bytes / dtype.size()) as u64,
            precision: random::precision(dtype).into(),
            seed,
            counter,
            distribution: distribution as u64,
            offset: offset.to_bits(),
            scale: scale.to_bits(),
            low: truncation.low.to_bits(),
            high: truncation.high.to_bits(),
            start: truncation.start.to_bits(),
            width: truncation.width.to_bits(),
        }
    }
}

kernel_args! {
    struct RecastArgs {
        from: In,
        to: Out,
        count: Number,
    }
}

kernel_args! {
    struct FillArgs {
        to: Out,
        count: Number,
        element_bytes: Number,
        /// The bits of one element.
        value: Number,
    }
}

impl Helper {
    pub fn generate(self) -> KernelSource {
        match self {
            Self::SetConditional { conditions } => set_conditional(conditions),
            Self::Recast(dtype) => recast(dtype),
            Self::GatherRows => rows::gather_rows(),
            Self::CopyOutput => rows::copy_output(),
            Self::CopyList => rows::copy_list(),
            Self::Fill => fill(),
            Self::Draw => draw(),
        }
    }
}

fn set_conditional(conditions: usize) -> KernelSource {
    let declaration = "extern \"C\" __device__ void cudaGraphSetConditional(u64 handle, u32 value);";
    EntryPoint::listed(1 + conditions).include(declaration).finish("set_conditional", [1, 1], |code| {
        let tests: Vec<_> = (1..=conditions).map(|arg| format!("*(const u8*)params.args[{arg}] != 0")).collect();
        emit!(code, "cudaGraphSetConditional(params.args[0], {});", tests.join(" && "));
    })
}

fn recast(dtype: DType) -> KernelSource {
    EntryPoint::named(<RecastArgs>::SIGNATURE).finish("recast", [1024, 256], |code| {
        let first = "blockIdx.x * blockDim.x + threadIdx.x";
        code.block(format_args!("for (u64 i = {first}; i < params.args.count; i += gridDim.x * blockDim.x)"), |code| {
            let rounded = Cpp::atom("params.args.from.as<float>()[i]", DType::F32).narrowed(dtype);
            emit!(code, "params.args.to.as<{}>()[i] = {rounded};", rounded.ty());
        });
    })
}

fn fill() -> KernelSource {
    EntryPoint::named(<FillArgs>::SIGNATURE).finish("fill", [1, 256], |code| {
        emit!(code, "const auto& args = params.args;");
        code.block(
            format_args!("for (u32 i = threadIdx.x; i < args.count * args.element_bytes; i += blockDim.x)"),
            |code| {
                emit!(code, "args.to.as<u8>()[i] = args.value >> 8 * (i % (u32)args.element_bytes);");
            },
        );
    })
}

fn draw() -> KernelSource {
    let entry = EntryPoint::named(<DrawArgs>::SIGNATURE).include(include_str!("draw.cuh"));
    entry.finish("draw", [1024, 256], |code| emit!(code, "initial::fill(params.args);"))
}
