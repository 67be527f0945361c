//! How FP8 matmuls and the experts' grouped ones differ from a plain matmul. One set of constants serves every GPU.

use std::sync::LazyLock;

/// The constants of `fitted-kinds.toml`.
#[derive(Clone, Copy, Debug)]
pub struct KernelKinds {
    /// An FP8 matmul's rate of arithmetic over a 16-bit one's. The datasheets say 2.
    pub fp8_speedup: f64,

    /// A grouped matmul's rate of arithmetic over a plain one's.
    pub grouped_compute: f64,
    /// The rate at which the tokens are sorted, activated and added up, over that of other memory traffic.
    pub grouped_traffic: f64,
    /// The further launches that those take.
    pub grouped_launches: f64,
}

impl KernelKinds {
    /// The fields' names in the file, in their order.
    pub const KEYS: [&'static str; 4] = ["fp8_speedup", "grouped_compute", "grouped_traffic", "grouped_launches"];

    /// From the values of [`KEYS`](Self::KEYS).
    pub fn new(values: [f64; 4]) -> Self {
        let [fp8_speedup, grouped_compute, grouped_traffic, grouped_launches] = values;
        Self { fp8_speedup, grouped_compute, grouped_traffic, grouped_launches }
    }

    /// Those that the library was built with.
    pub fn fitted() -> Self {
        static FITTED: LazyLock<KernelKinds> = LazyLock::new(|| {
            let table: toml::Table = include_str!("fitted-kinds.toml").parse().expect("the fit writes valid TOML");
            KernelKinds::new(KernelKinds::KEYS.map(|key| table[key].as_float().expect("the fit writes floats")))
        });
        *FITTED
    }
}
