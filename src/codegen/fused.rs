//! The map, row and column templates, and several maps packed into one kernel.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::scalar::{Printer, binary, literal, type_name};
use super::text::{Text, emit};
use super::{Source, finish};
use crate::base::shape::Lanes;
use crate::compile::{Atom, Effect, Expr, Kernel, Param, Reach, ValueId};

const WARP: usize = 32;
const MAP_THREADS: usize = 256;
/// A thread keeps values in registers between two passes over a lane if it has at most this many
/// elements of it. With more, it computes them again.
const KEPT_ELEMENTS: usize = 16;

/// How a block's threads are spread over a kernel's loops.
#[derive(Clone, Copy)]
struct Tiling {
    /// The points that a block works on at once.
    points: usize,
    /// The threads that share a point's lane.
    sharers: usize,
    /// How many elements each thread takes in turn.
    turns: usize,
    blocks: usize,
}

impl Tiling {
    fn new(lanes: Lanes) -> Self {
        let (all, len) = (lanes.points(), lanes.len);
        if len == 1 {
            let turns = if all > 1 << 19 { 4 } else { 1 };
            return Self { points: MAP_THREADS, sharers: 1, turns, blocks: all.div_ceil(MAP_THREADS * turns) };
        }
        // A small kernel is bound by latency, so it spreads over more threads.
        let wanted = len.div_ceil(if lanes.elements() <= 1 << 17 { 2 } else { 4 }).next_power_of_two();
        let (points, sharers) = if lanes.inner == 1 {
            let sharers = wanted.clamp(len.next_power_of_two().min(WARP), 1024);
            ((128 / sharers).max(1), sharers)
        } else {
            let across = all.next_power_of_two().min(WARP);
            let sharers = wanted.min(if all >= 1 << 15 { 8 } else { 512 / across });
            (across.max(128 / sharers), sharers)
        };
        Self { points, sharers, turns: len.div_ceil(sharers), blocks: all.div_ceil(points) }
    }

    fn threads(self) -> usize {
        self.points * self.sharers
    }
}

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
        blocks += Tiling::new(kernel.lanes).blocks;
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
    finish(text, name, args, [blocks, Tiling::new(members[0].lanes).threads()], |text| {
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
        Param::Buffer { dtype, written } => format!("{}{}*", if written { "" } else { "const " }, type_name(dtype)),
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
        format!(",\n    {} {}a{i}", param_type(param), if param == Param::Number { "" } else { "__restrict__ " })
    });
    text.block(
        format_args!("INLINE void body{number}(u32 block, Latch* latch{})", params.collect::<String>()),
        |text| {
            emit!(text, "typedef {} idx;", if needs_long_indices(kernel) { "u64" } else { "u32" });
            kernel.guard.iter().for_each(|param| emit!(text, "if (!*a{param}) return;"));
            let printer = Printer { kernel, names: (0..kernel.values.len()).map(|id| format!("v{id}")).collect() };
            let tiling = Tiling::new(kernel.lanes);
            if len == 1 { map(text, &printer, tiling) } else { reduction(text, printer, tiling) }
        },
    );
    emit!(text, "");
}

fn define(text: &mut Text, printer: &Printer<'_>, id: ValueId) {
    let name = &printer.names[id];
    if name.ends_with(']') {
        emit!(text, "{name} = {};", printer.value(id));
    } else {
        emit!(text, "const {} {name} = {};", type_name(printer.kernel.values[id].dtype), printer.value(id));
    }
}

