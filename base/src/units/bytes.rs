//! Sizes in bytes.

use shardwright_ir::Error;

use super::{Decimal, prefix_rank, three_digits};

const BINARY_UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Reads a size: `80GB` is 80 x 10^9 bytes, `80 GiB` and `80g` are 80 x 2^30, and `4096` is that many bytes.
///
/// Case does not matter, and fractions such as `1.5GiB` round to the nearest byte.
///
/// # Errors
/// If it is not a number, is negative, has an unknown unit, or is 2^64 bytes or more.
pub fn parse_bytes(text: &str) -> Result<u64, Error> {
    let (number, unit) = Decimal::split(text, "80 GiB")?;
    let text = text.trim();
    let scale = unit_bytes(&unit.to_ascii_lowercase()).ok_or_else(|| {
        Error::new(format!("`{text}` has an unknown unit of size"))
            .with_help("use B, KiB, MiB, GiB or TiB for powers of 1024, or kB, MB, GB or TB for powers of 1000")
    })?;
    let bytes = match number.digits.parse::<u64>() {
        Ok(whole) if number.exponent == 0 => whole.checked_mul(scale),
        _ => {
            let bytes = number.scaled(0) * scale as f64;
            if scale == 1 && bytes.is_finite() && bytes.fract() != 0.0 {
                return Err(Error::new(format!("`{text}` is not a whole number of bytes"))
                    .with_help("add a unit, as in `1.5 GiB`"));
            }
            (bytes < u64::MAX as f64).then_some(bytes.round() as u64)
        }
    };
    bytes.ok_or_else(|| {
        Error::new(format!("`{text}` is too large")).with_help("a size must be under 16 EiB; check the unit")
    })
}

/// A size to three digits, in powers of 1024: `17.9 GiB`, `512 B`.
pub fn format_bytes(bytes: u64) -> String {
    if bytes < 1024 {
        return format!("{bytes} B");
    }
    let (mut value, mut unit) = (bytes as f64, 0);
    while value >= 1023.5 {
        (value, unit) = (value / 1024.0, unit + 1);
    }
    format!("{} {}", three_digits(value), BINARY_UNITS[unit])
}

/// Reads a device's memory. A bare `80` is surely not bytes, but it could be GB or GiB, so a unit is required.
pub fn parse_capacity(text: &str) -> Result<u64, Error> {
    let help = "write it like \"80 GiB\"";
    if Decimal::split(text, "80 GiB")?.1.is_empty() {
        return Err(Error::new(format!("`{text}` has no unit")).with_help(help));
    }
    match parse_bytes(text)? {
        0 => Err(Error::new("a device needs some memory").with_help(help)),
        bytes => Ok(bytes),
    }
}

/// A size in the largest unit that loses nothing.
pub fn exact_bytes(bytes: u64) -> String {
    let unit = (bytes.trailing_zeros() / 10).min(4);
    format!("{} {}", bytes >> (10 * unit), BINARY_UNITS[unit as usize])
}

fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = if matches!(unit, "byte" | "bytes") { "b" } else { unit };
    if let Some(prefix) = unit.strip_suffix("ib").or_else(|| unit.strip_suffix('i')) {
        return prefix_rank(prefix).filter(|&rank| rank > 0).map(|rank| 1024u64.pow(rank));
    }
    match unit.strip_suffix('b') {
        Some(prefix) => prefix_rank(prefix).map(|rank| 1000u64.pow(rank)),
        None => prefix_rank(unit).map(|rank| 1024u64.pow(rank)),
    }
}
