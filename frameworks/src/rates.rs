//! How fast a framework is, beside the rates of the cluster.

use std::sync::LazyLock;

/// The constants of one framework in `fitted.toml`.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Its attention's rate over the cluster's, and that of its elementwise kernels.
    pub attention: f64,
    pub elementwise: f64,
    /// The microseconds that each expert adds to a grouped matmul, for its part-filled last wave.
    pub expert_matmul_us: f64,
    /// An FP8 matmul's rate over a 16-bit one's.
    pub fp8_speedup: f64,
    /// The share of an overlapped collective's time that still holds up compute, since it takes multiprocessors and bandwidth:
    /// for tensor parallelism, and for all others.
    pub tensor_exposed: f64,
    pub other_exposed: f64,
    /// The milliseconds in which the host launches one layer's forward and backward pass, and each expert of a rank in it.
    pub layer_launch_ms: f64,
    pub expert_launch_ms: f64,
}

impl Rates {
    /// Each constant, with its key in the file.
    pub fn by_key(&mut self) -> [(&'static str, &mut f64); 8] {
        [
            ("attention", &mut self.attention),
            ("elementwise", &mut self.elementwise),
            ("expert_matmul_us", &mut self.expert_matmul_us),
            ("fp8_speedup", &mut self.fp8_speedup),
            ("tensor_exposed", &mut self.tensor_exposed),
            ("other_exposed", &mut self.other_exposed),
            ("layer_launch_ms", &mut self.layer_launch_ms),
            ("expert_launch_ms", &mut self.expert_launch_ms),
        ]
    }

    /// A framework that loses nothing.
    pub const IDEAL: Self = Self {
        attention: 1.0,
        elementwise: 1.0,
        expert_matmul_us: 0.0,
        fp8_speedup: 2.0,
        tensor_exposed: 0.0,
        other_exposed: 0.0,
        layer_launch_ms: 0.0,
        expert_launch_ms: 0.0,
    };

    pub(crate) fn fitted(framework: &str) -> Self {
        static FITTED: LazyLock<toml::Table> =
            LazyLock::new(|| include_str!("fitted.toml").parse().expect("the fit writes valid TOML"));
        let mut rates = Self::IDEAL;
        for (key, constant) in rates.by_key() {
            *constant = FITTED[framework][key].as_float().expect("the fit writes every constant as a float");
        }
        rates
    }
}
