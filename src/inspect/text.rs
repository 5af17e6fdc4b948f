//! Plans, kernels and profiles as plain text. A graph's text is its `.rfn` file.

use crate::base::SharedSort;
use std::collections::BTreeSet;
use std::fmt::Write;

use super::report::{
    ArenaEntry, KernelReport, Report, ReportAccess, ReportEdge, ReportNode, RuleUse, Summary, UserCall,
};

/// How many regions, calls or edges of one launch are listed. A horizontally fused optimizer has hundreds.
const LISTED: usize = 12;

pub(super) fn shortened(text: &str, characters: usize) -> String {
    text.char_indices().nth(characters).map_or(text.to_owned(), |(end, _)| format!("{}..", &text[..end]))
}

pub(super) fn listed(items: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let total = items.len();
    let shown = if items.len() > LISTED { LISTED - 1 } else { LISTED };
    items.take(shown).chain((total > LISTED).then(|| format!("and {} more", total - shown))).collect()
}

/// Each call with its ops, one a line.
pub(super) fn calls(calls: &[UserCall]) -> Vec<String> {
    listed(calls.iter().map(|call| format!("{}: {}", call.label_with_site(), call.ops.join(" "))))
}

/// A table of the rules that fired, as comments of a `.rfn` file.
pub(super) fn rules(rules: &[RuleUse]) -> String {
    let width = rules.iter().map(|used| used.rule.len()).fold(27, usize::max);
    let rows = rules.iter().map(|RuleUse { pass, rule, times, op, call }| {
        let place = if call.split(' ').next() == Some(op) { call.clone() } else { format!("{op} of {call}") };
        format!("# {pass:<16}{rule:<width$}{times:>6}  {place}\n")
    });
    let heading = format!("# {:<16}{:<width$}{:>6}  first on\n", "pass", "rule", "times");
    if rules.is_empty() { "# no rule fired\n".to_owned() } else { heading + &rows.collect::<String>() }
}

pub(super) fn summary(summary: &Summary) -> String {
    let Summary { target, ops, launches, critical_path, kernels, distinct_kernels, products, .. } = summary;
    let recomputation = summary.recomputation.iter().map(|cost| {
        let percent = 100.0 * cost.added_share;
        format!(
            "to fit the memory budget, {} launches repeat earlier ones, which adds about {percent:.0}% to the time\n",
            cost.launches
        )
    });
    let recomputation = String::from_iter(recomputation);
    format!(
        "plan for {target}: {ops} ops in {launches} launches, {critical_path} on the critical path\n\
         {kernels} kernels ({distinct_kernels} distinct) and {products} matmuls\n\
         bytes: {} workspace ({} live at most), {} variables, {} constants\n\
         each frame: {} bytes in the arena, {} on the device\n{recomputation}",
        summary.workspace_bytes,
        summary.peak_live_bytes,
        summary.variable_bytes,
        summary.constant_bytes,
        summary.arena_bytes,
        summary.frame_bytes,
    )
}

pub(super) fn plan(report: &Report) -> String {
    let mut text = report.summary.as_ref().map(summary).unwrap_or_default();
    for (node, launch) in report.nodes.iter().filter_map(|node| Some((node, node.launch.as_ref()?))) {
        let accesses = |all: &[ReportAccess]| {
            listed(all.iter().map(|ReportAccess { what, place, .. }| {
                place.as_ref().map_or(what.clone(), |place| format!("{what} in {place}"))
            }))
        };
        let edge = |edge: &ReportEdge| format!("#{}: {}", edge.from, edge.reason);
        _ = writeln!(text, "\n#{} {}{}", node.id, node.title, if launch.critical { " (critical)" } else { "" });
        for (title, lines) in [
            ("ops", calls(&node.calls)),
            ("passes", Vec::from_iter((!launch.fused_by.is_empty()).then(|| launch.fused_by.join(", ")))),
            ("kernel", Vec::from_iter(launch.kernel.map(|number| kernel_line(&report.kernels[number])))),
            ("trip", launch.trip.iter().map(|own| own.title.clone()).collect()),
            ("if", accesses(&launch.conditions)),
            ("reads", accesses(&launch.reads)),
            ("writes", accesses(&launch.writes)),
            ("after", node.after.iter().map(edge).collect()),
            ("unfused", listed(launch.stops.iter().map(|stop| format!("from {}", edge(&stop.edge))))),
        ] {
            for (number, line) in lines.iter().enumerate() {
                _ = writeln!(text, "  {:<8}{line}", if number == 0 { title } else { "" });
            }
        }
    }
    _ = writeln!(text, "\nworkspace\n  {:>12} {:>12}  {:<16}holds", "offset", "bytes", "live");
    for block in &report.memory {
        let live = format!("#{} to #{}", block.first, block.last);
        _ = writeln!(text, "  {:>12} {:>12}  {live:<15} {}", block.offset, block.bytes, block.what);
    }
    _ = writeln!(text, "\narena, for each launch in flight\n  {:>12} {:>12}  holds", "offset", "bytes");
    for entry in &report.arena {
        let ArenaEntry { what, offset, bytes, launches, route, users } = entry;
        let launches: String = launches.iter().map(|number| format!(" #{number}")).collect();
        let users = listed(users.iter().map(|number| format!("#{number}"))).join(" ");
        let users = if users.is_empty() { users } else { format!(", and used by {users}") };
        _ = writeln!(text, "  {offset:>12} {bytes:>12}  {what}, {route}{launches}{users}");
    }
    text
}

