//! `refrain dump`

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use refrain::inspect::{self, Format};
use refrain::{Device, Engine, Sharding, Target};

use crate::output::{self, FormatName};
use crate::values::ValueArgs;
use crate::{CommandError, CommandResult, source};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DumpStage {
    /// The recorded ops; as text, a .rfn file
    Graph,
    /// The ops after the compiler's rewrites, and the rules that fired
    Simplified,
    /// What each pass of the compiler leaves behind, as text
    Passes,
    /// The launches: fused ops, why fusion stopped, edges, memory and the arena
    Plan,
    /// The generated CUDA source
    Kernels,
    /// The CUDA graph as the driver draws it, in DOT; this alone needs a GPU
    Driver,
}

/// Show a graph's ops, its plan or its kernels; this needs no GPU
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  refrain dump graphs/mlp.rfn --stage plan\n  refrain dump model.onnx --dim batch=32 --stage plan -o plan.html"
)]
pub struct DumpArgs {
    /// A .rfn or .onnx file
    graph: PathBuf,
    /// How far the graph is taken
    #[arg(long, value_enum, default_value = "graph")]
    stage: DumpStage,
    /// [default: that of the extension of -o, or else text]
    #[arg(long, value_enum)]
    format: Option<FormatName>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// The device to plan for: cpu, or a GPU such as sm_90
    #[arg(long, default_value = "sm_90", value_parser = crate::parse_target)]
    target: Target,
    /// Plan for the very device that `run` would use, in place of a --target
    #[arg(long, conflicts_with = "target")]
    this_device: bool,
    /// The number of ranks to plan for. One has no collectives
    #[arg(long, default_value_t = 1, value_parser = crate::count_parser(1 << 20))]
    ranks: usize,
    /// What those ranks divide among them: none, optimizer or weights
    #[arg(long, default_value = "none")]
    sharding: Sharding,
    /// Leave out source lines, so that the dump survives edits elsewhere
    #[arg(long)]
    no_source_lines: bool,
    /// Shorten long lists of values, as on a terminal; the text is then no .rfn file
    #[arg(long)]
    brief: bool,
    /// Keep long lists of values in a safetensors file beside the .rfn file of -o
    #[arg(long, requires = "out", conflicts_with_all = ["stage", "format", "json", "brief", "no_source_lines"])]
    values_beside: bool,
    /// Write to this file
    #[arg(short, long)]
    out: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Sizes of an .onnx file")]
    values: ValueArgs,
}

impl DumpArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        let default_format = if self.stage == DumpStage::Driver { Format::Dot } else { Format::Text };
        let format =
            if self.json { Format::Json } else { output::format(self.format, self.out.as_deref(), default_format) };
        // The output may overwrite the input file only if it is the complete `.rfn` text of that graph.
        if (self.stage, format) != (DumpStage::Graph, Format::Text) || self.brief || source::is_onnx(&self.graph) {
            output::expect_writable(&[&self.out], &[&self.graph])?;
        }
        output::expect_writable(&[&self.out], &Vec::from_iter(self.values.files()))?;
        let graph = || source::graphs([&self.graph], &self.values).map(|([graph], _)| graph);
        if let Some(path) = self.out.as_ref().filter(|_| self.values_beside) {
            if format != Format::Text {
                return Err(CommandError::Misuse("--values-beside goes with a .rfn file".to_owned()));
            }
            return Ok(graph()?.save_with_values_beside(path)?);
        }
        let device = self.this_device.then(Device::best).transpose()?;
        let target = device.as_ref().map_or(self.target, Device::target);
        let stage = match self.stage {
            DumpStage::Graph => inspect::Stage::Graph,
            DumpStage::Simplified => inspect::Stage::Simplified,
            DumpStage::Passes if format != Format::Text => {
                return Err(CommandError::Misuse("the passes have only the format text".to_owned()));
            }
            DumpStage::Passes => inspect::Stage::Passes,
            DumpStage::Plan => inspect::Stage::Plan,
            DumpStage::Kernels if target == Target::Cpu => {
                return Err(CommandError::Misuse(
                    "kernels are CUDA source, so they need a --target such as sm_90".to_owned(),
                ));
            }
            DumpStage::Kernels => inspect::Stage::Kernels,
            DumpStage::Driver if format != Format::Dot => {
                return Err(CommandError::Misuse("the driver's graph has only the format dot".to_owned()));
            }
            DumpStage::Driver => {
                let graph = graph()?;
                return output::write(
                    self.out.as_deref(),
                    &Engine::new(Device::best()?)?.capture(&graph)?.driver_dot()?,
                    out,
                );
            }
        };
        let dump = inspect::Dump::new(stage).format(format).target(target).source_lines(!self.no_source_lines);
        let dump = if let Some(device) = &device { dump.device(device) } else { dump };
        // An engine knows the budget that the flags and the environment give.
        let dump = dump.memory_budget(Engine::new(Device::cpu())?.memory_budget());
        let brief = self.brief || self.out.is_none() && std::io::stdout().is_terminal();
        let text = dump
            .ranks(self.ranks)
            .sharding(self.sharding)
            .brief(brief)
            .title(output::title(&self.graph))
            .render(&graph()?)?;
        output::write(self.out.as_deref(), &text, out)
    }
}
