//! The `refrain` executable.

mod allocator;
// With a path, its own modules lie beside it.
#[path = "command.rs"]
mod command;

use std::process::ExitCode;

use self::command::*;

fn main() -> ExitCode {
    allocator::fit_address_limit();
    exit_code_of(std::env::args_os().collect()).into()
}
