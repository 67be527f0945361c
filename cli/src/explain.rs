//! `shardwright explain`.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};
use shardwright::ir::Pattern;
use shardwright::{AnyPlan, Deployment};

use crate::{Failure, log, progress};

#[derive(Args)]
pub(crate) struct Explain {
    /// A file from `shardwright plan -o` or `size -o`
    plan: PathBuf,
    /// Price the alternatives for the modules or weights that match, as in 'model.layers.*.mlp'
    #[arg(long, value_name = "PATTERN")]
    why: Option<Pattern>,
    /// Compare with another plan
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Write a self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Where the plans' model is now, if it has moved
    #[arg(long)]
    model: Option<String>,
}

impl Explain {
    /// The JSON and the text. A question's answer takes the place of the breakdown in the text, and joins it in JSON.
    pub(crate) fn run(&self) -> Result<(Value, String), Failure> {
        // `--html plan.json` is an easy mistake, and would destroy what it explains.
        let real = |path: &PathBuf| path.canonicalize().ok();
        if let Some(page) = self.html.as_ref().and_then(real)
            && self.against.iter().chain([&self.plan]).filter_map(real).any(|plan| plan == page)
        {
            return Err(Failure::bad_input(
                "--html would overwrite a plan\n  help: name a new file, as in report.html",
            ));
        }

        if self.why.is_none() && self.against.is_none() && Deployment::is_in(&self.plan) {
            return self.of_a_deployment();
        }
        let load = |path: &Path| AnyPlan::open(path, self.model.as_deref(), progress::downloads());
        let planned = load(&self.plan)?;
        let other = self.against.as_deref().map(load).transpose()?;
        let explanation = planned.explain()?;
        let (mut value, mut answers) = (json!(explanation), Vec::new());
        if let Some(pattern) = &self.why {
            let why = planned.with_its_program("--why")?.why(pattern)?;
            value["why"] = json!(why);
            answers.push(why.to_string());
        }
        if let Some(other) = &other {
            let comparison = planned.with_its_program("--against")?.against(other.with_its_program("--against")?)?;
            value["against"] = json!(comparison);
            answers.push(comparison.to_string());
        }
        if let Some(path) = &self.html {
            planned.save_html(path)?;
            log(&format!("wrote {}", path.display()));
        }
        Ok((value, if answers.is_empty() { explanation.to_string() } else { answers.join("\n\n") }))
    }

    /// What `size` printed.
    fn of_a_deployment(&self) -> Result<(Value, String), Failure> {
        let deployment = Deployment::open(&self.plan, self.model.as_deref(), progress::downloads())?;
        if let Some(path) = &self.html {
            deployment.save_html(path)?;
            log(&format!("wrote {}", path.display()));
        }
        let report = deployment.report();
        Ok((json!(report), report.to_string()))
    }
}
