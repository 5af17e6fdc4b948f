//! The body of a fused kernel: the map, row and column templates.

use std::collections::BTreeSet;

use super::scalar::{Printer, binary, literal, stored, type_name, widen};
use super::text::{Text, emit};
use super::tiling::{KEPT_ELEMENTS, Pace, Runs, Tiling, WARP, along};
use crate::base::DType;
use crate::compile::{Effect, Expr, Kernel, POINT, Reach, ValueId};
use crate::graph::Reduce;

struct Writer<'a> {
    kernel: &'a Kernel,
    printer: Printer<'a>,
    tiling: Tiling,
    runs: Runs<'a>,
    /// The counter that runs lie along, and the name of its value at the start of one.
    counter: (&'static str, &'static str),
}

pub(super) fn body(text: &mut Text, kernel: &Kernel) {
    let (tiling, names) = (Tiling::new(kernel), (0..kernel.values.len()).map(|id| format!("v{id}")).collect());
    let counter = if along(kernel.lanes) == POINT { ("p", "p0") } else { ("r", "r0") };
    let writer =
        Writer { kernel, printer: Printer { kernel, names }, tiling, runs: Runs::new(kernel, tiling.run), counter };
    if kernel.lanes.len == 1 { writer.map(text) } else { writer.reduction(text) }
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
    let depths = kernel.passes();
    let mut passes: Vec<_> = (0..=depths.iter().copied().max().unwrap_or(0)).map(|_| Pass::default()).collect();
    for (id, value) in kernel.values.iter().enumerate() {
        if matches!(value.expr, Expr::Reduce(..)) {
            passes[depths[id] - 1].reductions.push(id);
        } else if value.reach != Reach::Element {
            passes[depths[id]].before.push(id);
        }
    }
    for effect in kernel.effects.iter().filter(|effect| effect.reach() == Reach::Element) {
        passes[effect.pass(&depths)].effects.push(effect);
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

/// The running result of a reduction.
struct Total {
    id: ValueId,
    operand: ValueId,
    kind: Reduce,
    dtype: DType,
}

impl Writer<'_> {
    fn assign(&self, text: &mut Text, id: ValueId, value: &str) {
        match &self.printer.names[id] {
            name if name.ends_with(']') => emit!(text, "{name} = {value};"),
            name => emit!(text, "const {} {name} = {value};", type_name(self.kernel.values[id].dtype)),
        }
    }

    /// Whether each thread has a run of points, and so of every value that belongs to a point.
    fn has_run_of_points(&self) -> bool {
        self.tiling.run > 1 && along(self.kernel.lanes) == POINT
    }

    /// Defines a counter. If runs lie along it, `number` counts those, and it is defined within each.
    fn count(&self, text: &mut Text, counter: &str, number: &str) {
        match self.tiling.run {
            run @ 2.. if counter == self.counter.0 => emit!(text, "const idx {} = ({number}) * {run};", self.counter.1),
            _ => emit!(text, "const idx {counter} = {number};"),
        }
    }

    /// Writes `body` for each element `j` of a run, or else once.
    fn each(&self, text: &mut Text, in_run: bool, body: impl FnOnce(&mut Text)) {
        if !in_run {
            return body(text);
        }
        emit!(text, "#pragma unroll");
        text.block(format_args!("for (u32 j = 0; j < {}; ++j)", self.tiling.run), body);
    }

    /// Computes values, adds to totals, and makes effects if `live`: for a whole run, or else for one element.
    fn work(
        &self,
        text: &mut Text,
        in_run: bool,
        ids: &[ValueId],
        totals: &[Total],
        effects: &[&Effect],
        live: Option<&str>,
    ) {
        let (printer, run) = (&self.printer, self.tiling.run);
        if ids.is_empty() && totals.is_empty() && effects.is_empty() {
            return;
        }
        // The type that an access takes from memory at once, and the place of the current element in it.
        let vector = |param: usize, index| {
            let name = type_name(printer.stored_type(param));
            match self.runs.of_access(param, index) {
                Pace::Vector if in_run => Some((format!("Run<{name}, {run}>"), "j")),
                Pace::Steady if in_run => Some((format!("Run<{name}, 1>"), "0")),
                _ => None,
            }
        };
        let loaded = |id: ValueId| match &self.kernel.values[id].expr {
            Expr::Load { param, index } => vector(*param, index).map(|vector| (*param, index, vector)),
            _ => None,
        };
        let gathered = |effect| match effect {
            &Effect::Store { param, ref index, value, .. } => {
                vector(param, index).map(|(name, _)| (param, index, value, name))
            }
            Effect::Check { .. } => None,
        };
        ids.iter().for_each(|&id| loaded(id).iter().for_each(|(.., (name, _))| emit!(text, "{name} l{id};")));
        let stores = effects.iter().enumerate().filter_map(|(number, effect)| Some((number, gathered(effect)?.3)));
        stores.for_each(|(number, name)| emit!(text, "{name} s{number};"));
        self.each(text, in_run, |text| {
            if in_run {
                emit!(text, "const idx {} = {} + j;", self.counter.0, self.counter.1);
            }
            for &id in ids {
                let Some((param, index, (name, place))) = loaded(id) else {
                    self.assign(text, id, &printer.value(id));
                    continue;
                };
                emit!(text, "if (j == 0) l{id} = *(const {name}*)&a{param}[{}];", printer.index(index));
                self.assign(text, id, &widen(printer.stored_type(param), &format!("l{id}.at[{place}]")));
            }
            totals.iter().for_each(|total| self.take(text, total, &printer.names[total.operand]));
            text.guarded(live.filter(|_| !effects.is_empty()), |text| {
                for (number, effect) in effects.iter().enumerate() {
                    let Some((param, index, value, name)) = gathered(effect) else {
                        emit!(text, "{}", printer.effect(effect));
                        continue;
                    };
                    emit!(text, "s{number}.at[j] = {};", stored(printer.stored_type(param), &printer.names[value]));
                    emit!(text, "if (j == {}) *({name}*)&a{param}[{} - j] = s{number};", run - 1, printer.index(index));
                }
            });
        });
    }

    fn take(&self, text: &mut Text, total: &Total, term: &str) {
        let name = &self.printer.names[total.id];
        emit!(text, "{name} = {};", binary(total.kind.combine(), total.dtype, name, term));
    }

    fn map(&self, text: &mut Text) {
        let (kernel, Tiling { slots, turns, run, .. }) = (self.kernel, self.tiling);
        let (count, ids) = (kernel.lanes.points() / run, 0..kernel.values.len());
        let (uniform, varying): (Vec<_>, Vec<_>) = ids.partition(|&id| kernel.values[id].reach == Reach::Uniform);
        self.work(text, false, &uniform, &[], &[], None);
        emit!(text, "#pragma unroll");
        text.block(format_args!("for (u32 turn = 0; turn < {turns}; ++turn)"), |text| {
            let number = format!("(idx(block) * {turns} + turn) * {slots} + threadIdx.x");
            if !count.is_multiple_of(slots * turns) {
                emit!(text, "if ({number} >= {count}) return;");
            }
            self.count(text, "p", &number);
            self.work(text, run > 1, &varying, &[], &Vec::from_iter(&kernel.effects), None);
        });
    }

    fn reduction(mut self, text: &mut Text) {
        let (kernel, Tiling { slots, sharers, turns, run, .. }, by_points) =
            (self.kernel, self.tiling, self.has_run_of_points());
        let (all, steps) = match kernel.lanes {
            lanes if by_points => (lanes.points() / run, lanes.len),
            lanes => (lanes.points(), lanes.len / run),
        };
        if kernel.lanes.inner == 1 {
            emit!(text, "const u32 slot = threadIdx.x / {sharers}, sharer = threadIdx.x % {sharers};");
        } else {
            emit!(text, "const u32 slot = threadIdx.x % {slots}, sharer = threadIdx.x / {slots};");
        }
        // Threads past the last point have to reach every barrier, so they repeat it and write nothing.
        let (live, number) = ((!all.is_multiple_of(slots)).then_some("live"), format!("idx(block) * {slots} + slot"));
        live.iter().for_each(|_| emit!(text, "const bool live = {number} < {all};"));
        self.count(text, "p", &live.map_or(number.clone(), |_| format!("live ? {number} : {}", all - 1)));

        let keeps = turns * run <= KEPT_ELEMENTS;
        let (passes, kept) = passes(kernel, keeps);
        for (id, value) in kernel.values.iter().enumerate() {
            let (sizes, place) = match value.reach {
                Reach::Point if by_points => (format!("[{run}]"), "[j]"),
                _ if !kept.contains(&id) => continue,
                _ if run > 1 => (format!("[{turns}][{run}]"), "[turn][j]"),
                _ => (format!("[{turns}]"), "[turn]"),
            };
            emit!(text, "{} v{id}{sizes};", type_name(value.dtype));
            self.printer.names[id] += place;
        }
        let last = passes.iter().rposition(|pass| !pass.reductions.is_empty() || !pass.effects.is_empty());
        for (number, pass) in passes.into_iter().enumerate() {
            let (uniform, of_point): (Vec<_>, Vec<_>) =
                pass.before.iter().partition(|&&id| kernel.values[id].reach == Reach::Uniform);
            self.work(text, false, &uniform, &[], &[], None);
            self.work(text, by_points, &of_point, &[], &[], None);
            if pass.reductions.is_empty() && pass.effects.is_empty() {
                continue;
            }
            let totals: Vec<_> = pass.reductions.iter().map(|&id| self.start_total(text, id)).collect();
            emit!(text, "#pragma unroll {}", if keeps { turns } else { 4 });
            text.block(format_args!("for (idx turn = 0; turn < {turns}; ++turn)"), |text| {
                let step = format!("turn * {sharers} + sharer");
                text.guarded(
                    (!steps.is_multiple_of(sharers)).then(|| format!("{step} < {steps}")).as_deref(),
                    |text| {
                        self.count(text, "r", &step);
                        self.work(text, run > 1, &Vec::from_iter(pass.elements), &totals, &pass.effects, live);
                    },
                );
            });
            self.share(text, &totals, last == Some(number));
        }
        let per_point: Vec<_> = kernel.effects.iter().filter(|effect| effect.reach() != Reach::Element).collect();
        if !per_point.is_empty() {
            let first = if live.is_some() { "live && sharer == 0" } else { "sharer == 0" };
            text.guarded(Some(first), |text| self.work(text, by_points, &[], &[], &per_point, None));
        }
    }

    fn start_total(&self, text: &mut Text, id: ValueId) -> Total {
        let (&Expr::Reduce(kind, operand), dtype) = (&self.kernel.values[id].expr, self.kernel.values[id].dtype) else {
            unreachable!("a pass lists reductions")
        };
        let declared = if self.has_run_of_points() { String::new() } else { format!("{} ", type_name(dtype)) };
        let (name, identity) = (&self.printer.names[id], literal(kind.identity(dtype), dtype));
        self.each(text, self.has_run_of_points(), |text| emit!(text, "{declared}{name} = {identity};"));
        Total { id, operand, kind, dtype }
    }

    /// Combines the totals of a point's threads, in a fixed order, and gives each of them the result. After the
    /// last pass, only the first of them needs it.
    fn share(&self, text: &mut Text, totals: &[Total], is_last: bool) {
        let (Tiling { slots, sharers, run, .. }, by_points, names) =
            (self.tiling, self.has_run_of_points(), &self.printer.names);
        let apart = if self.kernel.lanes.inner == 1 { 1 } else { slots };
        let in_warp = (WARP / apart).clamp(1, sharers);
        if in_warp > 1 && !totals.is_empty() {
            emit!(text, "#pragma unroll");
            text.block(format_args!("for (u32 lane = {apart}; lane < {}; lane *= 2)", apart * in_warp), |text| {
                self.each(text, by_points, |text| {
                    totals.iter().for_each(|total| {
                        self.take(text, total, &format!("__shfl_xor_sync(~0u, {}, lane)", names[total.id]))
                    });
                });
            });
        }
        let parts = sharers / in_warp;
        if parts == 1 || totals.is_empty() {
            return;
        }
        let (width, place) =
            if by_points { (run * slots, format!("j * {slots} + slot")) } else { (slots, "slot".to_owned()) };
        totals.iter().for_each(|total| {
            emit!(text, "__shared__ {} parts{}[{parts}][{width}];", type_name(total.dtype), total.id)
        });
        self.each(text, by_points, |text| {
            for Total { id, .. } in totals {
                emit!(text, "if (sharer % {in_warp} == 0) parts{id}[sharer / {in_warp}][{place}] = {};", names[*id]);
            }
        });
        emit!(text, "__syncthreads();");
        if is_last {
            emit!(text, "if (sharer != 0) return;");
        }
        self.each(text, by_points, |text| {
            totals.iter().for_each(|Total { id, .. }| emit!(text, "{} = parts{id}[0][{place}];", names[*id]));
            emit!(text, "#pragma unroll");
            text.block(format_args!("for (u32 part = 1; part < {parts}; ++part)"), |text| {
                totals.iter().for_each(|total| self.take(text, total, &format!("parts{}[part][{place}]", total.id)));
            });
        });
    }
}
