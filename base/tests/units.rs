//! Sizes and times, as people type and read them.

use shardwright_base::units::{format_bytes, format_seconds, parse_bytes};

#[test]
fn sizes_parse_as_people_type_them() {
    for (texts, bytes) in [
        (&["80GB", "80 gb", "80e9", "8e1 GB", "0.08TB", "80_000_000_000", "+80 GB"][..], 80_000_000_000),
        (&["80 GiB", "80g", "80G", "80Gi", "80gib", " 80\u{a0}GiB\r\n", "80.0 GiB", "81920MiB"], 80 << 30),
        (&["1.5GiB", "1536m"], 3 << 29),
        (&["4096", "4096 B", "4096 bytes", "4k", "4.096 kB"], 4096),
        (&["0", "0 GiB"], 0),
        // Past 2^53, where a float would round.
        (&["18446744073709551615"], u64::MAX),
    ] {
        for text in texts {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }
}

#[test]
fn bad_sizes_say_why() {
    for (texts, why) in [
        (&["-1", "-0.5GiB", "\u{2212}4g"][..], "is negative"),
        (&["", "GiB", "NaN", "inf", "1.2.3g", ".", "½g"], "does not start with a number"),
        (&["18446744073709551616", "16384 PiB", "1e30", "1e400", "1e400 GiB", "16384.0p"], "is too large"),
        (&["1e99999999999", "1e+"], "impossible exponent"),
        (&["1,5 GiB", "1,024"], "has a comma"),
        (&["80 GB/s", "80 gigs", "80 iB", "1 024 MiB", "0x10"], "unknown unit"),
        (&["1.5"], "not a whole number of bytes"),
    ] {
        for text in texts {
            let error = parse_bytes(text).unwrap_err().to_string();
            assert!(error.contains(why) && error.contains("help: "), "{text}: {error}");
        }
    }
}

#[test]
fn sizes_print_to_three_digits() {
    let sizes = [0, 1023, 1024, 10_239, (1 << 20) - 1, 1000 << 20, 19_220_000_000, 141 << 30, u64::MAX];
    let expected = ["0 B", "1023 B", "1.00 KiB", "10.0 KiB", "1.00 MiB", "1000 MiB", "17.9 GiB", "141 GiB", "16.0 EiB"];
    assert_eq!(sizes.map(format_bytes), expected);
}

#[test]
fn times_print_to_three_digits() {
    let times = [0.0, 1.5e-7, 12e-6, 999.7e-6, 4.214e-3, -0.25, 99.96, 7200.0, f64::INFINITY];
    let expected = ["0 s", "150 ns", "12.0 µs", "1.00 ms", "4.21 ms", "-250 ms", "100 s", "7200 s", "inf s"];
    assert_eq!(times.map(format_seconds), expected);
}
