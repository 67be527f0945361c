//! The source of each module, and the kernels that it has.

use super::abi::Field;
use super::common::{BATCH_QUADS, Data, Fold, Teams, Walk};
use super::fault::{Alarm, Fault};
use super::tiling::Cores;
use super::{
    THREADS, Tiling, attention, experts, fused, fusion, likeliest, lookup, matmul, movement, pointwise, reduce,
    rowwise, spatial, training,
};

/// What NVRTC must be told, beside the architecture.
pub const OPTIONS: &[&str] = &["--std=c++17"];

/// Kernels that are compiled together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Module {
    listing: &'static str,
    /// Those for tensor cores are built once for each tiling.
    tiling: Option<Tiling>,
}

/// A kernel that takes an `A`.
pub(super) struct Entry<A> {
    pub(super) module: Module,
    pub(super) name: &'static str,
    argument: std::marker::PhantomData<A>,
}

impl<A> Entry<A> {
    pub(super) fn tiled(self, tiling: Tiling) -> Self {
        Self { module: Module { tiling: Some(tiling), ..self.module }, ..self }
    }
}

struct Listing {
    name: &'static str,
    /// The tensor cores that it is for, if any.
    cores: &'static [Cores],
    files: &'static [&'static str],
    kernels: &'static [Listed],
}

struct Listed {
    name: &'static str,
    declare: fn(&str) -> String,
    define: fn(&mut Vec<String>),
}

macro_rules! modules {
    ($($module:literal $(for $cores:ident)? [$($header:literal),*] { $($kernel:ident: $argument:ty),* })*) => {
        const LISTINGS: &[Listing] = &[$(Listing {
            name: $module,
            cores: &[$(Cores::$cores)?],
            files: &[$(include_str!(concat!("cu/", $header, ".cuh")),)* include_str!(concat!("cu/", $module, ".cu"))],
            kernels: &[$(Listed { name: stringify!($kernel), declare: <$argument>::declare, define: <$argument>::define }),*],
        }),*];

        #[expect(non_upper_case_globals, reason = "they are named as in the kernels' source")]
        pub(super) mod entry {
            use super::*;

            $($(pub(in crate::kernels) const $kernel: Entry<$argument> =
                Entry { module: Module { listing: $module, tiling: None }, name: stringify!($kernel), argument: std::marker::PhantomData };)*)*
        }
    };
}

modules! {
    "attention" ["mask", "tile", "query", "attention"] { attention: attention::Attention }
    "attention_backward" ["mask", "team", "tile", "query", "totals", "attention"] {
        attention_totals: attention::AttentionGradients,
        attention_queries: attention::AttentionGradients,
        attention_keys: attention::AttentionGradients,
        attention_sinks: attention::AttentionGradients
    }
    "combine" [] { combine: pointwise::Combine }
    "decode" ["mask", "team", "query", "parts"] { decode: attention::Decode, merge_parts: attention::Attention }
    "dropout" ["mask"] { dropout: training::Dropout }
    "exact" [] { map_exact: pointwise::Exact }
    "experts" ["team", "tile"] {
        assign_slots: experts::Slots, list_slots: experts::Slots, grouped_product: experts::GroupedProduct,
        grouped_gradient: experts::GroupedGradient, activate: experts::Activate, add_slots: experts::AddSlots
    }
    "fused" for Ampere ["mask", "query", "totals", "mma", "lines", "parts", "weights", "slopes", "panels"] {
        fused_attention: attention::Attention
    }
    "fused_backward" for Ampere ["mask", "query", "totals", "mma", "lines", "parts", "weights", "slopes", "panels"] {
        fused_queries: attention::AttentionGradients, fused_keys: attention::AttentionGradients,
        fused_values: attention::AttentionGradients
    }
    "hopper" for Hopper ["mask", "query", "mma", "lines", "parts", "weights", "wgmma"] {
        hopper_attention: attention::Attention, hopper_decode: attention::Attention
    }
    "hopper_backward" for Hopper ["mask", "query", "totals", "mma", "lines", "parts", "weights", "slopes", "wgmma"] {
        hopper_queries: attention::AttentionGradients, hopper_keys: attention::AttentionGradients
    }
    "likeliest" [] { likeliest: likeliest::Likeliest }
    "lookup" ["bits", "index"] {
        write_ring: lookup::WriteRing, write_rows_twice: fusion::RowWrites,
        gather: lookup::Gather, gather_nd: lookup::GatherNd, write_rows: lookup::WriteRows, add_rows: lookup::AddRows
    }
    "loss" ["index"] { cross_entropy: training::Loss, cross_entropy_backward: training::Loss }
    "movement" ["bits"] {
        copy: movement::Strided, zero: movement::Zero, transpose: movement::Transpose, choose: movement::Choose
    }
    "pointwise" ["term", "batch"] {
        map: pointwise::Map, map_dense: pointwise::Map, map_twice: fusion::Maps, map_rare: pointwise::Map
    }
    "product" ["tile"] { product: matmul::Product }
    "reduce" ["team", "term", "batch"] {
        reduce: reduce::Reduce, reduce_dense: reduce::Reduce, reduce_exact: reduce::Reduce, extreme_backward: reduce::Reduce
    }
    "routing" [] { route: experts::Route }
    "rowwise" ["team"] {
        softmax: rowwise::Softmax, softmax_backward: rowwise::Softmax, normalise: rowwise::Norm,
        normalise_backward: rowwise::NormGradients, rotary: rowwise::Rotary, normalise_sum: fusion::NormOfSum
    }
    "scan" ["team"] { scan: reduce::Scan }
    "spatial" ["tile"] {
        conv: spatial::Conv, conv_direct: spatial::Conv, pool: spatial::Pool, batch_norm: spatial::BatchNorm
    }
    "update" [] { seed: training::Seed, spoil: training::Spoil, update: training::Update }
}