fn map(text: &mut Text, printer: &Printer<'_>, Tiling { points, turns, .. }: Tiling) {
    let kernel = printer.kernel;
    let (count, ids) = (kernel.lanes.points(), 0..kernel.values.len());
    let (uniform, varying): (Vec<_>, Vec<_>) = ids.partition(|&id| kernel.values[id].reach == Reach::Uniform);
    uniform.into_iter().for_each(|id| define(text, printer, id));
    emit!(text, "#pragma unroll");
    text.block(format_args!("for (u32 turn = 0; turn < {turns}; ++turn)"), |text| {
        emit!(text, "const idx p = (idx(block) * {turns} + turn) * {points} + threadIdx.x;");
        if !count.is_multiple_of(points * turns) {
            emit!(text, "if (p >= {count}) return;");
        }
        varying.into_iter().for_each(|id| define(text, printer, id));
        kernel.effects.iter().for_each(|effect| emit!(text, "{}", printer.effect(effect)));
    });
}

/// One pass over a lane. It can use the results of all earlier passes.
#[derive(Default)]
struct Pass<'a> {
    /// Values of the point that become computable before it.
    before: Vec<ValueId>,
    elements: BTreeSet<ValueId>,
    reductions: Vec<ValueId>,
    effects: Vec<&'a Effect>,
}

/// The passes of a kernel, and the values that one pass keeps for a later one.
fn passes(kernel: &Kernel, keeps: bool) -> (Vec<Pass<'_>>, BTreeSet<ValueId>) {
    let mut depths: Vec<usize> = Vec::new();
    let mut passes = vec![Pass::default()];
    for (id, value) in kernel.values.iter().enumerate() {
        let mut depth = value.expr.operands().iter().map(|&operand| depths[operand]).max().unwrap_or(0);
        if matches!(value.expr, Expr::Reduce(..)) {
            passes[depth].reductions.push(id);
            depth += 1;
            passes.resize_with(passes.len().max(depth + 1), Pass::default);
        } else if value.reach != Reach::Element {
            passes[depth].before.push(id);
        }
        depths.push(depth);
    }
    for effect in kernel.effects.iter().filter(|effect| effect.reach() == Reach::Element) {
        passes[effect.operands().iter().map(|&operand| depths[operand]).max().unwrap_or(0)].effects.push(effect);
    }

    let (mut computed, mut kept) = (BTreeSet::<ValueId>::new(), BTreeSet::new());
    for pass in &mut passes {
        let reduced = pass.reductions.iter().flat_map(|&id| kernel.values[id].expr.operands());
        let mut pending: Vec<_> = reduced.chain(pass.effects.iter().flat_map(|effect| effect.operands())).collect();
        while let Some(id) = pending.pop() {
            if keeps && computed.contains(&id) {
                kept.insert(id);
            } else if kernel.values[id].reach == Reach::Element && pass.elements.insert(id) {
                pending.extend(kernel.values[id].expr.operands());
            }
        }
        computed.extend(&pass.elements);
    }
    (passes, kept)
}

