//! A plan as one page that needs nothing else: no script, no font, no request.
//!
//! Its size does not grow with ranks or layers: meshes are elided, layers folded and timelines resampled.

mod choices;
mod deployment;
mod layer;
mod memory;
mod mesh;
mod plot;
mod stages;
mod svg;
mod time;

use shardwright_base::Error;
use shardwright_comm::{format_bytes, format_seconds};
use shardwright_planner::{FrameworkPlan, Planned};

pub use self::deployment::html as deployment_html;
use self::svg::escape;
use crate::explain::ledger::Ledger;
use crate::explain::text::share;
use crate::explain::{Explanation, explain_from, setting_of};
use crate::framework;
use crate::summary::answer::{Line, answer};
use crate::summary::stages::timeline;

/// Should a name ever escape its escaping, the browser still runs and fetches nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// The plan as one self-contained HTML page. Its curve of time against memory takes up to a dozen searches.
pub fn html(planned: &Planned) -> Result<String, Error> {
    let ledger = Ledger::new(planned)?;
    let explanation = explain_from(planned, &ledger)?;
    let mesh = card("mesh", "Mesh", mesh::section(planned, &explanation));
    let time = card("time", "Time by kind", time::kinds(&explanation));
    let recipes =
        card("recipes", "Against the recipes", time::recipes(planned.program.mesh().to_string(), &explanation));
    let curve = card("curve", "Step time against memory budget", memory::curve(planned)?);
    let layer = card("layer", "Layouts in a layer", layer::section(planned));
    let memory = match timeline(planned)? {
        Some(timeline) => card("stages", "Stages and their schedule", stages::section(planned, &timeline)),
        None if planned.footprint().is_some() => {
            card("memory", "Memory at the peak", memory::at_the_peak(&explanation))
        }
        None => card("memory", "Memory over the step", memory::section(&ledger, &explanation)?),
    };
    let mut body = card("answer", "The plan", answer_table(answer(planned, &explanation.plan, &planned.parallelism())));
    body += &match &explanation.plan.training {
        // Training is mostly a matter of what fits, so memory comes before layouts.
        Some(training) => {
            let choices = card("choices", "ZeRO and recompute by layer", choices::section(training));
            let traffic = card("traffic", "Collectives by what they carry", time::traffic(&explanation));
            columns("columns even", &time, &choices)
                + &memory
                + &columns("columns", &(recipes + &curve + &traffic + &mesh), &layer)
        }
        None => columns("columns", &(mesh + &time + &recipes + &curve), &layer) + &memory,
    };
    body += &card("collectives", "Collectives and their causes", time::collectives(&explanation));
    body += &card("modules", "Time and memory by module", time::modules(&explanation));
    Ok(page(
        &explanation.plan.model,
        &setting_of(planned),
        &header_tiles(&explanation, !planned.pins.is_empty()),
        &body,
    ))
}

/// The same for a setup of Megatron or torchtitan.
pub fn framework_html(plan: &FrameworkPlan) -> String {
    let explanation = framework::explain(plan);
    let time = card("time", "Time by kind", time::kinds(&explanation));
    let memory = card("memory", "Memory at the peak", memory::at_the_peak(&explanation));
    let mut body = card("answer", "The plan", answer_table(framework::answer(plan, &explanation.plan)));
    body += &columns("columns even", &time, &memory);
    body += &card("recipes", "Against the recipes", time::recipes(plan.priced.setup.mesh_text(), &explanation));
    if plan.priced.setup.pp > 1 {
        let rows = framework::stage_rows(plan).into_iter().map(|row| row.iter().map(|cell| escape(cell)).collect());
        body += &card("stages", "Stages", svg::table("words", &framework::STAGE_HEADER, rows));
    }
    page(&plan.name, &framework::setting_of(plan), &header_tiles(&explanation, false), &body)
}

fn card(id: &str, title: &str, body: String) -> String {
    format!("<section id=\"{id}\">\n<h2>{title}</h2>\n{body}\n</section>\n")
}

fn columns(class: &str, left: &str, right: &str) -> String {
    format!("<div class=\"{class}\">\n<div>\n{left}</div>\n<div>\n{right}</div>\n</div>\n")
}

fn page(model: &str, setting: &str, tiles: &str, body: &str) -> String {
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{name}: Shardwright plan</title>\n<style>\n{style}</style>\n</head>\n<body>\n\
         <header>\n<div><h1>{name}</h1><p>{setting}</p>\
         <p class=\"note\">Times are predictions, not measurements. Bytes are those of the fullest rank.</p>\
         </div>\n\
         {tiles}\n</header>\n{body}</body>\n</html>\n",
        name = escape(model),
        style = include_str!("style.css"),
        setting = escape(setting),
    )
}

fn answer_table(lines: Vec<Line>) -> String {
    let row = |(label, line): Line| format!("<tr><th>{label}</th><td>{}</td></tr>\n", escape(&line));
    format!("<table>\n{}</table>", lines.into_iter().map(row).collect::<String>())
}

fn header_tiles(explanation: &Explanation, has_pins: bool) -> String {
    let plan = &explanation.plan;
    let talking = explanation.collective_seconds();
    let waiting = if explanation.hidden_seconds() > 0.0 { "in exposed collectives" } else { "in collectives" };
    let gap = match 100.0 * (plan.objective / plan.lower_bound - 1.0) {
        // A plan that was edited, or priced by another release, has lost its bound.
        f64::INFINITY => ("unknown".to_owned(), "gap to optimal"),
        gap if gap > 0.0 => {
            let label =
                if plan.bound_for_one_ep { "at most from the best with one ep" } else { "at most from optimal" };
            (format!("{:.2}%", (gap * 100.0).ceil() / 100.0), label)
        }
        _ => ("optimal".to_owned(), if has_pins { "under its pins" } else { "by the search's bound" }),
    };
    tiles([
        (format_seconds(plan.step_seconds), "predicted step".to_owned()),
        (if talking > 0.0 { share(talking, plan.step_seconds) } else { "0%".into() }, waiting.to_owned()),
        (format_bytes(plan.peak_bytes), format!("of {} per rank", format_bytes(plan.budget_bytes))),
        (gap.0, gap.1.to_owned()),
    ])
}

/// Each has a value and its label.
fn tiles(tiles: [(String, String); 4]) -> String {
    let tile =
        |(value, label): (String, String)| format!("<li><strong>{}</strong>{}</li>", escape(&value), escape(&label));
    format!("<ul class=\"tiles\">{}</ul>", tiles.map(tile).concat())
}
