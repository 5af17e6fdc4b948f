//! The `refrain` command. It exits with 0 on success, 1 on a failure or a difference, 2 on misuse, and
//! 130 after Ctrl-C.
//!
//! The executable and the Python package both build this module, and import all of it at the root of their crate.

pub(crate) mod check;
pub(crate) mod completions;
pub(crate) mod devices;
pub(crate) mod diff;
pub(crate) mod dump;
pub(crate) mod file_kind;
pub(crate) mod load;
pub(crate) mod output;
pub(crate) mod profile;
pub(crate) mod run;
pub(crate) mod session;
pub(crate) mod source;
pub(crate) mod train;
pub(crate) mod values;
pub(crate) mod weight_files;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use refrain::{Config, Error, Port, Target};

/// What a shell reports for a program that Ctrl-C has stopped.
pub(crate) const INTERRUPTED: u8 = 130;

/// Records a training step once, and replays it as one CUDA graph
#[derive(Parser)]
#[command(
    name = "refrain",
    version,
    after_help = "Examples:\n  refrain train model.onnx --feed x=x.npy --labels y.npy --save weights.safetensors\n  \
    refrain dump model.onnx --dim batch=32 --stage plan -o plan.html\n\nEvery command takes --refrain-device, -devices, -threads, -log, -memory-budget, -signal-report, \
    -trace-buffers and -plugin-root, as in --refrain-threads=4.\n\nExit codes: 0 success, 1 a failure or a difference, 2 misuse, 130 stopped"
)]
pub(crate) enum Command {
    Devices(devices::DevicesArgs),
    Run(run::RunArgs),
    Train(Box<train::TrainArgs>),
    Dump(dump::DumpArgs),
    Profile(profile::ProfileArgs),
    Diff(diff::DiffArgs),
    Check(check::CheckArgs),
    Completions(completions::CompletionsArgs),
}

/// Why a command ended early. It decides the exit code.
pub(crate) enum CommandError {
    Failed(String),
    Misuse(String),
    /// The command has printed a difference.
    Differs,
    /// The reader of the output has closed it, as `head` does.
    BrokenPipe,
    /// A signal has stopped the command, which has saved its work.
    Interrupted,
}

pub(crate) type CommandResult<T = ()> = Result<T, CommandError>;

/// An error's message without what would not help the command's user: a source line in this program, and advice on
/// `LoadOptions`.
pub(crate) fn user_message(error: &Error) -> String {
    let mut error = error.clone();
    if let Error::CheckpointMismatch { advice, .. } = &mut error {
        *advice = None;
    }
    let message = error.to_string();
    let own_folder = file!().trim_end_matches("command.rs");
    let cause = message.rsplit_once(" (at ").filter(|(_, location)| location.starts_with(own_folder));
    cause.map_or(&*message, |(cause, _)| cause).to_owned()
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        load::with_flags(error)
    }
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Self::BrokenPipe
        } else {
            Self::Failed(format!("cannot write the output: {error}"))
        }
    }
}

/// Set on a rank whose notes and warnings would only repeat those of rank 0.
pub(crate) static IS_QUIET: AtomicBool = AtomicBool::new(false);

fn say(kind: &str, text: impl Display) {
    if !IS_QUIET.load(Ordering::Relaxed) {
        _ = writeln!(io::stderr(), "{kind}: {text}");
    }
}

pub(crate) fn note(text: impl Display) {
    say("note", text);
}

pub(crate) fn warning(text: impl Display) {
    say("warning", text);
}

pub(crate) fn describe(port: &Port) -> String {
    format!("{:?} ({}{:?})", port.name(), port.dtype(), port.shape())
}

/// The first eight items, and how many more there are.
pub(crate) fn short_list(mut items: impl Iterator<Item: Display>) -> String {
    let first: Vec<_> = items.by_ref().take(8).map(|item| item.to_string()).collect();
    first.join(", ")
        + &Some(items.count()).filter(|&more| more > 0).map_or(String::new(), |more| format!(" and {more} more"))
}

/// Parses a number from 1 to `max`.
pub(crate) fn count_parser(max: usize) -> RangedU64ValueParser<usize> {
    (1..=max as u64).into()
}

pub(crate) fn parse_target(name: &str) -> Result<Target, &'static str> {
    match (name, name.strip_prefix("sm_").map(str::parse)) {
        ("cpu", _) => Ok(Target::Cpu),
        (_, Some(Ok(capability @ 70..1000))) => Ok(Target::Sm(capability)),
        _ => Err("the targets are cpu, and GPUs from sm_70 on, such as sm_90"),
    }
}

fn run(mut args: Vec<OsString>) -> CommandResult {
    let out = &mut io::stdout().lock();
    let misuse = |error| CommandError::Misuse(user_message(&error));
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

/// Runs a command line, and returns its exit code.
pub(crate) fn exit_code_of(args: Vec<OsString>) -> u8 {
    let (code, message) = match run(args) {
        Ok(()) | Err(CommandError::BrokenPipe) => return 0,
        Err(CommandError::Differs) => return 1,
        Err(CommandError::Interrupted) => return INTERRUPTED,
        Err(CommandError::Failed(message)) => (1, message),
        Err(CommandError::Misuse(message)) => (2, message),
    };
    _ = writeln!(io::stderr(), "error: {message}");
    code
}
