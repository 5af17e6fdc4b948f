//! `refrain dump`

use std::io::Write;
use std::path::PathBuf;

use refrain::inspect::{self, Format};
use refrain::{Device, Engine, Graph, Target};

use crate::output::{self, FormatName};
use crate::{Failure, Outcome};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stage {
    /// The recorded ops; as text, a .rfn file
    Graph,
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
    after_help = "Examples:\n  refrain dump graphs/mlp.rfn --stage plan\n  refrain dump graphs/mlp.rfn --stage plan -o mlp.html"
)]
pub struct Dump {
    /// A .rfn file
    graph: PathBuf,
    /// How far the graph is taken
    #[arg(long, value_enum, default_value = "graph")]
    stage: Stage,
    /// [default: that of the extension of -o, or else text]
    #[arg(long, value_enum)]
    format: Option<FormatName>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// The device to plan for: cpu, or a GPU such as sm_90
    #[arg(long, default_value = "sm_90", value_parser = crate::target)]
    target: Target,
    /// The number of ranks to plan for. One has no collectives
    #[arg(long, default_value_t = 1, value_parser = crate::count(1 << 20))]
    ranks: usize,
    /// Leave out source lines, so that the dump survives edits elsewhere
    #[arg(long)]
    no_source_lines: bool,
    /// Write to this file
    #[arg(short, long)]
    out: Option<PathBuf>,
}

impl Dump {
    pub fn run(&self, out: &mut impl Write) -> Outcome {
        let usual = if self.stage == Stage::Driver { Format::Dot } else { Format::Text };
        let format = if self.json { Format::Json } else { output::format(self.format, self.out.as_deref(), usual) };
        // Only a graph's own text may take the place of its file.
        if (self.stage, format) != (Stage::Graph, Format::Text) {
            output::expect_writable(&[&self.out], &[&self.graph])?;
        }
        let stage = match self.stage {
            Stage::Graph => inspect::Stage::Graph,
            Stage::Plan => inspect::Stage::Plan,
            Stage::Kernels if self.target == Target::Cpu => {
                return Err(Failure::Misuse(
                    "kernels are CUDA source, so they need a --target such as sm_90".to_owned(),
                ));
            }
            Stage::Kernels => inspect::Stage::Kernels,
            Stage::Driver if format != Format::Dot => {
                return Err(Failure::Misuse("the driver's graph has only the format dot".to_owned()));
            }
            Stage::Driver => {
                let graph = Graph::load(&self.graph)?;
                return output::write(
                    self.out.as_deref(),
                    &Engine::new(Device::best()?)?.capture(&graph)?.driver_dot()?,
                    out,
                );
            }
        };
        let dump = inspect::Dump::new(stage).format(format).target(self.target).source_lines(!self.no_source_lines);
        let text = dump.ranks(self.ranks).title(output::title(&self.graph)).render(&Graph::load(&self.graph)?)?;
        output::write(self.out.as_deref(), &text, out)
    }
}
