//! The launches of the coarse ops. Each op has a file, which describes its kernels and names their arguments.

mod attention;
mod cached_attention;
mod collective;
mod conv;
mod custom;
mod gemm;
mod gemm_tiling;
mod grouped_gemm;
mod loops;
mod lowering;
mod persistent_gemm;
mod scan;
mod scatter;
mod sort;
mod sorted_scatter;
pub(super) mod strides;

use std::ops::Deref;

pub(crate) use self::attention::{AttentionArgs, AttentionKernel, AttentionPass, HeadsLayout, MaskLayout};
pub(crate) use self::cached_attention::{CachedAttentionArgs, CachedAttentionKernel, KeySplit};
pub(crate) use self::collective::{Bucket, CollectiveArgs};
pub(super) use self::conv::ImplicitGemm;
pub(crate) use self::conv::{
    ConvArgs, ConvKernel, ConvMethod, ConvTile, DepthwiseTiling, Im2colTiling, SumSplits, SumSplitsArgs,
};
pub(crate) use self::custom::CustomCall;
pub(crate) use self::gemm::{Gemm, GemmArgs, GemmOutputs, MatrixLayout};
pub(crate) use self::gemm_tiling::GemmTiling;
pub(crate) use self::loops::{
    GroupBarrier, LoopGrid, PersistentLoop, PlannedLoop, Slots, StageShare, StageStart, TripMemory, TripPlace,
    TripStage,
};
pub(super) use self::lowering::OpLowering;
use self::lowering::OpNode;
pub(crate) use self::persistent_gemm::PersistentTiling;
pub(crate) use self::scan::{ScanArgs, ScanKernel};
pub(super) use self::scatter::ScatterMethod;
pub(crate) use self::scatter::{AtomicPass, ScatterArgs, ScatterForm, ScatterKernel};
pub(crate) use self::sort::{SortArgs, SortMethod, SortPass};
pub(crate) use self::sorted_scatter::{SortedScatterArgs, SortedScatterKernel};
use super::{ArgKinds, Buffer, Launch, Work};
use crate::base::DType;
use crate::graph::Coarse;

/// The launches that compute a node and its other parts, in order.
fn lower(op: &Coarse, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    match op {
        Coarse::Argsort(op) => sort::lower(op, node),
        Coarse::Attention(op) => attention::lower(op, node),
        Coarse::CachedAttention(op) => cached_attention::lower(op, node),
        Coarse::Collective(op) => collective::lower(op, node),
        Coarse::Conv(op) => conv::lower(op, node),
        Coarse::Custom(op) => custom::lower(op, node),
        Coarse::Epilogue(_) | Coarse::Matmul(_) => gemm::lower(node),
        Coarse::GroupedMatmul(op) => grouped_gemm::lower(op, node),
        Coarse::Loop(op) => loops::lower(op, node),
        Coarse::LoopMarker(_) => unreachable!("the `loops` pass has replaced it"),
        Coarse::Scan(op) => scan::lower(op, node),
        Coarse::Scatter(op) => scatter::lower(op, node),
        Coarse::SortedScatter(op) => sorted_scatter::lower(op, node),
    }
}

macro_rules! op_kernels {
    ($($variant:ident($kernel:ty),)*) => {
        /// Any kernel of a coarse op. It dereferences to the kernel's [`OpKernel`].
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(clippy::large_enum_variant, reason = "`Work` holds it in a box")]
        pub(crate) enum OpWork {
            $($variant($kernel),)*
        }

        $(impl From<$kernel> for Work {
            fn from(kernel: $kernel) -> Self {
                Self::Op(Box::new(OpWork::$variant(kernel)))
            }
        })*

        impl Deref for OpWork {
            type Target = dyn OpKernel;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$variant(kernel) => kernel,)*
                }
            }
        }
    };
}

op_kernels! {
    Attention(AttentionKernel),
    CachedAttention(CachedAttentionKernel),
    Collective(Bucket),
    Conv(ConvKernel),
    Custom(CustomCall),
    Gemm(Gemm),
    Loop(PlannedLoop),
    PersistentLoop(PersistentLoop),
    Scan(ScanKernel),
    Scatter(ScatterKernel),
    Sort(SortPass),
    SortedScatter(SortedScatterKernel),
    SumSplits(SumSplits),
}

/// What passes and dumps need to know of a coarse op's kernel.
pub(crate) trait OpKernel: ArgKinds {
    /// Its `kind` in dumps.
    fn kind(&self) -> &'static str;

    /// Its sizes and settings, which follow the kind in a launch's title.
    fn details(&self) -> String;

    /// The reason that a dump gives for a value going through memory to or from it.
    fn why_unfused(&self) -> &'static str;

    /// Whether a GPU leaves it to a library, or to the user's code.
    fn is_library_call(&self) -> bool {
        false
    }

    /// For a kernel that multiplies matrices, the type of its operands, and whether it rounds them to TF32.
    fn matmul_type(&self) -> Option<(DType, bool)> {
        None
    }
}

/// The type in which a kernel multiplies, as titles show it.
fn precision_name(dtype: DType, tf32: bool) -> String {
    if tf32 { "tf32".to_owned() } else { dtype.to_string() }
}

/// The words that apply, each after a comma.
fn flags<const N: usize>(words: [(bool, &str); N]) -> String {
    words.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, word)| [", ", word]).collect()
}