fn kernel_line(kernel: &KernelReport) -> String {
    format!("{}, written by {}", kernel.name, kernel.generators.join(", "))
}

/// All kernels as one CUDA file, for reading. It contains no text from the user.
pub(super) fn kernels(report: &Report) -> String {
    let mut users = vec![Vec::new(); report.kernels.len()];
    for node in &report.nodes {
        node.launch
            .iter()
            .flat_map(|launch| {
                BTreeSet::from_iter(launch.trip.iter().map(|own| own.kernel).chain([launch.kernel]).flatten())
            })
            .for_each(|kernel| users[kernel].push(format!("#{}", node.id)));
    }
    let kernels = report.kernels.iter().zip(users).map(|(kernel, users)| {
        format!(
            "\n// ---- launches {}: {} blocks of {} threads, written by {}\n{}",
            users.join(", "),
            kernel.blocks,
            kernel.threads,
            kernel.generators.join(", "),
            kernel.source
        )
    });
    report.prelude.to_owned() + &kernels.collect::<String>()
}

/// The time of each scope, and the launches from the slowest down.
pub(super) fn profile(report: &Report) -> String {
    let Some(measured) = &report.profile else { return String::new() };
    let mut text = format!(
        "{:.1} us a step on {}, the median of {} replays\n\
         {:.1} us in launches, {:.1} us of it on the critical path (*)\n",
        measured.step_us, measured.device, measured.replays, measured.busy_us, measured.critical_path_us
    );
    let mut timed: Vec<_> = report
        .nodes
        .iter()
        .filter_map(|node| Some((node, node.launch.as_ref()?, node.launch.as_ref()?.time?)))
        .collect();
    timed.order_by(|a, b| b.2.time_us.total_cmp(&a.2.time_us));
    let excesses = Vec::from_iter(timed.iter().filter_map(|(_, _, time)| time.excess_us()));
    if !excesses.is_empty() {
        let lost: f64 = excesses.iter().sum();
        _ = writeln!(
            text,
            "{lost:.1} us of it over the floors of the launches that are far from theirs (!): {}",
            excesses.len()
        );
    }
    let mut by_scope = std::collections::BTreeMap::<_, (f64, usize)>::new();
    for (node, _, time) in &timed {
        let total = by_scope.entry((node.scope.first(), node.pass)).or_default();
        total.0 += time.time_us;
        total.1 += 1;
    }
    let mut by_scope = Vec::from_iter(by_scope);
    by_scope.order_by(|a, b| b.1.0.total_cmp(&a.1.0));
    let share = |time: f64| 100.0 * time / measured.busy_us.max(f64::MIN_POSITIVE);
    _ = writeln!(text, "\n{:>10} {:>6} {:>9}  scope", "us", "%", "launches");
    for line in listed(by_scope.iter().map(|((scope, pass), (time, count))| {
        format!(
            "{time:>10.1} {:>6.1} {count:>9}  {}, {pass}",
            share(*time),
            scope.map_or("no scope".to_owned(), |scope| format!("{scope:?}"))
        )
    })) {
        _ = writeln!(text, "{line}");
    }
    _ = writeln!(text, "\n{:>10} {:>6} {:>9} {:>9} {:>9}   launch", "us", "%", "floor us", "GB/s", "GFLOP/s");
    for (ReportNode { id, title, calls, .. }, launch, time) in &timed {
        let mark = if launch.critical { '*' } else { ' ' };
        let main = calls.iter().zip(&launch.shares).max_by(|a, b| a.1.total_cmp(b.1));
        let call = main.map_or(String::new(), |(call, _)| format!(": {}", call.label_with_site()));
        let far = if time.excess_us().is_some() { '!' } else { ' ' };
        let floor = time.floor_us.map_or("-".to_owned(), |floor| format!("{floor:.1}"));
        let bytes = time.bytes_per_s / 1e9;
        let flops = time.flops_per_s / 1e9;
        _ = writeln!(
            text,
            "{:>10.1} {:>6.1} {floor:>9} {bytes:>9.1} {flops:>9.1} {far}{mark}#{id} {title}{call}",
            time.time_us,
            share(time.time_us)
        );
    }
    if timed.len() < report.nodes.len() {
        _ = writeln!(
            text,
            "{} launches have no time: they were skipped, or their records were lost",
            report.nodes.len() - timed.len()
        );
    }
    text
}
