//! The entry point of a kernel, and the struct of its arguments.
//!
//! Every kernel's first parameter, `params`, holds the latch's address and then the launch's own arguments.

use std::ops::Range;

use super::writer::{CodeWriter, emit};
use crate::compile::{ArgKind, Signature};

/// What every kernel starts with.
pub(crate) const PRELUDE: &str = include_str!("prelude.cuh");

/// A kernel's source, and how to launch it.
#[derive(Clone, Debug)]
pub(crate) struct KernelSource {
    /// The name of the entry point.
    pub name: String,
    /// Everything after the prelude.
    pub code: String,
    /// The files of this crate that wrote it, from `src/` on: those of its loops, and then that of its entry point.
    pub generators: Vec<&'static str>,
    /// The bytes of `code` that are copied from `.cuh` files, and so are the same in many kernels.
    pub templates: Vec<Range<usize>>,
    pub blocks: usize,
    pub threads: usize,
    /// The bytes of dynamic shared memory.
    pub shared_bytes: usize,
    /// Whether it uses instructions that only this very architecture has, as `sm_90a` does.
    pub is_arch_specific: bool,
    /// Whether all its blocks have to be on the GPU at once.
    pub is_cooperative: bool,
    /// If there are any, they are the kernel's second parameter, `maps`.
    pub tensor_maps: Vec<TensorMap>,
}

/// A matrix of 16-bit elements that a kernel loads by TMA, in boxes of 64 columns and with the swizzle of 128 bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorMap {
    /// The argument that is its address.
    pub arg: usize,
    /// Its columns, which are contiguous, and its rows.
    pub sizes: [usize; 2],
    pub row_bytes: usize,
    pub box_rows: usize,
    /// For a stack of such matrices, their number and the bytes from each to the next.
    pub stack: Option<[usize; 2]>,
}

impl KernelSource {
    /// The text that NVRTC compiles.
    pub fn translation_unit(&self) -> String {
        format!("{PRELUDE}\n{}", self.code)
    }
}

/// Declares in CUDA the struct that [`kernel_args!`](crate::compile::kernel_args) has declared in Rust.
pub(super) fn declare_args(code: &mut CodeWriter, signature: Signature) {
    let fields = signature.fields.iter().map(|(name, kind)| match kind {
        ArgKind::In | ArgKind::OptionalIn => format!("In {name};"),
        ArgKind::Out | ArgKind::OptionalOut | ArgKind::OptionalInOrOut => format!("Out {name};"),
        ArgKind::Number => format!("u64 {name};"),
    });
    emit!(code, "struct {} {{ {} }};", signature.name, Vec::from_iter(fields).join(" "));
}

/// A kernel that is being written. What its entry point needs goes into `code` first.
pub(super) struct EntryPoint {
    pub code: CodeWriter,
    /// The C++ type of `params.args`.
    args_type: String,
    /// The blocks that have to fit on a multiprocessor at once, which limits their registers.
    pub min_resident_blocks: Option<usize>,
    pub shared_bytes: usize,
    /// The blocks of a cluster, which can read each other's shared memory.
    pub cluster: usize,
    /// Whether it lets its PDL successor start before it waits itself.
    pub releases_early: bool,
    pub tensor_maps: Vec<TensorMap>,
}

impl EntryPoint {
    /// A kernel whose arguments have names.
    pub fn named(signature: Signature) -> Self {
        let mut entry = Self { args_type: signature.name.to_owned(), ..Self::listed(0) };
        declare_args(&mut entry.code, signature);
        entry
    }

    /// A kernel whose arguments are an array, as the parameters of fused kernels are.
    pub fn listed(count: usize) -> Self {
        let args_type = format!("u64[{count}]");
        Self {
            code: CodeWriter::default(),
            args_type,
            min_resident_blocks: None,
            shared_bytes: 0,
            cluster: 1,
            releases_early: false,
            tensor_maps: Vec::new(),
        }
    }

    /// Adds the text of a `.cuh` file.
    pub fn include(mut self, templates: &str) -> Self {
        self.code.include(templates);
        self
    }

    /// Writes the entry point, which waits for its PDL predecessor and then runs `body`.
    #[track_caller]
    pub fn finish(self, name: &str, grid: [usize; 2], body: impl FnOnce(&mut CodeWriter)) -> KernelSource {
        self.finish_without_wait(name, grid, |code| {
            emit!(code, "pdl_wait();");
            body(code);
        })
    }

    /// [`finish`](Self::finish) for a `body` that calls `pdl_wait` itself, after its first loads.
    #[track_caller]
    pub fn finish_without_wait(
        self,
        name: &str,
        [blocks, threads]: [usize; 2],
        body: impl FnOnce(&mut CodeWriter),
    ) -> KernelSource {
        let Self { mut code, args_type, min_resident_blocks, shared_bytes, cluster, releases_early, tensor_maps } =
            self;
        let resident = min_resident_blocks.map_or(String::new(), |blocks| format!(", {blocks}"));
        let cluster = if cluster > 1 { format!(" __cluster_dims__({cluster}, 1, 1)") } else { String::new() };
        let mut maps = "";
        if !tensor_maps.is_empty() {
            emit!(code, "struct TensorMaps {{ TensorMap at[{}]; }};", tensor_maps.len());
            maps = ", const __grid_constant__ TensorMaps maps";
        }
        emit!(code, "extern \"C\" __global__ void __launch_bounds__({threads}{resident}){cluster}");
        code.block(format_args!("{name}(const __grid_constant__ Params<{args_type}> params{maps})"), |code| {
            if releases_early {
                emit!(code, "pdl_release();");
            }
            body(code);
        });
        code.note_generator();
        let (code, generators, templates) = code.finish();
        KernelSource {
            name: name.to_owned(),
            code,
            generators,
            templates,
            blocks,
            threads,
            shared_bytes,
            is_arch_specific: false,
            is_cooperative: false,
            tensor_maps,
        }
    }
}
