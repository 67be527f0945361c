//! Numbers with units, as people type and read them.

mod bytes;
mod quantity;

use shardwright_ir::Error;

pub use bytes::{exact_bytes, parse_capacity};
pub use bytes::{format_bytes, parse_bytes};
pub use quantity::Quantity;

/// Reads a limit on a latency, such as `30ms`. It must say its unit.
pub fn parse_latency(text: &str) -> Result<std::time::Duration, Error> {
    Quantity::Latency.parse(text).map(std::time::Duration::from_secs_f64)
}

/// A time to three digits, in the unit that suits it: `4.21 ms`, `12.0 µs`.
pub fn format_seconds(seconds: f64) -> String {
    if seconds == 0.0 || !seconds.is_finite() {
        return format!("{} s", seconds + 0.0);
    }
    let units = [(1e9, "ns"), (1e6, "µs"), (1e3, "ms")];
    let (scale, unit) = units.into_iter().find(|(scale, _)| seconds.abs() * scale < 999.5).unwrap_or((1.0, "s"));
    format!("{} {unit}", three_digits(seconds * scale))
}

fn three_digits(value: f64) -> String {
    let decimals = [9.995, 99.95].into_iter().filter(|&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

/// A number that is not negative, kept as it was written so that a unit's prefix scales it without rounding.
struct Decimal {
    digits: String,
    exponent: i32,
}

impl Decimal {
    /// Splits `1.5e3 GB/s` into its number and its unit. `example` is a good value, for the help.
    fn split<'a>(text: &'a str, example: &str) -> Result<(Self, &'a str), Error> {
        let text = text.trim();
        let fail = |why: &str| Error::new(format!("`{text}` {why}")).with_help(format!("write it like `{example}`"));
        if text.starts_with(['-', '−']) {
            return Err(fail("is negative"));
        }
        let unsigned = text.strip_prefix('+').unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && !matches!(c, '.' | '_')).unwrap_or(unsigned.len());
        let (digits, mut rest) = (unsigned[..end].replace('_', ""), &unsigned[end..]);
        if digits.parse::<f64>().is_err() {
            return Err(fail("does not start with a number"));
        }
        if rest.starts_with(',') {
            return Err(fail("has a comma, which could mark decimals or thousands"));
        }
        let mut exponent = 0;
        if let Some(tail) = rest.strip_prefix(['e', 'E']) {
            let end = tail.find(|c: char| !c.is_ascii_digit() && !matches!(c, '+' | '-')).unwrap_or(tail.len());
            if end > 0 {
                exponent = tail[..end].parse::<i16>().map_err(|_| fail("has an impossible exponent"))?.into();
                rest = &tail[end..];
            }
        }
        Ok((Self { digits, exponent }, rest.trim()))
    }

    /// The `f64` nearest to this number times ten to the `power`.
    fn scaled(&self, power: i32) -> f64 {
        format!("{}e{}", self.digits, self.exponent + power).parse().unwrap_or(f64::NAN)
    }
}

/// Which power of a thousand (or of 1024) a prefix stands for; none at all is the zeroth.
fn prefix_rank(prefix: &str) -> Option<u32> {
    (0..).zip(["", "k", "m", "g", "t", "p"]).find(|(_, known)| known.eq_ignore_ascii_case(prefix)).map(|(rank, _)| rank)
}
