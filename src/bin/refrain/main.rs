//! The `refrain` command. It exits with 0 on success, 1 on a failure or a difference, and 2 on misuse.

mod check;
mod devices;
mod diff;
mod dump;
mod output;
mod profile;
mod run;
mod session;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use refrain::{Config, Error, Target};

/// Records a training step once, and replays it as one CUDA graph
#[derive(Parser)]
#[command(
    version,
    after_help = "Every command takes --refrain-device, -devices, -threads, -log, -memory-budget, -signal-report, \
    -trace-buffers and -plugin-root, as in --refrain-threads=4.\n\nExit codes: 0 success, 1 a failure or a difference, 2 misuse"
)]
enum Command {
    Devices(devices::Devices),
    Run(run::Replay),
    Dump(dump::Dump),
    Profile(profile::Profile),
    Diff(diff::Diff),
    Check(check::Check),
}

enum Failure {
    Failed(String),
    Misuse(String),
    /// The command has printed a difference.
    Differs,
    /// Whoever reads the output has had enough.
    Unread,
}

type Outcome<T = ()> = Result<T, Failure>;

/// An error's message, without the line of a call in this program, which would mean nothing to its user.
fn message(error: &Error) -> String {
    let (message, own) = (error.to_string(), file!().trim_end_matches("main.rs"));
    let cause = message.rsplit_once(" (at ").filter(|(_, place)| place.starts_with(own));
    cause.map_or(&*message, |(cause, _)| cause).to_owned()
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(message(&error))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Self::Unread
        } else {
            Self::Failed(format!("cannot write the output: {error}"))
        }
    }
}

/// Parses a number from 1 to `most`.
fn count(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

fn target(name: &str) -> Result<Target, &'static str> {
    match (name, name.strip_prefix("sm_").map(str::parse)) {
        ("cpu", _) => Ok(Target::Cpu),
        (_, Some(Ok(capability @ 70..1000))) => Ok(Target::Sm(capability)),
        _ => Err("the targets are cpu, and GPUs from sm_70 on, such as sm_90"),
    }
}

fn run() -> Outcome {
    let (out, mut args) = (&mut io::stdout().lock(), std::env::args_os().collect());
    let misuse = |error| Failure::Misuse(message(&error));
    let (config, command) = (Config::new().args(&mut args).map_err(misuse)?, Command::parse_from(args));
    config.init().map_err(misuse)?;
    match command {
        Command::Devices(command) => command.run(out),
        Command::Run(command) => command.run(out),
        Command::Dump(command) => command.run(out),
        Command::Profile(command) => command.run(out),
        Command::Diff(command) => command.run(out),
        Command::Check(command) => command.run(out),
    }
}

fn main() -> ExitCode {
    let (code, message) = match run() {
        Ok(()) | Err(Failure::Unread) => return ExitCode::SUCCESS,
        Err(Failure::Differs) => return ExitCode::FAILURE,
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::Misuse(message)) => (2, message),
    };
    _ = writeln!(io::stderr(), "error: {message}");
    code.into()
}
