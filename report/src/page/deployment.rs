//! The page of a deployment, with its frontier as a plot.

use shardwright_comm::format_seconds;
use shardwright_planner::Deployment;

use super::plot::{self, BOTTOM, RIGHT, Scale, TOP, Unit};
use super::svg::{self, Colour, escape, legend, note};
use super::{answer_table, card, columns, page, tiles};
use crate::deployment::text::{answer, figure, frontier_table, layout, setting};
use crate::deployment::{DeploymentReport, Sizing, report};

/// The deployment as one self-contained HTML page.
pub fn html(deployment: &Deployment) -> String {
    let report = report(deployment);
    let best = &report.best;
    let [low, high] = best.ttft_range_seconds.map(format_seconds);
    let tiles = tiles([
        (best.gpus.to_string(), "GPUs".to_owned()),
        (format_seconds(best.tpot_seconds), "a token".to_owned()),
        (format!("{low} to {high}"), "to the first token".to_owned()),
        (figure(best.tokens_per_second_per_gpu), "output tokens/s/GPU".to_owned()),
    ]);
    let (header, rows) = frontier_table(deployment, &report);
    let rows = rows.into_iter().map(|row| row.iter().map(|cell| escape(cell)).collect());
    let answer = card("answer", "The answer", answer_table(answer(deployment, &report)));
    let plot = card("plot", "Throughput against latency", plot(deployment, &report));
    let body = columns("columns even", &answer, &plot)
        + &card("frontier", "The frontier", svg::table("words", &header, rows))
        + &card("command", "The command", format!("<pre class=\"mono scroll\">{}</pre>", escape(&report.command)));
    page(&report.model, &setting(deployment).replace('\n', "; "), &tiles, &body)
}

fn plot(deployment: &Deployment, report: &DeploymentReport) -> String {
    let most = |value: fn(&Sizing) -> f64| report.frontier.iter().map(value).fold(0.0, f64::max);
    let slowest = most(|sizing| sizing.tpot_seconds);
    let limit = deployment.options.limits().tpot.filter(|&limit| limit < 2.0 * slowest);
    let x = Scale::new(Unit::Seconds, 0.0, 1.08 * slowest.max(limit.unwrap_or(0.0)));
    let y = Scale::new(Unit::Count, 0.0, 1.15 * most(|sizing| sizing.tokens_per_second_per_gpu));
    let at = |sizing: &Sizing| (x.x(sizing.tpot_seconds), y.y(sizing.tokens_per_second_per_gpu));

    let mut svg = plot::start(Some(x), y);
    if let Some(limit) = limit {
        svg.line("limit", Colour::Grey, [(x.x(limit), TOP), (x.x(limit), BOTTOM)]);
        svg.text("faint middle", (x.x(limit), TOP - 8.0), "limit");
    }
    svg.line("curve", Colour::Grey, report.frontier.iter().map(at));
    for (answer, sizing) in deployment.frontier.iter().zip(&report.frontier) {
        let colour = if sizing.disaggregated { Colour::TEAL } else { Colour::BLUE };
        let class = if *answer == deployment.best { "strong ring" } else { "strong" };
        svg.dot(class, colour, at(sizing), &format!("{} GPUs: {}", sizing.gpus, layout(answer)));
    }
    let (left, top) = at(&report.best);
    svg.text("halo end", ((left - 8.0).min(RIGHT), top - 12.0), "the answer");
    plot::finish(svg)
        + &legend([(Colour::BLUE, "one pool".to_owned()), (Colour::TEAL, "two pools".to_owned())], "strong")
        + &note("Output tokens a second on each GPU, against the time for each token.")
}
