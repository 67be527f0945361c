//! The rates, times and ratios of a cluster file.

use std::ops::RangeInclusive;

use shardwright_ir::Error;

use super::{Decimal, prefix_rank};

/// What a number measures, which decides its units and its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    /// Bytes a second.
    Bandwidth,
    /// Operations a second.
    Flops,
    /// A time.
    Seconds,
    /// A time that a user waits.
    Latency,
    /// A share of a nominal rate.
    Efficiency,
    /// The same, where zero means that the hardware cannot do it.
    OptionalEfficiency,
    /// How gradually a rate is reached as the work grows.
    Ramp,
}

impl Quantity {
    /// Reads a value in bytes, FLOPs and seconds. A rate or a time must say its unit.
    pub fn parse(self, text: &str) -> Result<f64, Error> {
        let (number, unit) = Decimal::split(text, self.example())?;
        let unit: String = unit.split_whitespace().collect();
        let scale = match self {
            Self::Bandwidth => bandwidth_unit(&unit),
            Self::Flops => flops_unit(&unit.to_ascii_lowercase()).map(|power| (power, 1.0)),
            Self::Seconds if unit.is_empty() && number.scaled(0) == 0.0 => Some((0, 1.0)),
            Self::Seconds | Self::Latency => time_unit(&unit.to_lowercase()).map(|power| (power, 1.0)),
            Self::Efficiency | Self::OptionalEfficiency if unit == "%" => Some((-2, 1.0)),
            Self::Efficiency | Self::OptionalEfficiency | Self::Ramp => unit.is_empty().then_some((0, 1.0)),
        };
        let Some((power, factor)) = scale else {
            let why = match self {
                _ if unit.is_empty() => "has no unit",
                Self::Bandwidth
                    if unit.to_ascii_lowercase().ends_with("b/s") || unit.to_ascii_lowercase().ends_with("bps") =>
                {
                    "does not say clearly whether it counts bits or bytes"
                }
                _ => "has an unknown unit",
            };
            return Err(Error::new(format!("`{}` {why}", text.trim())).with_help(self.help()));
        };
        self.checked(number.scaled(power) * factor, text.trim())
    }

    /// Refuses a value that no hardware has. The ranges also keep every predicted time finite.
    pub fn check(self, value: f64) -> Result<f64, Error> {
        self.checked(value, &format!("{value:?}"))
    }

    fn checked(self, value: f64, written: &str) -> Result<f64, Error> {
        let (range, in_words) = self.range();
        if range.contains(&value) && (self != Self::OptionalEfficiency || value == 0.0 || value >= 1e-3) {
            // Adding zero turns -0 into 0, which a file can hold.
            return Ok(value + 0.0);
        }
        Err(Error::new(format!("`{written}` is out of range")).with_help(format!("it must be {in_words}")))
    }

    /// A TOML value that parses back to exactly `value`.
    pub fn to_toml(self, value: f64) -> String {
        let (power, unit) = match self {
            Self::Bandwidth => (9, "GB/s"),
            Self::Flops if value >= 1e12 => (12, "TFLOP/s"),
            Self::Flops => (9, "GFLOP/s"),
            Self::Seconds | Self::Latency => (-6, "us"),
            Self::Efficiency | Self::OptionalEfficiency | Self::Ramp => return format!("{value:?}"),
        };
        format!("\"{} {unit}\"", move_point(value, power))
    }

    fn range(self) -> (RangeInclusive<f64>, &'static str) {
        match self {
            Self::Bandwidth => (1e3..=1e18, "from 1 kB/s to 1000 PB/s"),
            Self::Flops => (1e3..=1e21, "from 1 kFLOP/s to 1e6 PFLOP/s"),
            Self::Seconds => (0.0..=10.0, "from 0 to 10 s"),
            Self::Latency => (1e-6..=1e9, "from 1 us to 1e9 s"),
            Self::Efficiency => (1e-3..=1.0, "from 0.001 to 1; 80% is 0.8"),
            Self::OptionalEfficiency => (0.0..=1.0, "from 0.001 to 1, or 0 to turn it off; 80% is 0.8"),
            Self::Ramp => (0.0..=10.0, "from 0 to 10"),
        }
    }

    fn example(self) -> &'static str {
        match self {
            Self::Bandwidth => "3350 GB/s",
            Self::Flops => "989 TFLOP/s",
            Self::Seconds => "2.5 us",
            Self::Latency => "30ms",
            Self::Efficiency | Self::OptionalEfficiency | Self::Ramp => "0.8",
        }
    }

    fn help(self) -> &'static str {
        match self {
            Self::Bandwidth => "write \"50 GB/s\" for bytes or \"400 Gb/s\" for bits",
            Self::Flops => "write it like \"989 TFLOP/s\" or \"80 GFLOP/s\"",
            Self::Seconds => "write it like \"5 us\", in ns, us, ms or s",
            Self::Latency => "write it like 30ms or 2s",
            Self::Efficiency | Self::OptionalEfficiency | Self::Ramp => "write a plain number, such as 0.8",
        }
    }
}

/// A unit's power of ten, and a further power of two.
///
/// Only case tells `GB/s` from `Gb/s`, a factor of eight. So `gb/s` and `GB/S`, where case was not minded, are refused.
fn bandwidth_unit(unit: &str) -> Option<(i32, f64)> {
    let amount = ["/s", "/sec", "ps"].into_iter().find_map(|per_second| unit.strip_suffix(per_second))?;
    let lower = amount.to_ascii_lowercase();
    let spelt = |word: &str| lower.strip_suffix('s').unwrap_or(&lower).strip_suffix(word);
    let (prefix, bytes) = if let Some(prefix) = spelt("bit") {
        (prefix, 0.125)
    } else if let Some(prefix) = spelt("byte").or_else(|| amount.strip_suffix('B')) {
        (prefix, 1.0)
    } else {
        (amount.strip_suffix('b').filter(|prefix| prefix.starts_with(char::is_uppercase))?, 0.125)
    };
    match prefix.strip_suffix('i') {
        Some(prefix) => prefix_rank(prefix).filter(|&rank| rank > 0).map(|rank| (0, bytes * 1024u64.pow(rank) as f64)),
        None => prefix_rank(prefix).map(|rank| (3 * rank as i32, bytes)),
    }
}

fn flops_unit(unit: &str) -> Option<i32> {
    let prefix = ["flop/s", "flops/s", "flops"].into_iter().find_map(|name| unit.strip_suffix(name))?;
    prefix_rank(prefix).map(|rank| 3 * rank as i32)
}

fn time_unit(unit: &str) -> Option<i32> {
    match unit.strip_suffix("sec").or_else(|| unit.strip_suffix('s'))? {
        "" => Some(0),
        "m" => Some(-3),
        // The micro sign and the Greek letter look alike.
        "u" | "\u{b5}" | "\u{3bc}" => Some(-6),
        "n" => Some(-9),
        _ => None,
    }
}

/// `value` over ten to the `power`, in decimal. Moving the point in the text is exact, where dividing would round.
fn move_point(value: f64, power: i32) -> String {
    let text = value.to_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let zeros = "0".repeat(power.unsigned_abs() as usize);
    let digits = format!("{zeros}{whole}{fraction}{zeros}");
    let (whole, fraction) = digits.split_at((zeros.len() + whole.len()).saturating_add_signed(-power as isize));
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    format!("{whole}.{fraction}").trim_end_matches('0').trim_end_matches('.').to_string()
}
