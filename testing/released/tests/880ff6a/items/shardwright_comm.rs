//! The released items of `shardwright_comm`. `rust_items.py` wrote this file; never edit it.

mod Cluster {
    use crate::{same, type_of};
    fn fields(x: shardwright_comm::Cluster) {
        let shardwright_comm::Cluster { .. } = &x;
    }
    fn cpu(x0: usize, x1: u64) -> Result<shardwright_comm::Cluster, shardwright_ir::Error> {
        <shardwright_comm::Cluster>::cpu(x0, x1)
    }
    fn measured_cpu(
        x0: &shardwright_comm::CpuMeasurements,
    ) -> Result<shardwright_comm::Cluster, shardwright_ir::Error> {
        <shardwright_comm::Cluster>::measured_cpu(x0)
    }
    fn from_toml(x0: &str) -> Result<shardwright_comm::Cluster, shardwright_ir::Error> {
        <shardwright_comm::Cluster>::from_toml(x0)
    }
    fn to_toml<'own>(x0: &'own shardwright_comm::Cluster) -> String {
        <shardwright_comm::Cluster>::to_toml(x0)
    }
    fn preset(x0: &str) -> Result<shardwright_comm::Cluster, shardwright_ir::Error> {
        <shardwright_comm::Cluster>::preset(x0)
    }
    fn with_devices<'own>(
        x0: &'own shardwright_comm::Cluster,
        x1: usize,
    ) -> Result<shardwright_comm::Cluster, shardwright_ir::Error> {
        <shardwright_comm::Cluster>::with_devices(x0, x1)
    }
    fn devices<'own>(x0: &'own shardwright_comm::Cluster) -> usize {
        <shardwright_comm::Cluster>::devices(x0)
    }
    fn devices_per_node<'own>(x0: &'own shardwright_comm::Cluster) -> usize {
        <shardwright_comm::Cluster>::devices_per_node(x0)
    }
    fn memory<'own>(x0: &'own shardwright_comm::Cluster) -> u64 {
        <shardwright_comm::Cluster>::memory(x0)
    }
    fn is_cpu<'own>(x0: &'own shardwright_comm::Cluster) -> bool {
        <shardwright_comm::Cluster>::is_cpu(x0)
    }
    fn collective_seconds<'own>(
        x0: &'own shardwright_comm::Cluster,
        x1: shardwright_ir::Collective,
        x2: u64,
        x3: shardwright_comm::Span,
    ) -> f64 {
        <shardwright_comm::Cluster>::collective_seconds(x0, x1, x2, x3)
    }
    fn kernel_seconds<'own>(x0: &'own shardwright_comm::Cluster, x1: &shardwright_comm::Kernel) -> f64 {
        <shardwright_comm::Cluster>::kernel_seconds(x0, x1)
    }
    fn span<'own>(x0: &'own shardwright_comm::Cluster, x1: impl IntoIterator<Item = usize>) -> shardwright_comm::Span {
        <shardwright_comm::Cluster>::span(x0, x1)
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + PartialEq
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_comm::Cluster>();
    }
}

mod CpuMeasurements {
    use crate::{same, type_of};
    fn fields(x: shardwright_comm::CpuMeasurements) {
        let shardwright_comm::CpuMeasurements {
            ranks,
            memory_per_rank,
            matmul_flops,
            other_flops,
            memory_bandwidth,
            total_memory_bandwidth,
            cache_bandwidth,
            launch_seconds,
            collective_seconds,
            link_bandwidth,
            ..
        } = &x;
        same::<usize>(type_of(ranks));
        same::<u64>(type_of(memory_per_rank));
        same::<f64>(type_of(matmul_flops));
        same::<f64>(type_of(other_flops));
        same::<f64>(type_of(memory_bandwidth));
        same::<f64>(type_of(total_memory_bandwidth));
        same::<f64>(type_of(cache_bandwidth));
        same::<f64>(type_of(launch_seconds));
        same::<f64>(type_of(collective_seconds));
        same::<f64>(type_of(link_bandwidth));
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + Copy
                + std::fmt::Debug
                + Default
                + PartialEq,
        >() {
        }
        has::<shardwright_comm::CpuMeasurements>();
    }
}

