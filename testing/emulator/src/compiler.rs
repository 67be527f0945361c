//! Builds CUDA C with the host's C++ compiler, into a shared library with a table of its kernels.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;

const PRELUDE: &str = concat!(include_str!("native/abi.h"), include_str!("native/prelude.h"));
const TENSOR_CORES: &str = include_str!("native/tensor_cores.h");
const WARPGROUPS: &str = include_str!("native/warpgroups.h");
/// The checks call handlers in the prelude, so the sanitizer's own library is left out.
const FLAGS: &str = "-std=c++17 -O1 -fexpensive-optimizations -w -shared -fPIC -fvisibility=hidden -fno-exceptions \
    -fno-strict-aliasing -fno-math-errno -fno-threadsafe-statics -fsanitize=alignment,bounds -fno-sanitize-recover \
    -nodefaultlibs -lm -lc -lgcc";

/// The library's bytes, or the compiler's complaints. Each source is built once, however many processes ask.
pub(crate) fn build(source: &str, cache: &Path, is_misread: bool) -> Result<Vec<u8>, String> {
    let misreading = if is_misread { "#define EMULATED_MISREADING\n" } else { "" };
    let mut prelude = PRELUDE.to_owned();
    if source.contains("emulated_mma") {
        prelude.extend([misreading, TENSOR_CORES]);
    }
    if source.contains("emulated_wgmma") {
        prelude.push_str(WARPGROUPS);
    }
    let mut flags: Vec<&str> = FLAGS.split_whitespace().collect();
    // As NVRTC does, fuse a product with a sum.
    #[cfg(target_arch = "x86_64")]
    flags.extend(std::arch::is_x86_feature_detected!("fma").then_some("-mfma"));
    flags.push("-ffp-contract=fast");
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((&prelude, source, &flags));
    let file = |extension: &str| cache.join(format!("{key:016x}.{extension}"));
    let trouble = |error: std::io::Error| format!("cannot build in {}: {error}", cache.display());

    let lock = File::create(file("lock")).map_err(trouble)?;
    lock.lock().map_err(trouble)?;
    if !file("so").exists() {
        fs::write(file("cu"), source).map_err(trouble)?;
        let expanded = compile(&file("cu"), ["-std=c++17", "-E", "-P"].into_iter())?;
        let table: String =
            kernels(&expanded).map(|(name, bounds)| format!("EMULATED_KERNEL({name}, {bounds})\n")).collect();
        let exported = r#"extern "C" { __attribute__((visibility("default"))) emulated_kernel emulated_kernels[]"#;
        let whole = format!("{prelude}#line 1 {:?}\n{source}\n{exported} = {{\n{table}{{}}}}; }}\n", file("cu"));
        fs::write(file("cc"), whole).map_err(trouble)?;
        compile(&file("cc"), flags.into_iter().chain(["-o", &file("new").to_string_lossy()]))?;
        fs::rename(file("new"), file("so")).map_err(trouble)?;
    }
    fs::read(file("so")).map_err(trouble)
}

fn compile<'a>(source: &Path, flags: impl Iterator<Item = &'a str>) -> Result<String, String> {
    let output = Command::new("g++").args(["-x", "c++"]).arg(source).args(flags).output();
    let output = output.map_err(|error| format!("the emulator needs g++, and cannot start it: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// The name of each kernel in preprocessed source, and the arguments of its `__launch_bounds__`.
fn kernels(source: &str) -> impl Iterator<Item = (&str, &str)> {
    source.split("__global__").skip(1).filter_map(|mut rest| {
        let mut bounds = "";
        loop {
            let (before, after) = rest.split_once('(')?;
            let word = before.split_whitespace().next_back()?;
            if word != "__launch_bounds__" {
                return Some((word, bounds));
            }
            let mut depth = 1;
            let end = after.find(|letter| {
                depth += i32::from(letter == '(') - i32::from(letter == ')');
                depth == 0
            })?;
            (bounds, rest) = (&after[..end], &after[end + 1..]);
        }
    })
}
