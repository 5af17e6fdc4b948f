//! What a launch does. It holds no addresses, so it also identifies the code that does it.

use std::sync::Arc;

use super::{ApplyVoteArgs, ArgKind, ArgKinds, ArgList, CastVoteArgs, FusedKernel, kernel_args};
use crate::compile::{Bucket, Gemm, GemmTiling, OpWork, PersistentTiling, PlannedLoop};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    /// Copies the frame's scalars to the device. It takes [`UploadArgs`].
    Upload,
    Fused(FusedKernels),
    /// Sequences that do not depend on each other, each on some of the launch's blocks. Horizontal fusion makes one
    /// launch of several. Their arguments follow one another.
    Sequences(Vec<KernelSequence>),
    /// A launch of a coarse op.
    Op(Box<OpWork>),
    WriteRows(RowWrites),
    /// Writes this rank's vote. It takes [`CastVoteArgs`].
    CastVote,
    /// Sets the latch if the ranks' vote shows an [`AbortReason`](super::AbortReason). It takes [`ApplyVoteArgs`].
    ApplyVote,
    /// Copies the latch to the frame's status. It takes [`ReportArgs`].
    Report,
}

kernel_args! {
    struct UploadArgs {
        from: In,
        to: Out,
    }
}

kernel_args! {
    struct ReportArgs {
        status: Out,
    }
}

impl Work {
    pub fn op(&self) -> Option<&OpWork> {
        if let Self::Op(op) = self { Some(op) } else { None }
    }

    pub fn as_loop(&self) -> Option<&PlannedLoop> {
        if let OpWork::Loop(planned) = self.op()? { Some(planned) } else { None }
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        if let OpWork::Collective(bucket) = self.op()? { Some(bucket) } else { None }
    }

    /// How many GEMMs and convolutions it computes.
    pub fn matmuls(&self) -> usize {
        match self {
            Self::Sequences(sequences) => sequences.iter().filter(|sequence| sequence.gemm.is_some()).count(),
            _ => matches!(self.op(), Some(OpWork::Gemm(_) | OpWork::Conv(_))).into(),
        }
    }

    pub fn has_matmul(&self) -> bool {
        self.matmuls() > 0
    }

    /// Its fused kernels, each with the position of its first argument.
    pub fn kernels_with_args(&self) -> Vec<(&FusedKernel, usize)> {
        match self {
            Self::Fused(kernels) => kernels.members_with_args().collect(),
            Self::Sequences(sequences) => KernelSequence::with_args(sequences)
                .flat_map(|(sequence, first)| sequence.stages_with_args().map(move |(stage, arg)| (stage, first + arg)))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// Whether it writes variables.
    pub fn commits(&self) -> bool {
        matches!(self, Self::Fused(FusedKernels { commits: true, .. }) | Self::WriteRows(_))
    }

    /// Whether a GPU leaves it to a library, or to the user's code.
    pub fn is_library_call(&self) -> bool {
        self.op().is_some_and(|op| op.is_library_call())
    }
}

impl ArgKinds for Work {
    fn arg_kinds(&self) -> Vec<ArgKind> {
        match self {
            Self::Upload => <UploadArgs>::SIGNATURE.kinds(),
            Self::Fused(FusedKernels { members, reports, .. }) => {
                let status = reports.then_some(ArgKind::Out);
                members.iter().flat_map(|kernel| kernel.arg_kinds()).chain(status).collect()
            }
            Self::Sequences(sequences) => sequences.iter().flat_map(KernelSequence::arg_kinds).collect(),
            Self::Op(op) => op.arg_kinds(),
            Self::WriteRows(writes) => writes.arg_kinds(),
            Self::CastVote => <CastVoteArgs>::SIGNATURE.kinds(),
            Self::ApplyVote => <ApplyVoteArgs>::SIGNATURE.kinds(),
            Self::Report => <ReportArgs>::SIGNATURE.kinds(),
        }
    }
}

/// One fused kernel, or several independent ones that are packed into one launch. Their arguments follow one another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FusedKernels {
    pub members: Vec<Arc<FusedKernel>>,
    /// Whether they write variables. They then do nothing while the latch is set.
    pub commits: bool,
    /// Whether the launch also does the work of a [`Work::Report`], whose argument then comes last.
    pub reports: bool,
}

impl FusedKernels {
    /// A launch of one kernel that writes no variable.
    pub fn single(kernel: FusedKernel) -> Self {
        Self { members: vec![Arc::new(kernel)], commits: false, reports: false }
    }

    /// The kernel, if the launch is such a one.
    pub fn as_single(&self) -> Option<&Arc<FusedKernel>> {
        if let ([kernel], false) = (&self.members[..], self.commits) { Some(kernel) } else { None }
    }