mod Hop {
    use crate::{same, type_of};
    fn fields<'a>(x: shardwright_comm::Hop<'a>) {
        let shardwright_comm::Hop { ty, kind, axes, from, to, .. } = &x;
        same::<&'a shardwright_ir::TensorType>(type_of(ty));
        same::<shardwright_ir::Move>(type_of(kind));
        same::<&'a [shardwright_ir::Axis]>(type_of(axes));
        same::<&'a shardwright_ir::Layout>(type_of(from));
        same::<&'a shardwright_ir::Layout>(type_of(to));
    }
    fn new<'a>(
        x0: &'a shardwright_ir::TensorType,
        x1: &'a shardwright_ir::Layout,
        x2: &'a shardwright_ir::Step,
    ) -> shardwright_comm::Hop<'a> {
        <shardwright_comm::Hop<'a>>::new(x0, x1, x2)
    }
    fn bytes<'own, 'a>(x0: &'own shardwright_comm::Hop<'a>, x1: &[usize]) -> u64 {
        <shardwright_comm::Hop<'a>>::bytes(x0, x1)
    }
    fn packs<'own, 'a>(x0: &'own shardwright_comm::Hop<'a>) -> bool {
        <shardwright_comm::Hop<'a>>::packs(x0)
    }
    fn unpacks<'own, 'a>(x0: &'own shardwright_comm::Hop<'a>) -> bool {
        <shardwright_comm::Hop<'a>>::unpacks(x0)
    }
    fn traits0<'a>() {
        fn has<
            'a,
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug,
        >() {
        }
        has::<shardwright_comm::Hop<'a>>();
    }
}

mod Kernel {
    use crate::{same, type_of};
    fn fields(x: shardwright_comm::Kernel) {
        let shardwright_comm::Kernel {
            dtype,
            flops,
            bytes,
            streamed_bytes,
            matmul,
            matrix_units,
            training,
            cpu_flops,
            ..
        } = &x;
        same::<shardwright_ir::DType>(type_of(dtype));
        same::<f64>(type_of(flops));
        same::<f64>(type_of(bytes));
        same::<f64>(type_of(streamed_bytes));
        same::<Option<[u64; 4]>>(type_of(matmul));
        same::<bool>(type_of(matrix_units));
        same::<bool>(type_of(training));
        same::<Option<f64>>(type_of(cpu_flops));
    }
    const fn new(x0: shardwright_ir::DType, x1: f64, x2: f64) -> shardwright_comm::Kernel {
        <shardwright_comm::Kernel>::new(x0, x1, x2)
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + Copy
                + std::fmt::Debug
                + PartialEq,
        >() {
        }
        has::<shardwright_comm::Kernel>();
    }
}

