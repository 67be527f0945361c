//! Clusters, the time of collectives and kernels, and routes between layouts.
//!
//! ```
//! use shardwright_comm::{Cluster, Kernel, format_seconds, parse_bytes};
//! use shardwright_ir::{Collective, DType};
//!
//! let cluster = Cluster::preset("h100:64")?;
//! let bytes = parse_bytes("1 GiB")?;
//!
//! // Eight ranks of one node talk over NVLink; one rank from each of eight nodes has only its own NIC.
//! let inside = cluster.collective_seconds(Collective::AllReduce, bytes, cluster.span(0..8));
//! let across = cluster.collective_seconds(Collective::AllReduce, bytes, cluster.span((0..64).step_by(8)));
//! assert!(across > 5.0 * inside, "{} against {}", format_seconds(across), format_seconds(inside));
//!
//! // One token through a 4096 x 4096 projection waits for the weight, not for the arithmetic.
//! let mut decode = Kernel::new(DType::Bf16, 2.0 * 4096.0 * 4096.0, 2.0 * 4096.0 * 4098.0);
//! decode.matmul = Some([1, 1, 4096, 4096]);
//! assert!(cluster.kernel_seconds(&decode) > decode.bytes / 3350e9);
//! # Ok::<(), shardwright_ir::Error>(())
//! ```

mod cluster;
mod cost;
mod route;

pub use cluster::{Cluster, CpuMeasurements};
#[doc(hidden)]
pub use cluster::{TrainingRates, usable_gpu_memory};
#[doc(hidden)]
pub use cost::KernelKinds;
pub use cost::{Kernel, Span};
pub use route::{Hop, Pricer, Router};
#[doc(inline)]
pub use shardwright_base::units::{format_bytes, format_seconds, parse_bytes};
