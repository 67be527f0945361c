//! The `shardwright` command.

fn main() -> std::process::ExitCode {
    shardwright_cli::main(std::env::args_os().collect(), std::env::current_exe().ok())
}
