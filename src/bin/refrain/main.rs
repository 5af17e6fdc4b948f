//! The `refrain` command. It exits with 0 on success, 1 on a failure and 2 on misuse.

mod devices;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Records a training step once, and replays it as one CUDA graph
#[derive(Parser)]
#[command(version)]
enum Command {
    Devices(devices::Devices),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices(command) => command.run(&mut io::stdout().lock()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
