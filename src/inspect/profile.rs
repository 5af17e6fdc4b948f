//! Measures the time of each launch inside real replays.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use serde_json::json;

use super::report::{LaunchTime, ProfileSummary, Report};
use super::{Feeds, Format, text};
use crate::base::{Error, Result, SharedSort};
use crate::compile::{self, Plan};
use crate::graph::Graph;
use crate::runtime::{Device, Engine, Execution, Timings};

/// Replays that are timed but discarded. The first one that CUPTI traces is several times too slow.
const WARM_UP: usize = 4;
const MAX_STEPS: usize = 10_000;

/// The settings of a profile. On a GPU it needs CUPTI, and times the step's own CUDA graphs.
///
/// ```
/// # use refrain::{DType, Device, Engine, Graph, inspect::{Feeds, Format, Profiler}};
/// # let g = Graph::new();
/// # g.output("p", g.input("x", DType::F32, [64, 10]).softmax(-1));
/// let mut feeds = Feeds::new(&g)?;
/// feeds.make_up()?;
/// let profile = Profiler::new().run(&Engine::new(Device::best()?)?, &g, &feeds)?;
/// println!("{profile}");
/// let page = profile.render(Format::Html);
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Profiler {
    steps: usize,
    buffer_multiple: usize,
    title: String,
}

/// A plan with measured times. It displays as a table.
#[derive(Clone, Debug)]
pub struct Profile {
    report: Report,
    /// The start and end of each launch in the median replay, in nanoseconds. `None` if the launch did not run.
    median: Vec<Option<Range<u64>>>,
    step_us: f64,
    dropped: u64,
}

impl Default for Profiler {
    fn default() -> Self {
        Self { steps: 20, buffer_multiple: 1, title: String::new() }
    }
}

impl Profiler {
    /// A profile of 20 replays, after 4 that warm up.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many replays are measured, from 1 to 10,000.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Scales CUPTI's buffers on the device, by 1 to 256, for a profile that drops records. See
    /// [`prepare`](Self::prepare).
    pub fn buffer_multiple(self, buffer_multiple: usize) -> Self {
        Self { buffer_multiple, ..self }
    }

    /// Names the graph in the viewer and in JSON.
    pub fn title(self, title: impl Into<String>) -> Self {
        Self { title: title.into(), ..self }
    }

    /// Applies the buffer multiple to the buffers that CUPTI starts with. That works only before the
    /// process makes its first engine on `device`.
    #[track_caller]
    pub fn prepare(&self, device: &Device) -> Result<()> {
        Timings::reserve(device, self.buffer_multiple)
    }

