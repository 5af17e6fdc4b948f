//! The driver: every pass of the compiler, in order.
//!
//! `refrain dump --stage passes` prints what each pass leaves behind, and `tests/passes/` has a folder for each.

use super::fusion::{self, Commits, FusionGroups, KernelContext};
use super::memory::{self, Aliases, ReusePolicy};
use super::ops::OpLowering;
use super::rewrite::{self, Firing, RuleLog};
use super::{Buffer, FrameLayout, GpuSpec, Launch, Machine, Plan, deps, launch, verify};
use crate::graph::Trace;

/// What a pass leaves behind.
pub(crate) enum Snapshot<'a> {
    /// The graph, and the rules that fired in this pass.
    Graph(&'a Trace, &'a [Firing]),
    /// For each node of the last graph, whether it is realized.
    Realized(&'a [bool]),
    Commits(&'a Commits),
    Groups(&'a FusionGroups<'a>),
    /// Launches whose buffers have no address yet.
    Launches(Vec<&'a Launch<Buffer>>),
    Aliases(&'a Aliases),
    /// The plan, once it has its addresses, and then its edges.
    Placed(&'a Plan),
    Ordered(&'a Plan),
}

/// Is called after each pass, with the pass's name.
type Observer<'o> = &'o mut dyn FnMut(&'static str, Snapshot<'_>);

/// Gives the bytes that a memory budget leaves for the workspace, beside all else that a plan needs.
pub(crate) type WorkspaceLimit<'l> = Option<&'l dyn Fn(&Plan) -> usize>;

/// Plans `recorded` for `machine`.
pub(crate) fn plan(recorded: &Trace, machine: Machine) -> Plan {
    budgeted(recorded, machine, None)
}

/// The same, with as much recomputation as the limit calls for. The plan passes the limit if none is enough.
pub(crate) fn budgeted(recorded: &Trace, machine: Machine, limit: WorkspaceLimit<'_>) -> Plan {
    Pipeline { machine, observer: None }.run(recorded, limit)
}

/// [`budgeted`], with the reason for each place where fusion stopped.
pub(crate) fn explained(recorded: &Trace, machine: Machine, limit: WorkspaceLimit<'_>) -> Plan {
    observed(recorded, machine, limit, &mut |_, _| {})
}

/// [`explained`], which shows `observer` what each pass leaves behind.
pub(crate) fn observed(recorded: &Trace, machine: Machine, limit: WorkspaceLimit<'_>, observer: Observer<'_>) -> Plan {
    Pipeline { machine, observer: Some(observer) }.run(recorded, limit)
}

/// Only the passes that rewrite the graph.
pub(crate) fn simplified(recorded: &Trace, machine: Machine, observer: Observer<'_>) -> Trace {
    Pipeline { machine, observer: Some(observer) }.rewrite(recorded)
}

/// The passes that a trip of a persistent loop takes. Each of its launches becomes a stage.
pub(super) fn stages_of_a_trip(body: &Trace, gpu: GpuSpec) -> (Trace, Vec<Launch<Buffer>>) {
    let machine = Machine::Gpu(gpu);
    let trace = rewrite::lower_to_stages(body, machine);
    let ops = OpLowering::new(&trace, machine).with_small_gemms(&trace.dag, machine);
    let realized = fusion::realize(&trace, &ops);
    let context = KernelContext::new(&trace, &realized);
    let commits = fusion::group_updates(context);
    let groups = fusion::fuse(context, &ops, &commits, machine);
    let schedule = launch::schedule(context, &ops, &commits, &groups, false);
    let launches = [schedule.numbers, schedule.body].concat();
    (trace, launches)
}

struct Pipeline<'o> {
    machine: Machine,
    observer: Option<Observer<'o>>,
}

impl Pipeline<'_> {
    fn run(mut self, recorded: &Trace, limit: WorkspaceLimit<'_>) -> Plan {
        let _span = tracing::info_span!("plan", target = %self.machine.target(), nodes = recorded.dag.len()).entered();
        let trace = tracing::debug_span!("simplify").in_scope(|| self.rewrite(recorded));
        let frame = FrameLayout::new(&trace);
        let launches = tracing::debug_span!("fuse").in_scope(|| self.make_launches(&trace, &frame, limit.is_some()));
        let mut plan = tracing::debug_span!("place").in_scope(|| self.place(trace, frame, launches, limit));
        tracing::debug_span!("order").in_scope(|| self.order(&mut plan));
        debug_assert_eq!(verify::verify(&plan), Ok(()));
        plan.outlined = rewrite::loops(recorded, self.machine, &mut RuleLog::new(false));
        plan
    }

    /// From a graph to a simpler one, in the forms that the machine runs best.
    fn rewrite(&mut self, recorded: &Trace) -> Trace {
        let passes: [(&str, rewrite::RewritePass); 23] = [
            ("loops", rewrite::loops),
            ("table-writes", rewrite::table_writes),
            ("simplify", rewrite::simplify),
            ("loop-bodies", rewrite::loop_bodies),
            ("attention", rewrite::attention),
            ("attention-spans", rewrite::attention_spans),
            ("cache-reads", rewrite::cache_reads),
            ("crop-filters", rewrite::crop_filters),
            ("relu-masks", rewrite::relu_masks),
            ("layout", rewrite::layout),
            ("sliced-rows", rewrite::sliced_rows),
            ("row-blocks", rewrite::row_blocks),
            ("join-sums", rewrite::join_sums),
            ("logit-chunks", rewrite::logit_chunks),
            ("sibling-matmuls", rewrite::sibling_matmuls),
            ("pad-matmuls", rewrite::pad_matmuls),
            ("epilogues", rewrite::epilogues),
            ("lower", rewrite::lower),
            ("rotary", rewrite::rotary),
            ("rounded-copies", rewrite::rounded_copies),
            ("gemv", rewrite::gemv),
            ("slice-chains", rewrite::slice_chains),
            ("activations", rewrite::activations),
        ];
        let mut rewritten = None;
        for (name, pass) in passes {
            let mut log = RuleLog::new(self.observer.is_some());
            rewritten = pass(rewritten.as_ref().unwrap_or(recorded), self.machine, &mut log).or(rewritten);
            self.finished(name, || Snapshot::Graph(rewritten.as_ref().unwrap_or(recorded), log.firings()));
        }
        rewritten.expect("`simplify` always gives a graph")
    }

    /// From a graph to launches, in an order in which they can run one by one.
    fn make_launches(&mut self, trace: &Trace, frame: &FrameLayout, has_budget: bool) -> Vec<Launch<Buffer>> {
        let ops = OpLowering::new(trace, self.machine);

        let realized = fusion::realize(trace, &ops);
        self.finished("realize", || Snapshot::Realized(&realized));
        let context = KernelContext::new(trace, &realized);

        let commits = fusion::group_updates(context);
        self.finished("commit", || Snapshot::Commits(&commits));

        let groups = fusion::fuse(context, &ops, &commits, self.machine);
        self.finished("fuse", || Snapshot::Groups(&groups));

        let mut schedule = launch::schedule(context, &ops, &commits, &groups, self.observer.is_some());
        self.finished("schedule", || Snapshot::Launches(schedule.launches()));

        schedule.body = launch::bucket_collectives(schedule.body);
        self.finished("buckets", || Snapshot::Launches(schedule.launches()));

        if let Machine::Gpu(gpu) = self.machine {
            schedule.body = launch::sum_in_attention(&trace.dag, schedule.body, gpu);
            self.finished("attention-sums", || Snapshot::Launches(schedule.launches()));

            let commit_reads: Vec<_> = commits.reads.iter().map(|&node| Buffer::of(trace, node)).collect();
            schedule.body = launch::pack_casts(&trace.dag, schedule.body);
            schedule.body = launch::pack_reductions(schedule.body, &commit_reads, gpu);
            schedule.body = launch::pack_column_sums(schedule.body, gpu);
            self.finished("multi-tensor", || Snapshot::Launches(schedule.launches()));
            schedule.body = launch::fuse_rows(&trace.dag, schedule.body, gpu);
            self.finished("row-fusion", || Snapshot::Launches(schedule.launches()));

            schedule.body = launch::fuse_horizontally(&trace.dag, schedule.body, gpu);
            self.finished("horizontal-fusion", || Snapshot::Launches(schedule.launches()));
        }

        let mut launches = launch::assemble(context, &commits, frame, schedule, self.machine, has_budget);
        self.finished("assemble", || Snapshot::Launches(launches.iter().collect()));

        launch::share_across_literals(&mut launches);
        self.finished("literals", || Snapshot::Launches(launches.iter().collect()));
        launches
    }

    /// Gives each buffer its bytes.
    fn place(
        &mut self,
        trace: Trace,
        frame: FrameLayout,
        mut launches: Vec<Launch<Buffer>>,
        limit: WorkspaceLimit<'_>,
    ) -> Plan {
        let machine = self.machine;
        let mut reuse = ReusePolicy::new(&trace.dag, machine);
        let trial = |launches: &[Launch<Buffer>], reuse| {
            let mut launches = launches.to_vec();
            let aliases = memory::write_in_place(&trace.dag, &mut launches, reuse);
            memory::place(trace.clone(), frame.clone(), launches, &aliases, reuse, machine)
        };

        if let Some(limit) = limit
            && let plan = trial(&launches, reuse)
            && plan.workspace_bytes > limit(&plan)
        {
            reuse = ReusePolicy::SAVING;
            launches = memory::recompute(&trace, launches, limit(&plan), machine, &|launches| {
                trial(launches, reuse).workspace_bytes
            });
        }
        self.finished("recompute", || Snapshot::Launches(launches.iter().collect()));

        let aliases = memory::write_in_place(&trace.dag, &mut launches, reuse);
        self.finished("in-place", || Snapshot::Aliases(&aliases));

        let plan = memory::place(trace, frame, launches, &aliases, reuse, self.machine);
        self.finished("place", || Snapshot::Placed(&plan));
        plan
    }

    /// Decides which launch waits for which.
    fn order(&mut self, plan: &mut Plan) {
        deps::add_edges(&mut plan.launches);
        self.finished("edges", || Snapshot::Ordered(plan));

        if let Machine::Gpu(gpu) = self.machine {
            deps::add_pdl(&mut plan.launches, gpu);
            self.finished("pdl", || Snapshot::Ordered(plan));
        }
    }

    fn finished<'a>(&mut self, pass: &'static str, snapshot: impl FnOnce() -> Snapshot<'a>) {
        if let Some(observer) = &mut self.observer {
            observer(pass, snapshot());
        }
    }
}
