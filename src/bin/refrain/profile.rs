//! `refrain profile`

use std::io::Write;
use std::path::PathBuf;

use refrain::Device;
use refrain::inspect::{Format, Profiler};

use crate::session::SessionArgs;
use crate::{CommandResult, output};

/// Time each launch inside real replays; on a GPU this needs CUPTI
#[derive(clap::Args)]
#[command(after_help = "Example:\n  refrain profile graphs/gpt-tiny.rfn -o report.html --trace trace.json")]
pub struct ProfileArgs {
    #[command(flatten)]
    session: SessionArgs,
    /// The replays to measure, after 4 that warm up
    #[arg(long, default_value_t = 20, value_parser = crate::count_parser(10_000))]
    steps: usize,
    /// Scale CUPTI's buffers, if it drops records
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = crate::count_parser(256))]
    buffer_multiple: usize,
    /// Also write the viewer, with the times; or .json, .dot or .txt, by the extension
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Also write a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print the plan with its times as one JSON object
    #[arg(long)]
    json: bool,
}

impl ProfileArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        let (graph, feeds) = self.session.graph(true)?;
        output::expect_writable(&[&self.out, &self.trace], &self.session.files(true))?;
        let profiler = Profiler::new()
            .steps(self.steps)
            .buffer_multiple(self.buffer_multiple)
            .title(output::title(&self.session.graph));
        profiler.prepare(&Device::best()?)?;
        let engine = self.session.engine(&graph)?;
        let profile = profiler.run(&engine, &graph, &feeds)?;
        self.session.weights.report(&engine)?;
        if profile.dropped_records() > 0 {
            let advice = "so the times may be wrong; raise --buffer-multiple, or lower --steps";
            _ = writeln!(std::io::stderr(), "warning: CUPTI dropped {} records, {advice}", profile.dropped_records());
        }
        if let Some(file) = &self.out {
            output::write(Some(file), profile.render(output::format(None, Some(file), Format::Html)), out)?;
        }
        self.trace.iter().try_for_each(|file| output::write(Some(file), profile.trace(), out))?;
        output::write(None, profile.render(if self.json { Format::Json } else { Format::Text }), out)
    }
}