    /// Each member, with the position of its first argument.
    pub fn members_with_args(&self) -> impl Iterator<Item = (&FusedKernel, usize)> {
        with_first_args(&self.members, 0)
    }

    /// The position of the status among the arguments, if it reports.
    pub fn status_arg(&self) -> Option<usize> {
        self.reports.then(|| self.members.iter().map(|kernel| kernel.params.len()).sum())
    }
}

fn with_first_args(kernels: &[Arc<FusedKernel>], first: usize) -> impl Iterator<Item = (&FusedKernel, usize)> {
    kernels.iter().scan(first, |next, kernel| Some((&**kernel, std::mem::replace(next, *next + kernel.params.len()))))
}

/// The most threads of a sequence without a GEMM in a launch of several. All of them get the block size of the widest.
pub(crate) const MERGED_THREADS: usize = 256;

/// A generated GEMM, then fused kernels, which each block runs one after another on its own share of the data. Row
/// fusion makes a sequence of several stages.
///
/// Its arguments are the GEMM's [`GeneratedGemmArgs`] if there is one, and then those of each stage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelSequence {
    /// The first stage is its epilogue, and takes its accumulators as [`FusedKernel::accumulator`].
    pub gemm: Option<GeneratedGemm>,
    pub stages: Vec<Arc<FusedKernel>>,
    /// If it is set, each stage has this many rows, and a block owns some of them whole. Else all stages share the GEMM's tiles.
    pub rows: Option<usize>,
}

impl KernelSequence {
    /// How many of the arguments are the GEMM's.
    pub fn gemm_arg_count(&self) -> usize {
        if self.gemm.is_some() { <GeneratedGemmArgs>::SIGNATURE.fields.len() } else { 0 }
    }

    pub fn arg_count(&self) -> usize {
        self.gemm_arg_count() + self.stages.iter().map(|stage| stage.params.len()).sum::<usize>()
    }

    /// Each stage, with the position of its first argument among the sequence's.
    pub fn stages_with_args(&self) -> impl Iterator<Item = (&FusedKernel, usize)> {
        with_first_args(&self.stages, self.gemm_arg_count())
    }

    /// The stages that are not fused with the GEMM.
    pub fn stages_after_epilogue(&self) -> &[Arc<FusedKernel>] {
        &self.stages[usize::from(self.gemm.is_some())..]
    }

    /// Each of `sequences`, with the position of its first argument among the launch's.
    pub fn with_args(sequences: &[Self]) -> impl Iterator<Item = (&Self, usize)> {
        sequences
            .iter()
            .scan(0, |next, sequence| Some((sequence, std::mem::replace(next, *next + sequence.arg_count()))))
    }
}

impl ArgKinds for KernelSequence {
    fn arg_kinds(&self) -> Vec<ArgKind> {
        let gemm = self.gemm.iter().flat_map(ArgKinds::arg_kinds);
        gemm.chain(self.stages.iter().flat_map(|stage| stage.arg_kinds())).collect()
    }
}

/// A GEMM that has a kernel of ours. Its bias and its addend are left to the stage that follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GeneratedGemm {
    pub gemm: Gemm,
    pub method: GemmMethod,
    /// For the left and the right operand, as in [`FusedKernel::prefetchable`].
    pub prefetchable: [bool; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GemmMethod {
    /// For a GEMM that is bound by latency. Its launch may hold more stages and sequences.
    Small(GemmTiling),
    /// For a large one on `sm_90`. Its epilogue gets rounded results, and is all else that its launch holds.
    Persistent(PersistentTiling),
}

impl GeneratedGemm {
    pub fn small(&self) -> Option<GemmTiling> {
        if let GemmMethod::Small(tiling) = self.method { Some(tiling) } else { None }
    }

    pub fn persistent(&self) -> Option<PersistentTiling> {
        if let GemmMethod::Persistent(tiling) = self.method { Some(tiling) } else { None }
    }
}

kernel_args! {
    struct GeneratedGemmArgs for GeneratedGemm {
        left: In,
        right: In,
        ends: OptionalIn,
    }
}

impl GeneratedGemmArgs<usize> {
    /// Where each stands among a sequence's arguments.
    pub const POSITIONS: Self = Self { left: 0, right: 1, ends: 2 };
}

/// Writes `count` rows into a table of `table_rows`, unless the latch is set. No two have the same index, and one with
/// an index outside the table is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RowWrites {
    pub count: usize,
    pub row_bytes: usize,
    pub table_rows: usize,
}

kernel_args! {
    struct RowWritesArgs for RowWrites {
        values: In,
        indices: In,
        table: Out,
    }
}
