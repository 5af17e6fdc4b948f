//! The text of what each pass of the compiler leaves behind.
//!
//! Values have the names that the last graph in the text gives them.

use std::collections::HashMap;
use std::fmt::Write;

use super::report::{RuleUse, launch_title};
use super::text::{self, listed};
use crate::base::SharedSort;
use crate::base::shape::Lanes;
use crate::compile::{
    self, Arg, Assignment, Buffer, Commits, Destination, Launch, Machine, Plan, Snapshot, Space, WorkspaceLimit,
};
use crate::formats::rfn::{Detail, Listing};
use crate::graph::{NodeId, Op, Trace};

/// A section for each pass, which starts with `== name`. A pass that changes nothing has only that line.
pub(super) fn render(recorded: &Trace, machine: Machine, limit: WorkspaceLimit<'_>, source_lines: bool) -> String {
    let mut printer = PassPrinter { trace: Trace::default(), names: HashMap::new() };
    let mut text = format!("the passes for {}, in order\n", machine.target());
    let mut previous = String::new();
    compile::observed(recorded, machine, limit, &mut |pass, snapshot| {
        let section = match snapshot {
            Snapshot::Graph(trace, firings) => {
                let listing = Listing::new(trace, Detail::Brief);
                printer = PassPrinter { trace: trace.clone(), names: listing.names() };
                let rules = RuleUse::count(pass, firings, source_lines);
                // The first graph is always shown, since the later sections need its names.
                let is_shown = !rules.is_empty()
                    || pass == "simplify"
                    || (pass == "loops" && trace.dag.len() != recorded.dag.len());
                if is_shown { text::rules(&rules) + &listing.statements_text(source_lines) } else { String::new() }
            }
            Snapshot::Realized(realized) => printer.realized(realized),
            Snapshot::Commits(commits) => printer.commits(commits),
            Snapshot::Groups(groups) => groups.kernels().map(|(lanes, own)| printer.kernel(lanes, &own)).collect(),
            Snapshot::Launches(launches) => {
                launches.iter().enumerate().map(|(id, own)| printer.launch(id, own)).collect()
            }
            Snapshot::Aliases(aliases) => aliases.pairs().map(|(alias, owner)| printer.alias(alias, owner)).collect(),
            Snapshot::Placed(plan) => printer.places(plan),
            Snapshot::Ordered(plan) => {
                plan.launches.iter().enumerate().map(|(id, own)| printer.edges(id, own)).collect()
            }
        };
        if section.is_empty() || section == previous {
            _ = writeln!(text, "\n== {pass}: no change");
        } else {
            _ = write!(text, "\n== {pass}\n{section}");
            previous = section;
        }
    });
    text
}

struct PassPrinter {
    trace: Trace,
    names: HashMap<NodeId, String>,
}

/// An indented line of items after a label, unless there are none.
fn line(label: &str, items: impl IntoIterator<Item = String>) -> String {
    let mut distinct = Vec::new();
    items.into_iter().for_each(|item| distinct.extend((distinct.last() != Some(&item)).then_some(item)));
    if distinct.is_empty() {
        String::new()
    } else {
        format!("  {label:<10}{}\n", listed(distinct.into_iter()).join(", "))
    }
}

impl PassPrinter {
    /// A listing leaves out literals, broadcasts and the generator's state, so those are described instead.
    fn name(&self, id: NodeId) -> String {
        let dag = &self.trace.dag;
        match (self.names.get(&id), &dag[id].op) {
            (Some(name), _) => format!("%{name}"),
            (None, Op::Literal(value)) => value.to_string(),
            (None, Op::Read(variable)) => self.trace.variables[*variable].port.name.clone(),
            (None, op) => format!("{}({})", op.name(), self.name(dag.operand(id))),
        }
    }

    fn buffer(&self, buffer: Buffer) -> String {
        match buffer {
            Buffer::Node(id) => self.name(id),
            Buffer::Snapshot(id) => format!("snapshot of {}", self.name(id)),
            Buffer::Repeated { node, is_scratch: false, .. } => format!("recomputed {}", self.name(node)),
            Buffer::Scratch(id) | Buffer::Repeated { node: id, .. } => format!("scratch of {}", self.name(id)),
            Buffer::Output(number) => format!("output {:?}", self.trace.outputs[number].0.name),
            Buffer::Fixed(Space::Variable(number)) => format!("variable {:?}", self.trace.variables[number].port.name),
            Buffer::Fixed(space) => space_name(space).to_owned(),
        }
    }

