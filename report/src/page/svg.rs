//! The few pieces of markup that the page is made of.
//!
//! Invariant: text reaches the page only through [`escape`], and never as part of an attribute.

use std::fmt::Write;

/// Names come from users' models, and must stay text.
pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// At most so many characters. A tooltip has the rest.
pub(super) fn clip(text: &str, most: usize) -> String {
    if text.chars().count() > most { text.chars().take(most - 1).chain(['…']).collect() } else { text.to_owned() }
}

/// A colour of the page. The style sheet gives each hue a strong and a pale shade for light and for dark screens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Colour {
    Grey,
    Hue(usize),
}

impl Colour {
    pub(super) const BLUE: Self = Self::Hue(214);
    pub(super) const TEAL: Self = Self::Hue(172);
    pub(super) const AMBER: Self = Self::Hue(40);
    pub(super) const VIOLET: Self = Self::Hue(268);
    /// Kept for communication.
    pub(super) const RED: Self = Self::Hue(8);

    /// One of a series of colours that differ from their neighbours, and from [`RED`](Self::RED).
    pub(super) fn nth(index: usize) -> Self {
        const FIRST: [usize; 8] = [214, 150, 42, 268, 188, 318, 88, 238];
        Self::Hue(FIRST.get(index).copied().unwrap_or(30 + index * 115 % 301))
    }

    pub(super) fn style(self) -> String {
        match self {
            Self::Grey => "style=\"--h:220;--s:8%\"".to_owned(),
            Self::Hue(hue) => format!("style=\"--h:{hue}\""),
        }
    }
}

pub(super) fn legend(entries: impl IntoIterator<Item = (Colour, String)>, class: &str) -> String {
    let entry = |(colour, text): (Colour, String)| {
        format!("<li><i class=\"{class}\" {}></i>{}</li>", colour.style(), escape(&text))
    };
    format!("<ul class=\"legend\">{}</ul>", entries.into_iter().map(entry).collect::<String>())
}

pub(super) fn note(text: &str) -> String {
    format!("<p class=\"note\">{}</p>", escape(text.trim_end()))
}

/// A table whose cells are markup already.
pub(super) fn table(class: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head: String = header.iter().map(|title| format!("<th>{}</th>", escape(title))).collect();
    let body: String = rows.map(|cells| format!("<tr><td>{}</td></tr>\n", cells.join("</td><td>"))).collect();
    format!("<div class=\"scroll\"><table class=\"{class}\"><tr>{head}</tr>\n{body}</table></div>")
}

/// A bar of parts, each with its colour, its share of the full width and its tooltip.
pub(super) fn bar(parts: impl IntoIterator<Item = (Colour, f64, String)>) -> String {
    let mut total = 0.0;
    let part = |(colour, share, tip): (Colour, f64, String)| {
        total += share;
        let (x, width) = (100.0 * (total - share), 100.0 * share);
        let shape = format!("x=\"{x:.2}%\" width=\"{width:.2}%\" height=\"100%\" {}", colour.style());
        format!("<rect class=\"strong\" {shape}><title>{}</title></rect>", escape(&tip))
    };
    format!("<svg class=\"bar\">{}</svg>", parts.into_iter().filter(|part| part.1 > 0.0).map(part).collect::<String>())
}

/// A drawing under way.
#[derive(Default)]
pub(super) struct Svg(String);

impl Svg {
    pub(super) fn rect(&mut self, class: &str, colour: Colour, [x, y, width, height]: [f64; 4], tip: &str) {
        let shape = format!("x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" {}", colour.style());
        let _ = writeln!(self.0, "<rect class=\"{class}\" {shape}><title>{}</title></rect>", escape(tip));
    }

    pub(super) fn dot(&mut self, class: &str, colour: Colour, (x, y): (f64, f64), tip: &str) {
        let shape = format!("cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"4.5\" {}", colour.style());
        let _ = writeln!(self.0, "<circle class=\"{class}\" {shape}><title>{}</title></circle>", escape(tip));
    }

    pub(super) fn text(&mut self, class: &str, (x, y): (f64, f64), text: &str) {
        let _ = writeln!(self.0, "<text class=\"{class}\" x=\"{x:.1}\" y=\"{y:.1}\">{}</text>", escape(text));
    }

    pub(super) fn line(&mut self, class: &str, colour: Colour, points: impl IntoIterator<Item = (f64, f64)>) {
        let points: Vec<String> = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let _ = writeln!(self.0, "<polyline class=\"{class}\" points=\"{}\" {}/>", points.join(" "), colour.style());
    }

    /// Straight down from `from` as far as `bend`, and from there in a curve to `to`.
    pub(super) fn edge(&mut self, from: (f64, f64), bend: f64, to: (f64, f64)) {
        let ((x, y), (end_x, end_y), middle) = (from, to, f64::midpoint(bend, to.1));
        let path = format!("M{x} {y}V{bend}C{x} {middle} {end_x} {middle} {end_x} {end_y}");
        let _ = writeln!(self.0, "<path class=\"edge\" d=\"{path}\"/>");
    }

    /// The drawing, which shrinks with its column but never grows past its own size.
    pub(super) fn finish(self, width: f64, height: f64) -> String {
        format!("<svg class=\"figure\" viewBox=\"0 0 {width} {height}\" width=\"{width}\">\n{}</svg>", self.0)
    }
}