fn reduction(text: &mut Text, mut printer: Printer<'_>, tiling: Tiling) {
    let (kernel, Tiling { points, sharers, turns, .. }) = (printer.kernel, tiling);
    let (all, len, is_row) = (kernel.lanes.points(), kernel.lanes.len, kernel.lanes.inner == 1);
    if is_row {
        emit!(text, "const u32 slot = threadIdx.x / {sharers}, sharer = threadIdx.x % {sharers};");
    } else {
        emit!(text, "const u32 slot = threadIdx.x % {points}, sharer = threadIdx.x / {points};");
    }
    // Threads past the last point have to reach every barrier, so they repeat it and write nothing.
    let live = (!all.is_multiple_of(points)).then_some("live");
    if live.is_some() {
        emit!(text, "const bool live = idx(block) * {points} + slot < {all};");
        emit!(text, "const idx p = live ? idx(block) * {points} + slot : {};", all - 1);
    } else {
        emit!(text, "const idx p = idx(block) * {points} + slot;");
    }

    let (passes, kept) = passes(kernel, turns <= KEPT_ELEMENTS);
    for id in kept {
        emit!(text, "{} v{id}[{turns}];", type_name(kernel.values[id].dtype));
        printer.names[id] += "[turn]";
    }
    for pass in passes {
        pass.before.iter().for_each(|&id| define(text, &printer, id));
        if pass.reductions.is_empty() && pass.effects.is_empty() {
            continue;
        }
        let totals: Vec<_> = pass.reductions.iter().map(|&id| Total::new(kernel, id)).collect();
        totals.iter().for_each(|total| emit!(text, "{} v{} = {};", total.type_name(), total.id, total.identity()));
        emit!(text, "#pragma unroll {}", if turns <= KEPT_ELEMENTS { turns } else { 4 });
        text.block(format_args!("for (idx turn = 0; turn < {turns}; ++turn)"), |text| {
            emit!(text, "const idx r = turn * {sharers} + sharer;");
            text.guarded((!len.is_multiple_of(sharers)).then(|| format!("r < {len}")).as_deref(), |text| {
                pass.elements.iter().for_each(|&id| define(text, &printer, id));
                totals.iter().for_each(|total| total.take(text, &printer.names[total.operand]));
                text.guarded(live.filter(|_| !pass.effects.is_empty()), |text| {
                    pass.effects.iter().for_each(|effect| emit!(text, "{}", printer.effect(effect)));
                });
            });
        });
        share(text, &totals, tiling, is_row);
    }
    let mut per_point = kernel.effects.iter().filter(|effect| effect.reach() != Reach::Element).peekable();
    if per_point.peek().is_some() {
        text.guarded(Some(if live.is_some() { "live && sharer == 0" } else { "sharer == 0" }), |text| {
            per_point.for_each(|effect| emit!(text, "{}", printer.effect(effect)));
        });
    }
}

/// The running result of a reduction.
struct Total {
    id: ValueId,
    operand: ValueId,
    kind: crate::graph::Reduce,
    dtype: crate::base::DType,
}

impl Total {
    fn new(kernel: &Kernel, id: ValueId) -> Self {
        let Expr::Reduce(kind, operand) = kernel.values[id].expr else { unreachable!("a pass lists reductions") };
        Self { id, operand, kind, dtype: kernel.values[id].dtype }
    }

    fn type_name(&self) -> &'static str {
        type_name(self.dtype)
    }

    fn identity(&self) -> String {
        literal(self.kind.identity(self.dtype), self.dtype)
    }

    fn take(&self, text: &mut Text, term: &str) {
        let name = format!("v{}", self.id);
        emit!(text, "{name} = {};", binary(self.kind.combine(), self.dtype, &name, term));
    }
}

/// Combines the totals of a point's threads, in a fixed order, and gives each of them the result.
fn share(text: &mut Text, totals: &[Total], tiling: Tiling, is_row: bool) {
    let Tiling { points, sharers, .. } = tiling;
    let apart = if is_row { 1 } else { points };
    let in_warp = (WARP / apart).clamp(1, sharers);
    if in_warp > 1 && !totals.is_empty() {
        emit!(text, "#pragma unroll");
        text.block(format_args!("for (u32 lane = {apart}; lane < {}; lane *= 2)", apart * in_warp), |text| {
            totals.iter().for_each(|total| total.take(text, &format!("__shfl_xor_sync(~0u, v{}, lane)", total.id)));
        });
    }
    let parts = sharers / in_warp;
    if parts == 1 || totals.is_empty() {
        return;
    }
    for total in totals {
        emit!(text, "__shared__ {} parts{}[{parts}][{points}];", total.type_name(), total.id);
        emit!(text, "if (sharer % {in_warp} == 0) parts{0}[sharer / {in_warp}][slot] = v{0};", total.id);
    }
    emit!(text, "__syncthreads();");
    totals.iter().for_each(|total| emit!(text, "v{0} = parts{0}[0][slot];", total.id));
    emit!(text, "#pragma unroll");
    text.block(format_args!("for (u32 part = 1; part < {parts}; ++part)"), |text| {
        totals.iter().for_each(|total| total.take(text, &format!("parts{}[part][slot]", total.id)));
    });
}
