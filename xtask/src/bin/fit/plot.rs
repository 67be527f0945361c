//! The plot of predicted against measured times: a panel for each class of rows.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::rows::Class;
use crate::score::{Point, Score};

const FONT: &str = "sans-serif";

/// Each preset's legend and colour, from Okabe and Ito's palette for colour-blind readers.
const SERIES: [(&str, &str, RGBColor); 5] = [
    ("a100-80g", "A100", RGBColor(230, 159, 0)),
    ("h100", "H100", RGBColor(0, 114, 178)),
    ("h200", "H200", RGBColor(0, 158, 115)),
    ("b200", "B200", RGBColor(204, 121, 167)),
    ("pcie", "RTX PRO 6000", RGBColor(213, 94, 0)),
];

pub(crate) fn svg(points: &[Point], scores: &[Score]) -> Result<String> {
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (920, 880)).into_drawing_area();
        page.fill(&WHITE)?;
        let title = "Predicted against measured time, on the rows left out of the fit (grey lines: ±30%)";
        let body = page.margin(12, 0, 0, 0).titled(title, (FONT, 21))?;
        for (area, score) in body.split_evenly((2, Class::ALL.len() / 2)).iter().zip(scores) {
            let members: Vec<&Point> = points.iter().filter(|point| point.row.class == score.class).collect();
            panel(area, &members, score)?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn panel(area: &DrawingArea<SVGBackend<'_>, Shift>, points: &[&Point], score: &Score) -> Result<()> {
    // In microseconds, whose decades are whole numbers.
    let place = |point: &Point| (point.row.seconds * 1e6, point.predicted * 1e6);
    let times = || points.iter().flat_map(|point| <[f64; 2]>::from(place(point)));
    let (low, high) = (times().fold(f64::INFINITY, f64::min) / 2.0, times().fold(0.0, f64::max) * 2.0);

    let area = area.margin(14, 0, 0, 0).titled(score.class.name(), (FONT, 20))?;
    let caption =
        format!("{} rows; error: median {:.1}%, 90th percentile {:.1}%", score.rows, score.median, score.ninetieth);
    let mut chart = ChartBuilder::on(&area)
        .caption(caption, (FONT, 16))
        .margin(8)
        .margin_right(24)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d((low..high).log_scale(), (low..high).log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .label_style((FONT, 15))
        .x_label_formatter(&decade)
        .y_label_formatter(&decade)
        .x_desc("measured")
        .y_desc("predicted")
        .draw()?;
    for (ratio, shade) in [(0.7_f64, 0.25), (1.0, 0.7), (1.3, 0.25)] {
        let ends = [low.max(low / ratio), high.min(high / ratio)];
        chart.draw_series([PathElement::new(ends.map(|x| (x, x * ratio)), BLACK.mix(shade))])?;
    }
    for (preset, name, colour) in SERIES {
        let members = || points.iter().filter(|point| point.row.system.preset == preset);
        if members().next().is_some() {
            chart
                .draw_series(members().map(|point| Circle::new(place(point), 3, colour.mix(0.7).filled())))?
                .label(name)
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, colour.filled()));
        }
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15)).draw()?;
    Ok(())
}

fn decade(micros: &f64) -> String {
    match micros.round() {
        micros if micros < 1e3 => format!("{micros} µs"),
        micros if micros < 1e6 => format!("{} ms", micros / 1e3),
        micros => format!("{} s", micros / 1e6),
    }
}
