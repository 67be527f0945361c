//! Builds the part that runs a kernel's threads. It switches stacks and leaves signal handlers, so it is C.

fn main() {
    println!("cargo::rerun-if-changed=src/native");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        cc::Build::new()
            .file("src/native/fibers.c")
            .opt_level(2)
            .flag_if_supported("-fcf-protection=none")
            .compile("fibers");
    }
}
