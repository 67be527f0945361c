//! How fast an inference server is, beside the rates of the cluster.

use std::sync::LazyLock;

/// The constants of `fitted.toml`. All engines share them, but for the scale of their overheads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    /// The further launches of one call of attention.
    pub attention_launches: f64,
    /// Attention's rate of reading the cache, over that of other memory traffic.
    pub cache_rate: f64,
    /// Its rate of arithmetic on an FP8 cache, and on a latent one, over the usual.
    pub fp8_attention: f64,
    pub latent_attention: f64,
    /// The fixed time of an engine's own all-reduce, and the share of NVLink's rate that it reaches.
    pub all_reduce_us: f64,
    pub all_reduce_efficiency: f64,

    /// The share of a lone matmul's rate that a server sustains.
    pub sustained: f64,
    /// The rates of matmuls in FP8 and in NVFP4, over that in 16 bits.
    pub fp8_speedup: f64,
    pub fp4_speedup: f64,
    /// How often a layer's norms and additions read or write a token's hidden state.
    pub hidden_passes: f64,
    /// Tokens that route alike touch as few experts as this share of independent ones would.
    pub independent_routing: f64,

    /// The overheads: a layer's small kernels, a step's scheduling, and each sequence's sampling and streaming.
    pub layer_us: f64,
    pub step_us: f64,
    pub sequence_us: f64,
    /// The engine's multiple of those three.
    pub scale: f64,

    /// The time of a request before it reaches the scheduler.
    pub front_end_ms: f64,
    /// The share of the requests that arrive together with all the others, as at the start of a benchmark.
    pub burst_share: f64,
    /// The multiples of the predicted time to first token between which four fifths of the measured ones lie.
    pub ttft_low: f64,
    pub ttft_high: f64,
}

impl Rates {
    /// Each constant that the engines share, with its key in the file.
    pub fn by_key(&mut self) -> [(&'static str, &mut f64); 18] {
        [
            ("attention_launches", &mut self.attention_launches),
            ("cache_rate", &mut self.cache_rate),
            ("fp8_attention", &mut self.fp8_attention),
            ("latent_attention", &mut self.latent_attention),
            ("all_reduce_us", &mut self.all_reduce_us),
            ("all_reduce_efficiency", &mut self.all_reduce_efficiency),
            ("sustained", &mut self.sustained),
            ("fp8_speedup", &mut self.fp8_speedup),
            ("fp4_speedup", &mut self.fp4_speedup),
            ("hidden_passes", &mut self.hidden_passes),
            ("independent_routing", &mut self.independent_routing),
            ("layer_us", &mut self.layer_us),
            ("step_us", &mut self.step_us),
            ("sequence_us", &mut self.sequence_us),
            ("front_end_ms", &mut self.front_end_ms),
            ("burst_share", &mut self.burst_share),
            ("ttft_low", &mut self.ttft_low),
            ("ttft_high", &mut self.ttft_high),
        ]
    }

    pub(crate) fn fitted(engine: &str) -> Self {
        static FITTED: LazyLock<toml::Table> =
            LazyLock::new(|| include_str!("fitted.toml").parse().expect("the fit writes valid TOML"));
        let float = |value: &toml::Value| value.as_float().expect("the fit writes every constant as a float");
        let mut rates = Self { scale: float(&FITTED["scale"][engine]), ..Self::default() };
        for (key, constant) in rates.by_key() {
            *constant = float(&FITTED[key]);
        }
        rates
    }
}