mod Pricer {
    use crate::{same, type_of};
    fn fields<'a>(x: shardwright_comm::Pricer<'a>) {
        let shardwright_comm::Pricer { .. } = &x;
    }
    fn new<'a>(
        x0: &'a shardwright_comm::Cluster,
        x1: &shardwright_ir::Mesh,
        x2: &'a [shardwright_ir::Phase],
    ) -> Result<shardwright_comm::Pricer<'a>, shardwright_ir::Error> {
        <shardwright_comm::Pricer<'a>>::new(x0, x1, x2)
    }
    fn training<'a>(x0: shardwright_comm::Pricer<'a>, x1: bool) -> shardwright_comm::Pricer<'a> {
        <shardwright_comm::Pricer<'a>>::training(x0, x1)
    }
    fn kernel<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>, x1: shardwright_comm::Kernel) -> f64 {
        <shardwright_comm::Pricer<'a>>::kernel(x0, x1)
    }
    fn cluster<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>) -> &'a shardwright_comm::Cluster {
        <shardwright_comm::Pricer<'a>>::cluster(x0)
    }
    fn mesh<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>) -> &'own shardwright_ir::Mesh {
        <shardwright_comm::Pricer<'a>>::mesh(x0)
    }
    fn phases<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>) -> &'a [shardwright_ir::Phase] {
        <shardwright_comm::Pricer<'a>>::phases(x0)
    }
    fn over_phases<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>, x1: impl Fn(&[usize]) -> f64) -> f64 {
        <shardwright_comm::Pricer<'a>>::over_phases(x0, x1)
    }
    fn hop<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>, x1: &shardwright_comm::Hop<'_>) -> f64 {
        <shardwright_comm::Pricer<'a>>::hop(x0, x1)
    }
    fn hop_at<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>, x1: &shardwright_comm::Hop<'_>, x2: &[usize]) -> f64 {
        <shardwright_comm::Pricer<'a>>::hop_at(x0, x1, x2)
    }
    fn hop_among<'own, 'a>(
        x0: &'own shardwright_comm::Pricer<'a>,
        x1: &shardwright_comm::Hop<'_>,
        x2: &[usize],
        x3: f64,
    ) -> f64 {
        <shardwright_comm::Pricer<'a>>::hop_among(x0, x1, x2, x3)
    }
    fn crosses_nodes<'own, 'a>(x0: &'own shardwright_comm::Pricer<'a>, x1: &[shardwright_ir::Axis]) -> bool {
        <shardwright_comm::Pricer<'a>>::crosses_nodes(x0, x1)
    }
    fn traits0<'a>() {
        fn has<'a, X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::fmt::Debug>() {}
        has::<shardwright_comm::Pricer<'a>>();
    }
}

mod Router {
    use crate::{same, type_of};
    fn fields(x: shardwright_comm::Router) {
        let shardwright_comm::Router { .. } = &x;
    }
    fn new(
        x0: &shardwright_ir::TensorType,
        x1: &shardwright_ir::Mesh,
        x2: Vec<shardwright_ir::Layout>,
        x3: impl Fn(&shardwright_comm::Hop<'_>) -> f64,
    ) -> Result<shardwright_comm::Router, shardwright_ir::Error> {
        <shardwright_comm::Router>::new(x0, x1, x2, x3)
    }
    fn layouts<'own>(x0: &'own shardwright_comm::Router) -> &'own [shardwright_ir::Layout] {
        <shardwright_comm::Router>::layouts(x0)
    }
    fn cost<'own>(x0: &'own shardwright_comm::Router, x1: usize, x2: usize) -> f64 {
        <shardwright_comm::Router>::cost(x0, x1, x2)
    }
    fn route<'own>(x0: &'own shardwright_comm::Router, x1: usize, x2: usize) -> Option<shardwright_ir::Route> {
        <shardwright_comm::Router>::route(x0, x1, x2)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::fmt::Debug>() {}
        has::<shardwright_comm::Router>();
    }
}

mod Span {
    use crate::{same, type_of};
    fn fields(x: shardwright_comm::Span) {
        let shardwright_comm::Span { .. } = &x;
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + Copy
                + std::fmt::Debug
                + PartialEq
                + Eq
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_comm::Span>();
    }
}

mod format_bytes {
    use crate::{same, type_of};
    fn format_bytes(x0: u64) -> String {
        shardwright_comm::format_bytes(x0)
    }
}

mod format_seconds {
    use crate::{same, type_of};
    fn format_seconds(x0: f64) -> String {
        shardwright_comm::format_seconds(x0)
    }
}

mod parse_bytes {
    use crate::{same, type_of};
    fn parse_bytes(x0: &str) -> Result<u64, shardwright_ir::Error> {
        shardwright_comm::parse_bytes(x0)
    }
}