const START: &str = "typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned short u16;
typedef unsigned char u8;
// An argument is read where the driver put it, and no thread copies it.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif";

impl Module {
    /// Every module.
    pub fn all() -> impl Iterator<Item = Self> {
        LISTINGS.iter().flat_map(|listing| {
            let tilings = Tiling::all().filter(|tiling| listing.cores.contains(&tiling.cores)).map(Some);
            let plain = listing.cores.is_empty().then_some(None);
            tilings.chain(plain).map(|tiling| Self { listing: listing.name, tiling })
        })
    }

    /// A word that tells it from the others.
    pub fn name(self) -> String {
        self.tiling.map_or_else(|| self.listing.to_owned(), |tiling| format!("{}_{tiling}", self.listing))
    }

    /// Whether it needs the tensor cores of Ampere or later.
    pub fn uses_tensor_cores(self) -> bool {
        self.tiling.is_some()
    }

    /// Whether a GPU of this architecture, as 90 for `sm_90`, has its instructions.
    pub fn runs_on(self, architecture: u32) -> bool {
        self.tiling.is_none_or(|tiling| tiling.runs_on(architecture))
    }

    /// What it is compiled for on such a GPU. Instructions that later GPUs lack need the suffix `a`.
    pub fn target(self, architecture: u32) -> String {
        let suffix = if self.listing().cores.contains(&Cores::Hopper) { "a" } else { "" };
        format!("sm_{architecture}{suffix}")
    }

    /// The dynamic shared memory of each block of its kernels.
    pub fn shared_bytes(self) -> usize {
        self.tiling.map_or(0, Tiling::shared_bytes)
    }

    /// The threads of each block of its kernels.
    pub fn threads(self) -> usize {
        if self.uses_tensor_cores() { fused::THREADS } else { THREADS }
    }

    fn listing(self) -> &'static Listing {
        LISTINGS.iter().find(|listing| listing.name == self.listing).expect("only a listing makes a module")
    }

    /// The names of its kernels.
    pub fn kernels(self) -> impl Iterator<Item = &'static str> {
        self.listing().kernels.iter().map(|kernel| kernel.name)
    }

    /// Its CUDA C++, which includes no header. It needs [`OPTIONS`] and its [`target`](Self::target).
    pub fn source(self) -> String {
        let Listing { files, kernels, .. } = self.listing();
        let constants = [
            ("THREADS", self.threads()),
            ("TILE", matmul::TILE),
            ("SLAB", attention::SLAB),
            ("DECODED_WIDTH", attention::DECODED_WIDTH),
            ("BATCH_QUADS", BATCH_QUADS),
            ("SQUARE", movement::SQUARE),
        ];
        let mut parts = vec![START.to_owned()];
        parts.extend(constants.map(|(name, value)| format!("#define {name} {value}")));
        if let Some(tiling) = self.tiling {
            parts.push(tiling.definitions());
            attention::AttentionGradients::define(&mut parts);
        }
        let shared = [Data::define, Fold::define, Teams::define, Walk::define, Alarm::define, Fault::define];
        shared.into_iter().chain(kernels.iter().map(|kernel| kernel.define)).for_each(|define| define(&mut parts));
        parts.push(format!("namespace own {{\n{}{}}}", include_str!("cu/common.cuh"), files.concat()));
        parts.extend(kernels.iter().map(|Listed { name, declare, .. }| {
            let argument = declare("argument");
            format!("extern \"C\" __global__ void __launch_bounds__(THREADS) {name}(const IN_PLACE {argument}) {{ own::{name}(argument); }}")
        }));
        parts.join("\n") + "\n"
    }
}