    /// Captures and times `graph`. The replays are real, so they update the engine's variables.
    #[track_caller]
    pub fn run(&self, engine: &Engine, graph: &Graph, feeds: &Feeds) -> Result<Profile> {
        if !(1..=MAX_STEPS).contains(&self.steps) {
            let reason = format!("it takes 1 to {MAX_STEPS} steps, not {}", self.steps);
            return Err(Error::argument("profile", reason));
        }
        let mut step = engine.capture_by(graph, Execution::Graph, compile::explained)?;
        // Supplying once up front reports a missing feed with the caller's line.
        feeds.supply(&mut step, 0)?;
        let mut timings =
            step.timed(WARM_UP + self.steps, self.buffer_multiple, &mut |step, number| feeds.supply(step, number))?;
        timings.replays.drain(..WARM_UP);
        if timings.dropped > 0 {
            tracing::warn!(
                dropped = timings.dropped,
                "CUPTI dropped records; raise the buffer multiple, or take fewer steps"
            );
        }
        let device = format!("{} ({})", engine.device(), engine.device().description());
        let mut profile = Profile::new(&step.plan(), timings, device);
        profile.report.title.clone_from(&self.title);
        Ok(profile)
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Profile {
    fn new(plan: &Plan, Timings { mut replays, dropped }: Timings, device: String) -> Self {
        // Replays that take different `when` blocks are not comparable, so only those with the most launches count.
        let launches_run = |replay: &[Option<Range<u64>>]| replay.iter().flatten().count();
        let span = |replay: &[Option<Range<u64>>]| replay.iter().flatten().map(|time| time.end).max().unwrap_or(0);
        let max_launches = replays.iter().map(|replay| launches_run(replay)).max();
        replays.retain(|replay| Some(launches_run(replay)) == max_launches);
        replays.order_by_key(|replay| span(replay));
        let median = replays[replays.len() / 2].clone();
        let durations = (0..median.len()).map(|launch| {
            let mut times: Vec<_> =
                replays.iter().flat_map(|replay| &replay[launch]).map(|time| time.end - time.start).collect();
            times.sort_unstable();
            median[launch].as_ref().map_or(0, |_| times[times.len() / 2])
        });
        let durations: Vec<_> = durations.collect();
        let critical: HashSet<_> = plan.critical_path(|launch| durations[launch]).into_iter().collect();

        let mut report = Report::of_plan(plan, true);
        for (id, launch) in report.nodes.iter_mut().filter_map(|node| Some((node.id, node.launch.as_mut()?))) {
            let per_second = |amount: u64| (1e9 * amount as f64 / durations[id].max(1) as f64).round();
            launch.critical = critical.contains(&id) && median[id].is_some();
            launch.time = median[id].as_ref().map(|time| LaunchTime {
                start_us: microseconds(time.start),
                end_us: microseconds(time.end),
                time_us: microseconds(durations[id]),
                bytes_per_s: per_second(launch.bytes),
                flops_per_s: per_second(launch.flops),
                floor_us: plan.machine.gpu().map(|gpu| microseconds(gpu.floor_ns(&plan.launches[id]) as u64)),
            });
        }
        let step_us = microseconds(span(&median));
        report.profile = Some(ProfileSummary {
            device,
            replays: replays.len(),
            step_us,
            critical_path_us: microseconds(critical.iter().map(|&launch| durations[launch]).sum()),
            busy_us: microseconds(durations.iter().sum()),
            dropped_records: dropped,
        });
        Self { report, median, step_us, dropped }
    }

    /// Microseconds from the first start to the last end, in the median replay.
    pub fn step_us(&self) -> f64 {
        self.step_us
    }

    /// How many records CUPTI dropped. Unless it is 0, the times may be wrong.
    pub fn dropped_records(&self) -> u64 {
        self.dropped
    }

    /// A table for [`Format::Text`], and otherwise the plan's dump with times.
    pub fn render(&self, format: Format) -> String {
        format.render(&self.report, text::profile)
    }

    /// The median replay in Chrome's trace format, which Perfetto opens.
    pub fn trace(&self) -> String {
        let mut timed: Vec<_> = self
            .report
            .nodes
            .iter()
            .zip(&self.median)
            .filter_map(|(node, time)| Some((node, node.launch.as_ref()?, time.as_ref()?)))
            .collect();
        timed.order_by_key(|(node, _, time)| (time.start, node.id));
        // Events in one row (a `tid`) must not overlap, so each takes the first row that is free.
        let mut ends = Vec::<u64>::new();
        let mut events = Vec::new();
        for (node, launch, time) in timed {
            let row = ends.iter().position(|&end| end <= time.start).unwrap_or(ends.len());
            ends.resize(ends.len().max(row + 1), 0);
            ends[row] = time.end;
            events.push(json!({
                "name": format!("#{} {}", node.id, node.title),
                "cat": node.pass,
                "ph": "X",
                "ts": microseconds(time.start),
                "dur": microseconds(time.end - time.start),
                "pid": 1,
                "tid": row + 1,
                "args": {
                    "scope": node.scope.join("/"),
                    "ops": text::calls(&node.calls),
                    "after": node.after.iter().map(|edge| edge.from).collect::<Vec<_>>(),
                    "critical": launch.critical,
                    "bytes": launch.bytes,
                    "flops": launch.flops,
                },
            }));
        }
        let name = |kind: &str, row: usize, name: &str| json!({ "name": kind, "ph": "M", "pid": 1, "tid": row, "args": { "name": name } });
        events.extend(self.report.profile.iter().map(|measured| name("process_name", 1, &measured.device)));
        events.extend((1..=ends.len()).map(|row| name("thread_name", row, "launches")));
        json!({ "displayTimeUnit": "ns", "traceEvents": events }).to_string() + "\n"
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(Format::Text))
    }
}
