//! The `shardwright` command.

/// A search makes and drops millions of small tables on several threads, and takes a tenth longer with the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    shardwright_cli::main(std::env::args_os().collect(), std::env::current_exe().ok())
}