    fn assignment(&self, Assignment { node, to }: Assignment) -> String {
        let value = self.name(node);
        match to {
            Destination::Realized => value,
            Destination::ColumnSums => format!("{value} as sums of columns"),
            Destination::ConcatSlice { concat, start, .. } => format!("{value} into {} at {start}", self.name(concat)),
            Destination::Copy(buffer) => format!("{value} into {}", self.buffer(buffer)),
            Destination::Slice { buffer, .. } => format!("{value} into a slice of {}", self.buffer(buffer)),
            Destination::Check(number) => format!("{value} as check {number}"),
        }
    }

    /// Inputs, variables and constants are in memory anyway.
    fn realized(&self, realized: &[bool]) -> String {
        let dag = &self.trace.dag;
        let computed = dag.ids().filter(|&id| realized[id.index()] && !dag.is_leaf(id));
        computed
            .map(|id| format!("{}: {} {}{:?}\n", self.name(id), dag[id].op.name(), dag[id].dtype, dag[id].shape))
            .collect()
    }

    fn commits(&self, commits: &Commits) -> String {
        let guarded = |guard: &[NodeId]| line("if", guard.iter().map(|&condition| self.name(condition)));
        let snapshots =
            commits.snapshots.iter().map(|(&id, guard)| format!("snapshot of {}\n{}", self.name(id), guarded(guard)));
        let groups = commits.groups.iter().map(|(guard, assignments)| {
            self.kernel(assignments[0].lanes(&self.trace.dag), assignments) + &guarded(guard)
        });
        snapshots.chain(groups).collect()
    }

    fn kernel(&self, lanes: Lanes, assignments: &[Assignment]) -> String {
        let lines = assignments.iter().map(|&assignment| format!("  {}\n", self.assignment(assignment)));
        format!("kernel over {lanes}\n{}", lines.collect::<String>())
    }

    fn launch(&self, id: usize, launch: &Launch<Buffer>) -> String {
        let mut nodes = launch.nodes.clone();
        nodes.sort_unstable();
        nodes.retain(|&id| !matches!(self.trace.dag[id].op, Op::Literal(_) | Op::View(_)));
        let number = |arg: &Arg<Buffer>| if let Arg::Number(bits) = arg { Some(format!("{bits:#x}")) } else { None };
        let args = |written: bool| {
            let regions =
                launch.args.iter().filter_map(|arg| arg.region()).filter(move |region| region.written == written);
            regions.map(|region| self.buffer(region.space))
        };
        [
            format!("#{id} {}\n", launch_title(launch).1),
            line("if", launch.guard.iter().map(|region| self.buffer(region.space))),
            line("computes", nodes.into_iter().map(|id| self.name(id))),
            line("takes", launch.args.iter().filter_map(number)),
            line("reads", args(false)),
            line("writes", args(true)),
        ]
        .concat()
    }

    fn alias(&self, alias: Buffer, owner: Buffer) -> String {
        format!("{} takes the bytes of {}\n", self.buffer(alias), self.buffer(owner))
    }

    /// Each buffer that is not a whole space, in order of address.
    fn places(&self, plan: &Plan) -> String {
        let placed = plan.places.iter().filter(|(buffer, _)| !matches!(buffer, Buffer::Fixed(_)));
        let mut placed: Vec<_> = placed.map(|(&buffer, &place)| (place, buffer)).collect();
        placed.order_by(Ord::cmp);
        let lines = placed.into_iter().map(|((space, offset), buffer)| {
            format!("  {:<10}{offset:>12}  {}\n", space_name(space), self.buffer(buffer))
        });
        format!("the workspace has {} bytes\n{}", plan.workspace_bytes, lines.collect::<String>())
    }

    fn edges(&self, id: usize, launch: &Launch) -> String {
        let edge = |&from: &usize| format!("#{from}{}", if launch.pdl_after == Some(from) { " by PDL" } else { "" });
        let buffers = launch.regions().zip(&launch.buffers);
        let early = launch.pdl_after.map(|_| launch.prefetchable()).unwrap_or_default();
        let early = buffers.filter(|(region, _)| early.iter().any(|&own| std::ptr::eq(own, *region)));
        [
            format!("#{id} {}\n", launch_title(launch).1),
            line("after", launch.after.iter().map(edge)),
            line("prefetch", early.map(|(_, &buffer)| self.buffer(buffer))),
            line("releases", launch.releases_early().then(|| "its successor before its own wait".to_owned())),
        ]
        .concat()
    }
}

fn space_name(space: Space) -> &'static str {
    match space {
        Space::Workspace => "workspace",
        Space::Constants => "constants",
        Space::Variable(_) => "variable",
        Space::Host => "arena",
        Space::Frame => "frame",
        Space::AbortFlag => "abort flag",
    }
}
