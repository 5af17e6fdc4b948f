//! The entry point of a fused kernel, or of several maps that are packed into one.

use std::collections::HashMap;
use std::sync::Arc;

use super::scalar::type_name;
use super::text::{Text, emit};
use super::tiling::{MOST_THREADS, Share, Tiling};
use super::{Source, fetch, finish_with, loops};
use crate::base::shape::Lanes;
use crate::compile::{Atom, Expr, Kernel, Param};

pub(super) fn generate(members: &[Arc<Kernel>], commits: bool, reports: bool) -> Source {
    let mut text = Text::default();
    let (mut bodies, mut numbers): (Vec<Body<'_>>, HashMap<&Kernel, usize>) = Default::default();
    // For each member: its first block, its first argument, and its body.
    let mut table = Vec::new();
    let mut blocks = 0;
    let mut args = 0;
    for kernel in members {
        let body = *numbers.entry(kernel).or_insert_with(|| {
            bodies.push(Body::define(&mut text, bodies.len(), kernel, Share::Free { most_threads: MOST_THREADS }));
            bodies.len() - 1
        });
        table.push(format!("{{{blocks}, {args}, {body}}}"));
        blocks += bodies[body].tiling.blocks;
        args += kernel.params.len();
    }
    if members.len() > 1 {
        emit!(text, "struct Member {{ u32 block, arg, body; }};");
        emit!(text, "__constant__ Member members[] = {{{}}};\n", table.join(", "));
    }

    let name = match (commits, members) {
        (true, _) => "commit".to_owned(),
        (false, [kernel]) => {
            format!("{}_{}", kernel.template(), operations(kernel).into_iter().take(4).collect::<Vec<_>>().join("_"))
        }
        (false, _) => "pack".to_owned(),
    };
    finish_with(text, name, args + usize::from(reports), [blocks, bodies[0].tiling.threads()], 0, |text| {
        emit!(text, "const auto before = [] {{ follow(); }};");
        // The launch that a commit overlaps makes no check, so the latch is settled.
        emit!(text, "const bool is_shut = {};", if commits { "args.latch->key != 0" } else { "false" });
        if reports {
            emit!(text, "if (blockIdx.x == 0 && threadIdx.x == 0) publish(args.latch, (u64*)args.at[{args}]);");
        }
        if members.len() == 1 {
            emit!(text, "if (is_shut) return follow();");
            return emit!(text, "{};", bodies[0].call("blockIdx.x", "args.latch", "args.at", "before"));
        }
        emit!(text, "u32 low = 0, high = {};", members.len());
        text.block(format_args!("while (high - low > 1)"), |text| {
            emit!(text, "const u32 middle = (low + high) / 2;");
            emit!(text, "if (members[middle].block <= blockIdx.x) low = middle; else high = middle;");
        });
        emit!(text, "const u32 block = blockIdx.x - members[low].block;");
        emit!(text, "const u64* at = args.at + members[low].arg;");
        emit!(text, "if (is_shut) return follow();");
        text.block(format_args!("switch (members[low].body)"), |text| {
            for (number, body) in bodies.iter().enumerate() {
                emit!(text, "case {number}: {}; return;", body.call("block", "args.latch", "at", "before"));
            }
        });
    })
}

/// The distinct operations of a kernel, in order.
pub(super) fn operations(kernel: &Kernel) -> Vec<&'static str> {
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
    match param {
        Param::Buffer { dtype, written, .. } => format!("{}{}*", if written { "" } else { "const " }, type_name(dtype)),
        Param::Number => "i64".to_owned(),
    }
}

/// Whether a position anywhere in the kernel can pass 2^31.
fn needs_long_indices(kernel: &Kernel) -> bool {
    let stores = kernel.accesses().map(|(_, index)| index);
    let mut largest = kernel.lanes.elements() as i64;
    for index in kernel.values.iter().filter_map(|value| value.expr.index()).chain(stores) {
        largest = largest.max(index.greatest());
        index.visit(&mut |atom| {
            if let Atom::Digit { of, .. } = atom {
                largest = largest.max(of.greatest());
            }
        });
    }
    largest > i32::MAX.into()
}

/// The function that holds a kernel's loops.
pub(super) struct Body<'a> {
    number: usize,
    kernel: &'a Kernel,
    tiling: Tiling,
    /// Whether it starts its loads first, and so takes what has to come before the rest as an argument.
    fetches: bool,
}

impl<'a> Body<'a> {
    pub fn define(text: &mut Text, number: usize, kernel: &'a Kernel, share: Share) -> Self {
        let Lanes { outer, len, inner } = kernel.lanes;
        let tiling = Tiling::new(kernel, share);
        let fetched = fetch::choose(kernel, tiling);
        let fetches = !fetched.is_empty();
        emit!(text, "// {} over {outer} x {len} x {inner}: {}", kernel.template(), operations(kernel).join(", "));
        let params = kernel.params.iter().enumerate().map(|(i, &param)| {
            // The compiler would be free to move a load through such a pointer over a wait or a barrier.
            let is_still = matches!(param, Param::Buffer { written: true, .. }) || kernel.settled.contains(&i);
            let is_alone = is_still && !fetches && !kernel.overwritten.as_flattened().contains(&i);
            format!(",\n    {} {}a{i}", param_type(param), if is_alone { "__restrict__ " } else { "" })
        });
        let params = params.collect::<String>();
        let [template, before] = if fetches { ["template <class F> ", ", F before"] } else { [""; 2] };
        text.block(
            format_args!("{template}INLINE void body{number}(u32 block, Latch* latch{before}{params})"),
            |text| {
                emit!(text, "typedef {} idx;", if needs_long_indices(kernel) { "u64" } else { "u32" });
                kernel.guard.iter().for_each(|param| emit!(text, "if (!*a{param}) return;"));
                loops::body(text, kernel, tiling, &fetched);
            },
        );
        emit!(text, "");
        Self { number, kernel, tiling, fetches }
    }

    /// Statements that run the lambda `before`, and the kernel.
    pub fn call(&self, block: &str, latch: &str, args: &str, before: &str) -> String {
        let params = self.kernel.params.iter().enumerate();
        let args: String = params.map(|(i, &param)| format!(", ({}){args}[{i}]", param_type(param))).collect();
        if self.fetches {
            format!("body{}({block}, {latch}, {before}{args})", self.number)
        } else {
            format!("{before}(); body{}({block}, {latch}{args})", self.number)
        }
    }
}
