//! Installs Shardwright in each way that a user can, and uses it outside the checkout.
//!
//! What is checked is the packaging. So the wheel reuses the build of the tests, and the other ways share one folder of
//! unoptimised builds.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{cargo, python, root, run, target};

fn folder() -> PathBuf {
    target().join("install")
}

fn building(mut command: Command) -> Command {
    command.env("CARGO_TARGET_DIR", folder().join("build")).env("CARGO_INCREMENTAL", "0");
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    command
}

fn fresh(path: PathBuf) -> Result<PathBuf> {
    if path.exists() {
        fs::remove_dir_all(&path)?;
    }
    fs::create_dir_all(&path)?;
    Ok(path)
}

/// Cargo takes a crate from git to be unchanged, even at another commit. It would install what an earlier check has built.
fn forget_our_own_builds() -> Result<()> {
    let Ok(fingerprints) = fs::read_dir(folder().join("build/debug/.fingerprint")) else { return Ok(()) };
    for fingerprint in fingerprints {
        let fingerprint = fingerprint?;
        if fingerprint.file_name().to_string_lossy().starts_with("shardwright") {
            fs::remove_dir_all(fingerprint.path())?;
        }
    }
    Ok(())
}

/// Builds the wheel, and returns it.
pub(crate) fn wheel() -> Result<PathBuf> {
    let (python, wheels) = (python(&["maturin"])?, fresh(folder().join("wheels"))?);
    let mut maturin = Command::new(&python);
    maturin.args("-m maturin build --quiet --profile dev --interpreter".split(' ')).arg(&python);
    run(maturin.arg("--out").arg(&wheels).current_dir(root()))?;
    let wheel = fs::read_dir(&wheels)?.next().context("maturin built no wheel")??.path();
    ensure!(wheel.to_string_lossy().contains("-abi3-"), "{} serves only one Python", wheel.display());
    Ok(wheel)
}

/// Runs a check in a new folder outside the checkout.
fn outside(check: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let outside = fresh(std::env::temp_dir().join(format!("shardwright-install-{}", std::process::id())))?;
    let checked = check(&outside);
    fs::remove_dir_all(&outside)?;
    checked
}

/// Installs the wheel alone.
pub(crate) fn check_wheel(wheel: &Path) -> Result<()> {
    outside(|outside| install_with_pip(wheel.as_os_str(), outside).map(drop))
}

/// Installs in every way.
pub(crate) fn check() -> Result<()> {
    outside(check_in)
}

/// Installs into an environment that has no PyTorch, and returns the tokens that the command generates.
fn install_with_pip(source: &OsStr, outside: &Path) -> Result<Value> {
    let environment = fresh(outside.join("venv"))?;
    run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
    let in_python = |words: &[&str]| {
        let mut command = building(Command::new(environment.join("bin/python")));
        command.args(words).current_dir(outside).env_remove("PYTHONPATH").env("MATURIN_PEP517_ARGS", "--profile dev");
        command
    };
    run(in_python(&["-m", "pip", "install", "--quiet", "--no-cache-dir"]).arg(source))?;
    let script = "import shardwright; assert shardwright.plan('llama-3.1-8b', cluster='h100:2').mesh == {'tp': 2}";
    run(&mut in_python(&["-c", script]))?;
    try_out(&environment, outside)
}

fn check_in(outside: &Path) -> Result<()> {
    forget_our_own_builds()?;
    let (url, mut texts) = (snapshot()?, Vec::new());
    let in_cargo = |words: &str| {
        let mut command = building(cargo(words));
        command.current_dir(outside);
        command
    };
    for (name, source) in [
        ("git", ["--git", &url, "shardwright-cli"].map(PathBuf::from).to_vec()),
        ("path", vec!["--path".into(), root().join("cli")]),
    ] {
        run(in_cargo("install --quiet --locked --debug --root").arg(name).args(source))?;
        texts.push(try_out(&outside.join(name), outside)?);
    }

    texts.push(install_with_pip(format!("git+{url}").as_ref(), outside)?);
    texts.push(install_with_pip(wheel()?.as_os_str(), outside)?);
    ensure!(texts.iter().all(|text| *text == texts[0]), "the installed commands generate different tokens: {texts:?}");

    let own = fresh(outside.join("own/src"))?;
    fs::copy(root().join("examples/src/bin/mlp.rs"), own.join("main.rs"))?;
    // With clap and the lock file, it needs the very crates that the command was just built from.
    let manifest = format!(
        "[package]\nname = \"own\"\nedition = \"2024\"\n\n[dependencies]\nshardwright = {{ git = {url:?} }}\n\
         clap = {{ version = \"4\", features = [\"derive\"] }}\n"
    );
    fs::write(outside.join("own/Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), outside.join("own/Cargo.lock"))?;
    run(&mut in_cargo("run --quiet --manifest-path own/Cargo.toml"))
}

/// A git URL of the checkout as it is now. The same files give the same commit.
fn snapshot() -> Result<String> {
    let repository = fresh(folder().join("shardwright.git"))?;
    for words in [
        "init --quiet --initial-branch main",
        "add --all",
        "commit --quiet --no-verify --no-gpg-sign --message snapshot",
    ] {
        let mut git = Command::new("git");
        git.arg("--git-dir").arg(&repository).arg("--work-tree").arg(root()).args(words.split(' ')).current_dir(root());
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "xtask").env(format!("GIT_{role}_EMAIL"), "xtask@localhost");
            git.env(format!("GIT_{role}_DATE"), "2000-01-01T00:00:00Z");
        }
        run(&mut git)?;
    }
    Ok(format!("file://{}", repository.display()))
}

/// Plans and generates with the command that is installed under `prefix`, and returns the tokens.
fn try_out(prefix: &Path, outside: &Path) -> Result<Value> {
    let json = |words: &str, model: &Path| -> Result<Value> {
        let mut command = Command::new(prefix.join("bin/shardwright"));
        let output =
            command.args(words.split(' ')).arg(model).current_dir(outside).env_remove("PYTHONPATH").output()?;
        ensure!(output.status.success(), "`shardwright {words}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let plan = json("plan --json --cluster h100:8", Path::new("llama-3.1-8b"))?;
    ensure!(plan["placements"]["model.layers.0.mlp.up_proj.weight"][0] == "S0", "an unlikely plan: {plan}");
    let words = "generate --json --prompt shards --ranks 2 --max-new-tokens 8 --ignore-eos";
    let ids = json(words, &root().join("models/tests/fixtures/llama3"))?["ids"].take();
    ensure!(ids.as_array().is_some_and(|ids| ids.len() == 8), "8 tokens were asked for, and these came: {ids}");
    println!("{} plans and generates", prefix.join("bin/shardwright").display());
    Ok(ids)
}
