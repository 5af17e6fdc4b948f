//! The `refrain` command. It exits with 0 on success, 1 on a failure or a difference, 2 on misuse, and
//! 130 after Ctrl-C.

mod allocator;
mod check;
mod completions;
mod devices;
mod diff;
mod dump;
mod output;
mod profile;
mod run;
mod session;
mod source;
mod train;
mod values;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use refrain::{Config, Error, Port, Target};

/// What a shell reports for a program that Ctrl-C has stopped.
const INTERRUPTED: u8 = 130;

/// Records a training step once, and replays it as one CUDA graph
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:\n  refrain train model.onnx --feed x=x.npy --labels y.npy --save weights.safetensors\n  \
    refrain dump model.onnx --dim batch=32 --stage plan -o plan.html\n\nEvery command takes --refrain-device, -devices, -threads, -log, -memory-budget, -signal-report, \
    -trace-buffers and -plugin-root, as in --refrain-threads=4.\n\nExit codes: 0 success, 1 a failure or a difference, 2 misuse, 130 stopped"
)]
enum Command {
    Devices(devices::Devices),
    Run(run::Replay),
    Train(train::Train),
    Dump(dump::Dump),
    Profile(profile::Profile),
    Diff(diff::Diff),
    Check(check::Check),
    Completions(completions::Completions),
}

enum Failure {
    Failed(String),
    Misuse(String),
    /// The command has printed a difference.
    Differs,
    /// Whoever reads the output has had enough.
    Unread,
    /// A signal has stopped the command, which has saved its work.
    Interrupted,
}

type Outcome<T = ()> = Result<T, Failure>;

/// An error's message, without the line of a call in this program or advice on `LoadOptions`. Neither would help its user.
fn message(error: &Error) -> String {
    let mut error = error.clone();
    if let Error::CheckpointMismatch { advice, .. } = &mut error {
        *advice = None;
    }
    let message = error.to_string();
    let own = file!().trim_end_matches("main.rs");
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

fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "note: {text}");
}

fn describe(port: &Port) -> String {
    format!("{:?} ({}{:?})", port.name(), port.dtype(), port.shape())
}

/// The first few, and how many more there are.
fn listed(mut all: impl Iterator<Item: Display>) -> String {
    let first: Vec<_> = all.by_ref().take(8).map(|one| one.to_string()).collect();
    first.join(", ")
        + &Some(all.count()).filter(|&more| more > 0).map_or(String::new(), |more| format!(" and {more} more"))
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
    let out = &mut io::stdout().lock();
    let mut args = std::env::args_os().collect();
    let misuse = |error| Failure::Misuse(message(&error));
    let config = Config::new().args(&mut args).map_err(misuse)?;
    let command = Command::parse_from(args);
    config.init().map_err(misuse)?;
    match command {
        Command::Devices(command) => command.run(out),
        Command::Run(command) => command.run(out),
        Command::Train(command) => command.run(out),
        Command::Dump(command) => command.run(out),
        Command::Profile(command) => command.run(out),
        Command::Diff(command) => command.run(out),
        Command::Check(command) => command.run(out),
        Command::Completions(command) => command.run(out),
    }
}

fn main() -> ExitCode {
    allocator::fit_address_limit();
    let (code, message) = match run() {
        Ok(()) | Err(Failure::Unread) => return ExitCode::SUCCESS,
        Err(Failure::Differs) => return ExitCode::FAILURE,
        Err(Failure::Interrupted) => return INTERRUPTED.into(),
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::Misuse(message)) => (2, message),
    };
    _ = writeln!(io::stderr(), "error: {message}");
    code.into()
}
