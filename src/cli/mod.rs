//! The `parablob` command: arguments in, a library call, text out.
//!
//! It is in the library so that the Python package has it too. It is no part of the Rust API.

mod average;
mod bar;
mod convert;
mod devices;
mod diff;
mod health;
mod inspect;
mod limits;
mod mirror;
mod patterns;
mod repair;
mod source;
mod store;
mod text;
mod verify;

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroUsize;

use clap::{CommandFactory, Parser, Subcommand};

use crate::base::cores;

/// Convert, inspect, verify and compare model checkpoints.
#[derive(Parser)]
#[command(
    version,
    after_help = "A checkpoint is a file in any supported format, or RUN@STEP, RUN@latest or RUN@best:METRIC:min (or max). A run is a store, or a Trainer's output folder.\n\nExit status: 0 for success; 1 if diff finds a difference, verify finds damage or store health finds a bad step; 2 for any other failure."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    limits: limits::LimitOptions,
    /// The most threads to work on [default: this process's share of the cores]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    Convert(convert::Convert),
    Inspect(inspect::Inspect),
    Verify(verify::Verify),
    Diff(diff::Diff),
    Average(average::Average),
    Report(health::Report),
    /// List the GPUs, or say why there are none
    Devices,
    #[command(subcommand)]
    Store(store::Store),
    /// Print a script that completes these commands in a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "parablob", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// A command's standard output and its answer. The answer is settled before anything is
/// printed, so a closed pipe cannot turn "differs" into success.
#[derive(Default)]
struct Outcome {
    text: String,
    is_negative: bool,
}

impl From<String> for Outcome {
    fn from(text: String) -> Self {
        Self { text, is_negative: false }
    }
}

/// Exits if the arguments are wrong. clap's message quotes them, so it is made from a copy that
/// lacks the secrets of addresses.
fn parse(arguments: Vec<OsString>) -> Arguments {
    Arguments::try_parse_from(&arguments).unwrap_or_else(|error| {
        let shown = arguments.iter().map(|each| crate::base::address::shown(each.as_ref()));
        let quotable = Arguments::try_parse_from(shown).err();
        quotable.unwrap_or_else(|| clap::Error::new(error.kind())).exit()
    })
}

/// Runs the command, once in a process, and gives its exit status. The first argument is its name.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, limits, threads } = parse(arguments.into_iter().collect());
    limits.apply();
    let outcome = cores::within(threads.map_or(0, NonZeroUsize::get), || match command {
        Command::Convert(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Diff(command) => command.run(),
        Command::Average(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Devices => Ok(devices::list().into()),
        Command::Store(command) => command.run(),
        Command::Completions { shell } => Ok(completions(shell).into()),
    });
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    let failure = match outcome {
        Ok(Outcome { text, is_negative }) => match io::stdout()
            .write_all(text.as_bytes())
            .and_then(|()| io::stdout().flush())
        {
            Err(error) if !is_closed_pipe(&error) => format!("cannot write the output: {error}"),
            _ => return u8::from(is_negative),
        },
        Err(error) if error.io_error().is_some_and(is_closed_pipe) => return 0,
        Err(error) => error.to_string(),
    };
    text::note(format_args!("error: {failure}"));
    2
}
