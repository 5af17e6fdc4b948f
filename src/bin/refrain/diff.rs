//! `refrain diff`

use std::io::Write;
use std::path::PathBuf;

use refrain::{Target, inspect};

use crate::values::ValueArgs;
use crate::{CommandError, CommandResult, source};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DiffStage {
    /// The recorded ops
    Graph,
    /// The ops after the compiler's rewrites
    Simplified,
    /// The launches, and the figures of the plan
    Plan,
}

/// Show what changed between two graphs, by scope; names of values, their order and source lines do not count
#[derive(clap::Args)]
#[command(after_help = "Example:\n  refrain diff before.rfn after.rfn --stage plan")]
pub struct DiffArgs {
    /// A .rfn or .onnx file
    old: PathBuf,
    /// Another
    new: PathBuf,
    /// What is compared
    #[arg(long, value_enum, default_value = "graph")]
    stage: DiffStage,
    /// The device to plan for: cpu, or a GPU such as sm_90
    #[arg(long, default_value = "sm_90", value_parser = crate::parse_target)]
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sizes of an .onnx file")]
    values: ValueArgs,
}

impl DiffArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        let stage = match self.stage {
            DiffStage::Graph => inspect::Stage::Graph,
            DiffStage::Simplified => inspect::Stage::Simplified,
            DiffStage::Plan => inspect::Stage::Plan,
        };
        let ([old, new], _) = source::graphs([&self.old, &self.new], &self.values)?;
        let difference = inspect::Diff::new(stage).target(self.target).between(&old, &new)?;
        let text = if self.json { difference.to_json() + "\n" } else { difference.to_string() };
        let printed = out.write_all(text.as_bytes());
        if difference.is_empty() { Ok(printed?) } else { Err(CommandError::Differs) }
    }
}
