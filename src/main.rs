//! The `parablob` command.

fn main() -> std::process::ExitCode {
    parablob::cli::run(std::env::args_os()).into()
}
