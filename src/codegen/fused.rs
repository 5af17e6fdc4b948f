//! The entry point of a fused kernel, or of several maps that are packed into one.

use std::collections::HashMap;
use std::sync::Arc;

use super::scalar::type_name;
use super::text::{Text, emit};
use super::tiling::Tiling;
use super::{Source, finish, loops};
use crate::base::shape::Lanes;
use crate::compile::{Atom, Effect, Expr, Kernel, Param};

pub(super) fn generate(members: &[Arc<Kernel>], commits: bool) -> Source {
    let mut text = Text::default();
    let (mut bodies, mut numbers): (Vec<&Kernel>, HashMap<&Kernel, usize>) = Default::default();
    // For each member: its first block, its first argument, and its body.
    let (mut table, mut blocks, mut args) = (Vec::new(), 0, 0);
    for kernel in members {
        let body = *numbers.entry(kernel).or_insert_with(|| {
            function(&mut text, bodies.len(), kernel);
            bodies.push(kernel);
            bodies.len() - 1
        });
        table.push(format!("{{{blocks}, {args}, {body}}}"));
        blocks += Tiling::new(kernel).blocks;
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
    finish(text, name, args, [blocks, Tiling::new(&members[0]).threads()], |text| {
        if commits {
            emit!(text, "if (args.latch->key != 0) return;");
        }
        if let [kernel] = members {
            return emit!(text, "{};", call(0, kernel, "blockIdx.x", "args.at"));
        }
        emit!(text, "u32 low = 0, high = {};", members.len());
        text.block(format_args!("while (high - low > 1)"), |text| {
            emit!(text, "const u32 middle = (low + high) / 2;");
            emit!(text, "if (members[middle].block <= blockIdx.x) low = middle; else high = middle;");
        });
        emit!(text, "const u32 block = blockIdx.x - members[low].block;");
        emit!(text, "const u64* at = args.at + members[low].arg;");
        text.block(format_args!("switch (members[low].body)"), |text| {
            for (number, kernel) in bodies.iter().enumerate() {
                emit!(text, "case {number}: return {};", call(number, kernel, "block", "at"));
            }
        });
    })
}

/// The distinct operations of a kernel, in order.
fn operations(kernel: &Kernel) -> Vec<&'static str> {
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

fn call(body: usize, kernel: &Kernel, block: &str, args: &str) -> String {
    let args: String =
        kernel.params.iter().enumerate().map(|(i, &param)| format!(", ({}){args}[{i}]", param_type(param))).collect();
    format!("body{body}({block}, args.latch{args})")
}

/// Whether a position anywhere in the kernel can pass 2^31.
fn needs_long_indices(kernel: &Kernel) -> bool {
    let stores = kernel
        .effects
        .iter()
        .filter_map(|effect| if let Effect::Store { index, .. } = effect { Some(index) } else { None });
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

fn function(text: &mut Text, number: usize, kernel: &Kernel) {
    let Lanes { outer, len, inner } = kernel.lanes;
    emit!(text, "// {} over {outer} x {len} x {inner}: {}", kernel.template(), operations(kernel).join(", "));
    let params = kernel.params.iter().enumerate().map(|(i, &param)| {
        let is_alone = param != Param::Number && !kernel.overwritten.as_flattened().contains(&i);
        format!(",\n    {} {}a{i}", param_type(param), if is_alone { "__restrict__ " } else { "" })
    });
    text.block(
        format_args!("INLINE void body{number}(u32 block, Latch* latch{})", params.collect::<String>()),
        |text| {
            emit!(text, "typedef {} idx;", if needs_long_indices(kernel) { "u64" } else { "u32" });
            kernel.guard.iter().for_each(|param| emit!(text, "if (!*a{param}) return;"));
            loops::body(text, kernel);
        },
    );
    emit!(text, "");
}
