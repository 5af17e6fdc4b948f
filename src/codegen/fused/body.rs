//! The device function that holds one fused kernel. Its parameters are `a0`, `a1` and so on.

use super::loops::LoopWriter;
use super::prefetch;
use super::tiling::{BlockShare, ThreadTiling};
use crate::base::shape::Lanes;
use crate::codegen::cpp::CppType;
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{Atom, Expr, FusedKernel, GpuSpec, Param};

pub(super) struct KernelBody<'a> {
    number: usize,
    kernel: &'a FusedKernel,
    pub tiling: ThreadTiling,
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
        let tiling = ThreadTiling::new(kernel, share, gpu);
        let prefetched = prefetch::choose(kernel, tiling, gpu);
        let prefetches = !prefetched.is_empty();
        let params = kernel.params.iter().enumerate().map(|(i, &param)| {
            // The compiler may move a load through a `__restrict__` pointer over a wait or a barrier.
            let may_move = matches!(param, Param::Buffer { written: true, .. }) || kernel.prefetchable.contains(&i);
            let is_restrict = may_move && !prefetches && !kernel.in_place.as_flattened().contains(&i);
            format!(",\n    {} {}a{i}", param_type(param), if is_restrict { "__restrict__ " } else { "" })
        });
        let params: String = params.collect();
        let [template, before] = if prefetches { ["template <class F> ", ", F before"] } else { [""; 2] };

        let Lanes { outer, len, inner } = kernel.lanes;
        emit!(code, "// {} over {outer} x {len} x {inner}: {}", kernel.template(), operations(kernel).join(", "));
        let head = format_args!("{template}INLINE void body{number}(u32 block, Latch* latch{before}{params})");
        code.block(head, |code| {
            emit!(code, "typedef {} idx;", index_type(kernel));
            kernel.guard.iter().for_each(|param| emit!(code, "if (!*a{param}) return;"));
            let writer = LoopWriter::new(kernel, tiling);
            if len == 1 { writer.map(code, &prefetched) } else { writer.reduction(code, &prefetched) }
        });
        emit!(code, "");
        Self { number, kernel, tiling, prefetches }
    }

    /// Statements that run the lambda `before`, and the kernel on the array `args`.
    pub fn call(&self, block: &str, latch: &str, args: &str, before: &str) -> String {
        let params = self.kernel.params.iter().enumerate();
        let args: String = params.map(|(i, &param)| format!(", ({}){args}[{i}]", param_type(param))).collect();
        if self.prefetches {
            format!("body{}({block}, {latch}, {before}{args})", self.number)
        } else {
            format!("{before}(); body{}({block}, {latch}{args})", self.number)
        }
    }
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
fn index_type(kernel: &FusedKernel) -> CppType {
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
