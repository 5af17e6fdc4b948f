//! `refrain completions`

use std::io::Write;

use clap::CommandFactory;

use crate::{Command, CommandResult};

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  refrain completions bash > ~/.local/share/bash-completion/completions/refrain\n  \
    refrain completions zsh > ~/.zfunc/_refrain\n  refrain completions fish > ~/.config/fish/completions/refrain.fish"
)]
pub struct CompletionsArgs {
    /// The shell that reads it
    shell: clap_complete::Shell,
}

impl CompletionsArgs {
    pub fn run(&self, out: &mut impl Write) -> CommandResult {
        // Generate into memory first, since `clap_complete` panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "refrain", &mut script);
        Ok(out.write_all(&script)?)
    }
}
