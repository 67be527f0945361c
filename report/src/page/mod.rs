//! A plan as one page that needs nothing else: no script, no font, no request.
//!
//! Its size does not grow with ranks or layers: meshes are elided, layers folded and timelines resampled.

mod choices;
mod layer;
mod memory;
mod mesh;
mod plot;
mod stages;
mod svg;
mod time;

use shardwright_base::Error;
use shardwright_comm::{format_bytes, format_seconds};
use shardwright_planner::Planned;

use self::svg::escape;
use crate::explain::ledger::Ledger;
use crate::explain::text::share;
use crate::explain::{Explanation, explain_from, setting_of};
use crate::summary::answer;
use crate::summary::stages::timeline;

/// Should a name ever escape its escaping, the browser still runs and fetches nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// The plan as one self-contained HTML page. Its curve of time against memory takes up to a dozen searches.
pub fn html(planned: &Planned) -> Result<String, Error> {
    let ledger = Ledger::new(planned)?;
    let explanation = explain_from(planned, &ledger)?;
    let card =
        |id: &str, title: &str, body: String| format!("<section id=\"{id}\">\n<h2>{title}</h2>\n{body}\n</section>\n");
    let columns = |class: &str, left: &str, right: &str| {
        format!("<div class=\"{class}\">\n<div>\n{left}</div>\n<div>\n{right}</div>\n</div>\n")
    };
    let mesh = card("mesh", "Mesh", mesh::section(planned, &explanation));
    let time = card("time", "Time by kind", time::kinds(&explanation));
    let recipes = card("recipes", "Against the recipes", time::recipes(planned, &explanation));
    let curve = card("curve", "Step time against memory budget", memory::curve(planned)?);
    let layer = card("layer", "Layouts in a layer", layer::section(planned));
    let memory = match timeline(planned)? {
        Some(timeline) => card("stages", "Stages and their schedule", stages::section(planned, &timeline)),
        None => card("memory", "Memory over the step", memory::section(&ledger, &explanation)?),
    };
    let mut body = card("answer", "The plan", answer_table(planned, &explanation));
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
    Ok(format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{name}: Shardwright plan</title>\n<style>\n{style}</style>\n</head>\n<body>\n\
         <header>\n<div><h1>{name}</h1><p>{setting}</p>\
         <p class=\"note\">Times are predictions, not measurements. Bytes are those of the fullest rank.</p>\
         </div>\n\
         {tiles}\n</header>\n{body}</body>\n</html>\n",
        name = escape(&planned.task.name),
        style = include_str!("style.css"),
        setting = escape(&setting_of(planned)),
        tiles = header_tiles(planned, &explanation),
    ))
}

fn answer_table(planned: &Planned, explanation: &Explanation) -> String {
    let row = |(label, line): (&str, String)| format!("<tr><th>{label}</th><td>{}</td></tr>\n", escape(&line));
    let rows: String = answer(planned, &explanation.plan).into_iter().map(row).collect();
    format!("<table>\n{rows}</table>")
}

fn header_tiles(planned: &Planned, explanation: &Explanation) -> String {
    let plan = &explanation.plan;
    let talking = explanation.collective_seconds();
    let waiting = if explanation.hidden_seconds() > 0.0 { "in exposed collectives" } else { "in collectives" };
    let gap = match 100.0 * (plan.objective / plan.lower_bound - 1.0) {
        // A plan that was edited, or priced by another release, has lost its bound.
        f64::INFINITY => ("unknown".to_owned(), "gap to optimal"),
        gap if gap > 0.0 => (format!("{:.2}%", (gap * 100.0).ceil() / 100.0), "at most from optimal"),
        _ => ("optimal".to_owned(), if planned.pins.is_empty() { "by the search's bound" } else { "under its pins" }),
    };
    let tiles = [
        (format_seconds(plan.step_seconds), "predicted step".to_owned()),
        (if talking > 0.0 { share(talking, plan.step_seconds) } else { "0%".into() }, waiting.to_owned()),
        (format_bytes(plan.peak_bytes), format!("of {} per rank", format_bytes(planned.task.memory))),
        (gap.0, gap.1.to_owned()),
    ];
    let tile =
        |(value, label): (String, String)| format!("<li><strong>{}</strong>{}</li>", escape(&value), escape(&label));
    format!("<ul class=\"tiles\">{}</ul>", tiles.map(tile).concat())
}
