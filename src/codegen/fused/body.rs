//! The device function that holds one fused kernel. Its parameters are `a0`, `a1` and so on.

use super::loops::LoopWriter;
use super::tiling::{BlockShare, MAX_THREADS, ThreadTiling};
use super::{prefetch, staging};
use crate::base::shape::Lanes;
use crate::codegen::cpp::CppType;
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{Atom, Expr, FusedKernel, GpuSpec, Param};

pub(super) struct KernelBody<'a> {
    number: usize,
    kernel: &'a FusedKernel,
    pub tiling: ThreadTiling,
    /// The dynamic shared memory of its staged rows.
    pub shared_bytes: usize,
    /// Whether it starts its loads first. What has to come before the rest, such as the PDL wait, is then a lambda that
    /// it takes as an argument.
    prefetches: bool,
}

impl<'a> KernelBody<'a> {
    pub fn define(
        code: &mut CodeWriter,
        number: usize,
        kernel: &'a FusedKernel,
        share: BlockShare,
        gpu: GpuSpec,
    ) -> Self {
        Self::write(code, number, kernel, share, gpu, true)
    }

    /// For a stage of a persistent loop. What that only reads, other stages write, so no pointer is `__restrict__`.
    pub fn define_for_loop(
        code: &mut CodeWriter,
        number: usize,
        kernel: &'a FusedKernel,
        share: BlockShare,
        gpu: GpuSpec,
    ) -> Self {
        Self::write(code, number, kernel, share, gpu, false)
    }

    fn write(
        code: &mut CodeWriter,
        number: usize,
        kernel: &'a FusedKernel,
        share: BlockShare,
        gpu: GpuSpec,
        may_restrict: bool,
    ) -> Self {
        let tiling = ThreadTiling::new(kernel, share, gpu);
        let prefetched = prefetch::choose(kernel, tiling, gpu);
        let prefetches = !prefetched.is_empty();
        let is_alone = matches!(share, BlockShare::Free { max_threads: MAX_THREADS }) && kernel.column_sums.is_none();
        let staged = if is_alone { staging::choose(kernel, tiling, gpu) } else { Vec::new() };
        let params = parameters(kernel, |i| {
            // The compiler may move a load through a `__restrict__` pointer over a wait or a barrier.
            let is_written = matches!(kernel.params[i], Param::Buffer { written: true, .. });
            let may_move = is_written || kernel.prefetchable.contains(&i);
            may_restrict && may_move && !prefetches && !kernel.in_place.as_flattened().contains(&i)
        });
        let [template, before] = if prefetches { ["template <class F> ", ", F before"] } else { [""; 2] };

        let Lanes { outer, len, inner } = kernel.lanes;
        emit!(code, "// {} over {outer} x {len} x {inner}: {}", kernel.template(), operations(kernel).join(", "));
        let head = format_args!("{template}INLINE void body{number}(u32 block, Latch* latch{before}{params})");
        code.block(head, |code| {
            emit!(code, "typedef {} idx;", index_type(kernel));
            let mut writer = LoopWriter::new(kernel, tiling);
            if !prefetches {
                writer.exit_unless_guard_holds(code);
            }
            match &kernel.column_sums {
                Some(sums) => writer.rows_with_column_sums(code, sums, &prefetched),
                None if len == 1 => writer.map(code, &prefetched),
                None => writer.reduction(code, &prefetched, &staged),
            }
        });
        emit!(code, "");
        Self { number, kernel, tiling, shared_bytes: staged.iter().map(|row| row.bytes).sum(), prefetches }
    }

    /// Statements that run the lambda `before`, and the kernel on the array `args`.
    pub fn call(&self, block: &str, latch: &str, args: &str, before: &str) -> String {
        let args = arguments(self.kernel, args);
        if self.prefetches {
            format!("body{}({block}, {latch}, {before}{args})", self.number)
        } else {
            format!("{before}(); body{}({block}, {latch}{args})", self.number)
        }
    }
}

/// The declarations of a kernel's parameters, each after a comma.
pub(super) fn parameters(kernel: &FusedKernel, is_restrict: impl Fn(usize) -> bool) -> String {
    let declare = |(i, &param): (usize, &Param)| {
        format!(",\n    {} {}a{i}", param_type(param), if is_restrict(i) { "__restrict__ " } else { "" })
    };
    kernel.params.iter().enumerate().map(declare).collect()
}

/// Their arguments from the array `args`, each after a comma.
pub(super) fn arguments(kernel: &FusedKernel, args: &str) -> String {
    kernel.params.iter().enumerate().map(|(i, &param)| format!(", ({}){args}[{i}]", param_type(param))).collect()
}

/// The distinct operations of a kernel, in order.
pub(super) fn operations(kernel: &FusedKernel) -> Vec<&'static str> {
    let mut names = Vec::new();
    for value in &kernel.values {
        let name = match value.expr {
            Expr::Unary(op, _) => op.name(),
            Expr::Binary(op, ..) => op.name(),
            Expr::Compare(op, ..) => op.name(),
            Expr::Reduce(kind, _) => kind.name(),
            Expr::Select(..) => "select",
            Expr::Uniform { .. } => "uniform",
            Expr::Convert(_) | Expr::Narrow(..) => "cast",
            Expr::Literal(_) | Expr::Number(_) | Expr::Load { .. } | Expr::Position(_) => continue,
        };
        names.extend((!names.contains(&name)).then_some(name));
    }
    if names.is_empty() { vec!["copy"] } else { names }
}

fn param_type(param: Param) -> String {
    let element = CppType::from(param.dtype());
    match param {
        Param::Buffer { written: true, .. } => format!("{element}*"),
        Param::Buffer { written: false, .. } => format!("const {element}*"),
        Param::Number => element.to_string(),
    }
}

/// 32 bits, unless a position anywhere in the kernel can pass 2^31.
pub(super) fn index_type(kernel: &FusedKernel) -> CppType {
    let accesses = kernel.accesses().map(|(_, index)| index);
    let mut largest = kernel.lanes.elements() as i64;
    for index in kernel.values.iter().filter_map(|value| value.expr.index()).chain(accesses) {
        largest = largest.max(index.upper_bound());
        index.visit(&mut |atom| {
            if let Atom::Digit { of, .. } = atom {
                largest = largest.max(of.upper_bound());
            }
        });
    }
    if largest > i32::MAX.into() { CppType::U64 } else { CppType::U32 }
}
