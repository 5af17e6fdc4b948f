//! `refrain check`

use std::io::Write;

use refrain::inspect;

use crate::session::SessionArgs;
use crate::{CommandError, CommandResult};

/// Replay a few steps beside a reference interpreter, and name the first kernel that disagrees
#[derive(clap::Args)]
#[command(after_help = "Example:\n  refrain check graphs/mlp.rfn")]
pub struct CheckArgs {
    #[command(flatten)]
    session: SessionArgs,
    /// The steps to compare
    #[arg(long, default_value_t = 2, value_parser = crate::count_parser(usize::MAX))]
    steps: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl CheckArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        let (graph, feeds) = self.session.graph(true)?;
        let engine = self.session.engine(&graph)?;
        let verdict = inspect::Check::new().steps(self.steps).run(&engine, &graph, &feeds)?;
        self.session.weights.report(&engine)?;
        let printed = writeln!(out, "{}", if self.json { verdict.to_json() } else { verdict.to_string() });
        if verdict.mismatch().is_some() { Err(CommandError::Differs) } else { Ok(printed?) }
    }
}
