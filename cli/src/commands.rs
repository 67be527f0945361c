//! What each command calls, and what it prints.

use std::process::ExitCode;

use serde_json::{Value, json};
use shardwright::ir::DType;
use shardwright::{AnyPlan, Generation, Model, Options, format_bytes, format_seconds, open_cluster};

use crate::args::Command;
use crate::planning::Planning;
use crate::{Failure, log, partition, print, progress};

pub(crate) fn run(command: Command, json: bool) -> Result<ExitCode, Failure> {
    let show = |value: Value, text: String| print(&if json { format!("{value}\n") } else { text + "\n" });
    match command {
        Command::Plan { output, print_after, sample, mut planning } => {
            let setup = planning.take_setup();
            let (model, options) = sample.open(&planning)?;
            let planned = match setup {
                Some(path) => AnyPlan::saved_setup(&path, &model, &options)?,
                None => AnyPlan::search(&model, &options)?,
            };
            let report = planned.report()?;
            let program = print_after
                .map(|pass| planned.with_its_program("--print-after")?.program_after(pass))
                .transpose()?
                .map(|program| program.to_string());
            if let Some(path) = output {
                planned.save(&path)?;
                log(&format!("wrote {}", path.display()));
            }
            // A deep model's report takes a while to serialize.
            let mut value = if json { json!(report) } else { json!({}) };
            program.iter().for_each(|program| value["program"] = json!(program));
            show(value, program.map_or_else(|| report.to_string(), |program| program.trim_end().to_owned()))?;
            // The process ends next, which frees a deep model's plan sooner than dropping it does.
            std::mem::forget((planned, report));
        }
        Command::Size(size) => {
            let (value, text) = size.run()?;
            show(value, text)?;
        }
        Command::Explain(explain) => {
            let (value, text) = explain.run()?;
            show(value, text)?;
        }
        Command::Export(export) => {
            let (value, text) = export.run()?;
            print(&if json { format!("{value}\n") } else { text })?;
        }
        Command::Verify { tolerance, sample, planning } => {
            let (model, options) = sample.open(&planning)?;
            let compared = if model.is_language_model() { "logits" } else { "outputs" };
            let verified = shardwright::verify(&model, &options, tolerance)?;
            let comparison = format!(
                "{} one rank: the {} differ by at most {:.1e}, with a tolerance of {:.1e}{}",
                if verified.matches { "matches" } else { "DIFFERS from" },
                if verified.plan.training.is_some() { "loss and gradients" } else { compared },
                verified.max_abs_error,
                verified.tolerance,
                if verified.seeded_weights { " (seeded weights)" } else { "" },
            );
            let mut value = json!(verified);
            if !verified.matches {
                log(&format!("error: the plan {comparison}"));
                if verified.plan.layouts.keys().any(|name| name.contains(".experts."))
                    && options.dtype != Some(DType::F32)
                {
                    log("  help: in 16 bits, rounding may send a token to another expert; compare with --dtype f32");
                }
                value["error"] = json!(format!("the plan {comparison}"));
            }
            show(value, format!("{}\n\n{comparison}", verified.plan))?;
            return Ok(ExitCode::from(u8::from(!verified.matches)));
        }
        Command::Generate { prompt, ignore_eos, chat, temperature, seed, planning } => {
            let mut generation = Generation::new(prompt);
            (generation.ignore_eos, generation.chat) = (ignore_eos, chat);
            (generation.temperature, generation.seed) = (temperature, seed);
            generate(&planning, &generation, json)?;
        }
        Command::Run(run) => {
            let (value, text) = run.run()?;
            show(value, text)?;
        }
        Command::Partition(write) => {
            let (value, text) = write.run()?;
            show(value, text)?;
        }
        Command::Train(train) => {
            let (value, text) = train.run()?;
            show(value, text)?;
        }
        Command::Launch(launch) => return launch.run(),
        Command::Relay { arguments } => return crate::launch::relay(&arguments),
        Command::Cost { collective, bytes, cluster } => {
            let cluster = open_cluster(&cluster)?;
            let seconds = cluster.collective_seconds(collective, bytes, cluster.span(0..cluster.devices()));
            let text = format!("{collective} of {} on {cluster}: {}", format_bytes(bytes), format_seconds(seconds));
            show(json!({ "seconds": seconds }), text + " (predicted)")?;
        }
        Command::Calibrate(calibrate) => {
            let (value, text) = calibrate.run()?;
            show(value, text)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn open(planning: &Planning) -> Result<(Model, Options), Failure> {
    partition::refuse(&planning.model)?;
    let mut options = planning.options()?;
    let model = progress::open_model(&planning.model)?;
    options.progress = progress::search();
    Ok((model, options))
}

/// The first prompt's text streams, and the others' follow it.
fn generate(planning: &Planning, generation: &Generation, json: bool) -> Result<(), Failure> {
    let mut written = Ok(());
    let on_text = |prompt: usize, text: &str| {
        if !json && prompt == 0 && written.is_ok() {
            written = print(text);
        }
    };
    let generated = match partition::named(planning)? {
        Some(partition) => partition.generate(&planning.options()?, generation, on_text)?,
        None => {
            let (model, options) = open(planning)?;
            shardwright::generate(&model, &options, generation, on_text)?
        }
    };
    written?;
    if json {
        progress::show_notes(&generated.notes);
        return Ok(print(&format!("{}\n", json!(generated)))?);
    }
    let others = generated.sequences.iter().enumerate().skip(1);
    print(
        &(others.map(|(index, other)| format!("\n\n[prompt {}]\n{}", index + 1, other.text)).collect::<String>()
            + "\n"),
    )?;
    progress::show_notes(&generated.notes);
    let (prefill, decode) =
        (format_seconds(generated.prefill_seconds), format_seconds(generated.decode_seconds_per_token));
    log(&format!(
        "{} tokens on {}: prefill {prefill}, then {decode} a token",
        generated.first.ids.len(),
        generated.plan.cluster
    ));
    Ok(())
}
