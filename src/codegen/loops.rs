//! The body of a fused kernel: the map, row and column templates.

use std::collections::{BTreeSet, HashMap};

use super::fetch::Fetch;
use super::scalar::{Printer, binary, literal, stored, type_name, widen};
use super::text::{Text, emit};
use super::tiling::{KEPT_ELEMENTS, Pace, Runs, Share, Tiling, WARP, along};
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

pub(super) fn body(text: &mut Text, kernel: &Kernel, tiling: Tiling, fetched: &[Fetch<'_>]) {
    let names = (0..kernel.values.len()).map(|id| format!("v{id}")).collect();
    let printer = Printer { kernel, names, fetched: HashMap::new() };
    let runs = Runs::new(kernel, tiling.run);
    let counter = if along(kernel.lanes) == POINT { ("p", "p0") } else { ("r", "r0") };
    let writer = Writer { kernel, printer, tiling, runs, counter };
    if kernel.lanes.len == 1 { writer.map(text, fetched) } else { writer.reduction(text, fetched) }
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

    let mut computed = BTreeSet::<ValueId>::new();
    let mut kept = BTreeSet::new();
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

    /// [`each`](Self::each), with the counter that runs lie along.
    fn each_element(&self, text: &mut Text, in_run: bool, body: impl FnOnce(&mut Text)) {
        self.each(text, in_run, |text| {
            if in_run {
                emit!(text, "const idx {} = {} + j;", self.counter.0, self.counter.1);
            }
            body(text);
        });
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
        let printer = &self.printer;
        let run = self.tiling.run;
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
            Expr::Load { .. } if printer.fetched.contains_key(&id) => None,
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
        self.each_element(text, in_run, |text| {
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

    /// Writes `body` for each of a thread's turns that lies within the kernel, with its counter defined.
    fn turns(&self, text: &mut Text, body: impl FnOnce(&mut Text)) {
        let lanes = self.kernel.lanes;
        let Tiling { share, slots, sharers, turns, run, .. } = self.tiling;
        let local = format!("turn * {slots} + threadIdx.x");
        let count = lanes.points() / run;
        let within =
            |number: &str, end: usize, whole: usize| (!end.is_multiple_of(whole)).then(|| format!("{number} < {end}"));
        let (counter, number, conditions) = match share {
            _ if lanes.len > 1 => {
                let step = format!("turn * {sharers} + sharer");
                let steps = lanes.len / if self.has_run_of_points() { 1 } else { run };
                ("r", step.clone(), vec![within(&step, steps, sharers)])
            }
            Share::Tile { .. } => {
                let holds = format!("Tile::holds(({local}) * {run})");
                ("p", format!("Tile::position(({local}) * {run}) / {run}"), vec![Some(holds)])
            }
            Share::Free { .. } | Share::Rows { .. } => {
                let each = if let Share::Rows { band, rows, .. } = share { count / rows * band } else { turns * slots };
                let number = format!("idx(block) * {each} + {local}");
                ("p", number.clone(), vec![within(&local, each, slots), within(&number, count, each)])
            }
        };
        let conditions: Vec<_> = conditions.into_iter().flatten().collect();
        emit!(text, "#pragma unroll {}", if turns * run <= KEPT_ELEMENTS { turns } else { 4 });
        text.block(format_args!("for (idx turn = 0; turn < {turns}; ++turn)"), |text| {
            text.guarded((!conditions.is_empty()).then(|| conditions.join(" && ")).as_deref(), |text| {
                self.count(text, counter, &number);
                body(text);
            });
        });
    }

    /// Starts the settled loads, runs what comes before the kernel, and starts the other loads.
    fn fetch(&mut self, text: &mut Text, all: &[Fetch<'_>]) {
        let Tiling { turns, run, .. } = self.tiling;
        for &Fetch { id, param, pace, .. } in all {
            let (len, place) = if matches!(pace, None | Some(Pace::Steady)) { (1, "0") } else { (run, "j") };
            let (turns, turn) = if pace.is_some() { (turns, "turn") } else { (1, "0") };
            emit!(text, "Run<{}, {len}> f{id}[{turns}];", type_name(self.printer.stored_type(param)));
            self.printer.fetched.insert(id, format!("f{id}[{turn}].at[{place}]"));
        }
        let load = |text: &mut Text, &Fetch { id, param, index, pace, .. }: &Fetch<'_>| {
            let from = format!("a{param}[{}]", self.printer.index(index));
            let to = &self.printer.fetched[&id];
            let name = type_name(self.printer.stored_type(param));
            match pace {
                Some(Pace::Vector) => emit!(text, "if (j == 0) f{id}[turn] = *(const Run<{name}, {run}>*)&{from};"),
                Some(Pace::Steady) if run > 1 => emit!(text, "if (j == 0) {to} = {from};"),
                _ => emit!(text, "{to} = {from};"),
            }
        };
        for is_settled in [true, false].into_iter().filter(|_| !all.is_empty()) {
            let (once, moving): (Vec<_>, Vec<_>) =
                all.iter().filter(|fetch| fetch.is_settled == is_settled).partition(|fetch| fetch.pace.is_none());
            once.into_iter().for_each(|fetch| load(text, fetch));
            if !moving.is_empty() {
                self.turns(text, |text| {
                    self.each_element(text, run > 1, |text| moving.into_iter().for_each(|fetch| load(text, fetch)))
                });
            }
            if is_settled {
                emit!(text, "before();");
            }
        }
    }

    fn map(mut self, text: &mut Text, fetched: &[Fetch<'_>]) {
        let kernel = self.kernel;
        let Tiling { slots, run, .. } = self.tiling;
        self.fetch(text, fetched);
        let is_sum =
            |&id: &ValueId| matches!(kernel.values[id].expr, Expr::Load { param, .. } if kernel.product == Some(param));
        let sum = (0..kernel.values.len()).find(is_sum);
        self.printer.fetched.extend(sum.map(|id| (id, format!("sums.at[{}]", if run > 1 { "j" } else { "0" }))));
        // The position in a product of one element is a constant.
        let is_uniform = |&id: &ValueId| kernel.values[id].reach == Reach::Uniform && kernel.lanes.points() > 1;
        let (uniform, varying): (Vec<_>, Vec<_>) = (0..kernel.values.len()).partition(is_uniform);
        self.work(text, false, &uniform, &[], &[], None);
        self.turns(text, |text| {
            if sum.is_some() {
                emit!(text, "const auto sums = Tile::sums<{run}>((turn * {slots} + threadIdx.x) * {run});");
            }
            self.work(text, run > 1, &varying, &[], &Vec::from_iter(&kernel.effects), None);
        });
    }

    fn reduction(mut self, text: &mut Text, fetched: &[Fetch<'_>]) {
        let kernel = self.kernel;
        let Tiling { slots, sharers, turns, run, .. } = self.tiling;
        let by_points = self.has_run_of_points();
        let all = kernel.lanes.points() / if by_points { run } else { 1 };
        if kernel.lanes.inner == 1 {
            emit!(text, "const u32 slot = threadIdx.x / {sharers}, sharer = threadIdx.x % {sharers};");
        } else {
            emit!(text, "const u32 slot = threadIdx.x % {slots}, sharer = threadIdx.x / {slots};");
        }
        // Threads past the last point have to reach every barrier, so they repeat it and write nothing.
        let live = (!all.is_multiple_of(slots)).then_some("live");
        let number = format!("idx(block) * {slots} + slot");
        live.iter().for_each(|_| emit!(text, "const bool live = {number} < {all};"));
        self.count(text, "p", &live.map_or(number.clone(), |_| format!("live ? {number} : {}", all - 1)));

        self.fetch(text, fetched);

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
            let elements = Vec::from_iter(pass.elements);
            self.turns(text, |text| self.work(text, run > 1, &elements, &totals, &pass.effects, live));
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
        let name = &self.printer.names[id];
        let identity = literal(kind.identity(dtype), dtype);
        self.each(text, self.has_run_of_points(), |text| emit!(text, "{declared}{name} = {identity};"));
        Total { id, operand, kind, dtype }
    }

    /// Combines the totals of a point's threads, in a fixed order, and gives each of them the result. After the
    /// last pass, only the first of them needs it.
    fn share(&self, text: &mut Text, totals: &[Total], is_last: bool) {
        let Tiling { slots, sharers, run, .. } = self.tiling;
        let by_points = self.has_run_of_points();
        let names = &self.printer.names;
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
