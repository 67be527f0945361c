//! The released items of `shardwright`. `rust_items.py` wrote this file; never edit it.

mod Alternative {
    use crate::{same, type_of};
    fn fields(x: shardwright::Alternative) {
        let shardwright::Alternative { placements, chosen, layouts, step_seconds, peak_bytes, ruled_out, .. } = &x;
        same::<Vec<String>>(type_of(placements));
        same::<bool>(type_of(chosen));
        same::<std::collections::BTreeMap<String, usize>>(type_of(layouts));
        same::<Option<f64>>(type_of(step_seconds));
        same::<Option<u64>>(type_of(peak_bytes));
        same::<Option<shardwright::Obstacle>>(type_of(ruled_out));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Alternative>();
    }
}

mod AxisReport {
    use crate::{same, type_of};
    fn fields(x: shardwright::AxisReport) {
        let shardwright::AxisReport { name, size, .. } = &x;
        same::<String>(type_of(name));
        same::<usize>(type_of(size));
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
                + Eq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::AxisReport>();
    }
}

mod Backend {
    use crate::{same, type_of};
    fn variants(x: shardwright::Backend) {
        match &x {
            shardwright::Backend::Mpi => {}
            shardwright::Backend::Nccl => {}
            _ => {}
        }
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
                + PartialEq
                + Eq
                + std::str::FromStr<Err = shardwright::Error>,
        >() {
        }
        has::<shardwright::Backend>();
    }
}

mod Change {
    use crate::{same, type_of};
    fn fields<T>(x: shardwright::Change<T>) {
        let shardwright::Change { name, this, other, .. } = &x;
        same::<String>(type_of(name));
        same::<T>(type_of(this));
        same::<T>(type_of(other));
    }
    fn traits0() {
        type T = u64;
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + Default
                + PartialEq
                + Eq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Change<T>>();
    }
}

mod CollectiveCause {
    use crate::{same, type_of};
    fn fields(x: shardwright::CollectiveCause) {
        let shardwright::CollectiveCause {
            kind,
            axes,
            part,
            carries,
            count,
            step_count,
            bytes,
            seconds,
            hidden_seconds,
            producer,
            has,
            consumers,
            needs,
            route,
            ..
        } = &x;
        same::<&'static str>(type_of(kind));
        same::<Vec<String>>(type_of(axes));
        same::<&'static str>(type_of(part));
        same::<&'static str>(type_of(carries));
        same::<usize>(type_of(count));
        same::<usize>(type_of(step_count));
        same::<u64>(type_of(bytes));
        same::<f64>(type_of(seconds));
        same::<f64>(type_of(hidden_seconds));
        same::<String>(type_of(producer));
        same::<String>(type_of(has));
        same::<Vec<String>>(type_of(consumers));
        same::<String>(type_of(needs));
        same::<Vec<String>>(type_of(route));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::CollectiveCause>();
    }
}

mod Comparison {
    use crate::{same, type_of};
    fn fields(x: shardwright::Comparison) {
        let shardwright::Comparison {
            settings,
            same_work,
            training,
            seconds,
            hidden_seconds,
            time_by_kind,
            time_by_module,
            bytes,
            layouts,
            ..
        } = &x;
        same::<shardwright::Change<String>>(type_of(settings));
        same::<bool>(type_of(same_work));
        same::<Vec<shardwright::Change<String>>>(type_of(training));
        same::<Vec<shardwright::Change<f64>>>(type_of(seconds));
        same::<shardwright::Change<f64>>(type_of(hidden_seconds));
        same::<Vec<shardwright::Change<f64>>>(type_of(time_by_kind));
        same::<Vec<shardwright::Change<f64>>>(type_of(time_by_module));
        same::<Vec<shardwright::Change<u64>>>(type_of(bytes));
        same::<Vec<shardwright::Change<String>>>(type_of(layouts));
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
                + serde::Serialize
                + std::fmt::Display,
        >() {
        }
        has::<shardwright::Comparison>();
    }
}

mod Decision {
    use crate::{same, type_of};
    fn fields(x: shardwright::Decision) {
        let shardwright::Decision { name, shape, layouts, alternatives, .. } = &x;
        same::<String>(type_of(name));
        same::<String>(type_of(shape));
        same::<std::collections::BTreeMap<String, usize>>(type_of(layouts));
        same::<Vec<shardwright::Alternative>>(type_of(alternatives));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Decision>();
    }
}

mod Device {
    use crate::{same, type_of};
    fn variants(x: shardwright::Device) {
        match &x {
            shardwright::Device::Cpu => {}
            shardwright::Device::Cuda => {}
            _ => {}
        }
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
                + PartialEq
                + Eq
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright::Error>,
        >() {
        }
        has::<shardwright::Device>();
    }
}

mod Error {
    use crate::{same, type_of};
    fn fields(x: shardwright::Error) {
        let shardwright::Error { .. } = &x;
    }
    fn kind<'own>(x0: &'own shardwright::Error) -> shardwright::ErrorKind {
        <shardwright::Error>::kind(x0)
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
                + Eq
                + std::error::Error
                + std::fmt::Display
                + From<shardwright_ir::Error>
                + From<shardwright_models::Error>
                + From<shardwright_exec::Error>
                + From<shardwright_search::SearchError>,
        >() {
        }
        has::<shardwright::Error>();
    }
}

mod ErrorKind {
    use crate::{same, type_of};
    fn variants(x: shardwright::ErrorKind) {
        match &x {
            shardwright::ErrorKind::BadInput => {}
            shardwright::ErrorKind::NoFit => {}
            shardwright::ErrorKind::Failed => {}
            _ => {}
        }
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
                + Eq,
        >() {
        }
        has::<shardwright::ErrorKind>();
    }
}

mod Explanation {
    use crate::{same, type_of};
    fn fields(x: shardwright::Explanation) {
        let shardwright::Explanation { plan, parts, time_by_kind, memory_by_kind, modules, collectives, .. } = &x;
        same::<shardwright::Report>(type_of(plan));
        same::<Vec<&'static str>>(type_of(parts));
        same::<Vec<shardwright::KindTime>>(type_of(time_by_kind));
        same::<Vec<shardwright::KindMemory>>(type_of(memory_by_kind));
        same::<Vec<shardwright::ModuleCost>>(type_of(modules));
        same::<Vec<shardwright::CollectiveCause>>(type_of(collectives));
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + std::fmt::Display
                + Clone
                + std::fmt::Debug
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Explanation>();
    }
}

mod Framework {
    use crate::{same, type_of};
    fn variants(x: shardwright::Framework) {
        match &x {
            shardwright::Framework::Torch => {}
            shardwright::Framework::Transformers => {}
            shardwright::Framework::Jax => {}
            _ => {}
        }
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
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright::Error>,
        >() {
        }
        has::<shardwright::Framework>();
    }
}

mod Generated {
    use crate::{same, type_of};
    fn fields(x: shardwright::Generated) {
        let shardwright::Generated { first, sequences, prefill_seconds, decode_seconds_per_token, plan, .. } = &x;
        same::<shardwright::Sequence>(type_of(first));
        same::<Vec<shardwright::Sequence>>(type_of(sequences));
        same::<f64>(type_of(prefill_seconds));
        same::<f64>(type_of(decode_seconds_per_token));
        same::<shardwright::Report>(type_of(plan));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Generated>();
    }
}

mod Generation {
    use crate::{same, type_of};
    fn fields(x: shardwright::Generation) {
        let shardwright::Generation { prompts, ignore_eos, chat, temperature, seed, .. } = &x;
        same::<Vec<String>>(type_of(prompts));
        same::<bool>(type_of(ignore_eos));
        same::<bool>(type_of(chat));
        same::<f32>(type_of(temperature));
        same::<u64>(type_of(seed));
    }
    fn new(x0: impl IntoIterator<Item = impl Into<String>>) -> shardwright::Generation {
        <shardwright::Generation>::new(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright::Generation>();
    }
}

mod Generator {
    use crate::{same, type_of};
    fn fields(x: shardwright::Generator) {
        let shardwright::Generator { .. } = &x;
    }
    fn new(
        x0: &shardwright::Planned,
        x1: &(dyn shardwright_ir::Weights),
    ) -> Result<shardwright::Generator, shardwright::Error> {
        <shardwright::Generator>::new(x0, x1)
    }
    fn prefill<'own>(x0: &'own mut shardwright::Generator, x1: &[Vec<u32>]) -> Result<&'own [f32], shardwright::Error> {
        <shardwright::Generator>::prefill(x0, x1)
    }
    fn decode<'own>(x0: &'own mut shardwright::Generator, x1: &[u32]) -> Result<&'own [f32], shardwright::Error> {
        <shardwright::Generator>::decode(x0, x1)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::fmt::Debug>() {}
        has::<shardwright::Generator>();
    }
}

mod HintReport {
    use crate::{same, type_of};
    fn fields(x: shardwright::HintReport) {
        let shardwright::HintReport { hint, matches, notes, .. } = &x;
        same::<String>(type_of(hint));
        same::<Vec<String>>(type_of(matches));
        same::<Vec<String>>(type_of(notes));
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
                + Eq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::HintReport>();
    }
}

mod Hints {
    use crate::{same, type_of};
    fn fields(x: shardwright::Hints) {
        let shardwright::Hints { .. } = &x;
    }
    fn parallelize_module<'own>(
        x0: &'own mut shardwright::Hints,
        x1: &str,
        x2: impl std::fmt::Display,
    ) -> &'own mut shardwright::Hints {
        <shardwright::Hints>::parallelize_module(x0, x1, x2)
    }
    fn mark_sharding<'own>(x0: &'own mut shardwright::Hints, x1: &str, x2: &str) -> &'own mut shardwright::Hints {
        <shardwright::Hints>::mark_sharding(x0, x1, x2)
    }
    fn add_file<'own>(
        x0: &'own mut shardwright::Hints,
        x1: &std::path::Path,
    ) -> Result<&'own mut shardwright::Hints, shardwright::Error> {
        <shardwright::Hints>::add_file(x0, x1)
    }
    fn is_empty<'own>(x0: &'own shardwright::Hints) -> bool {
        <shardwright::Hints>::is_empty(x0)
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
                + Default,
        >() {
        }
        has::<shardwright::Hints>();
    }
}

mod KindMemory {
    use crate::{same, type_of};
    fn fields(x: shardwright::KindMemory) {
        let shardwright::KindMemory { kind, bytes, .. } = &x;
        same::<&'static str>(type_of(kind));
        same::<u64>(type_of(bytes));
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
                + Eq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::KindMemory>();
    }
}

mod KindTime {
    use crate::{same, type_of};
    fn fields(x: shardwright::KindTime) {
        let shardwright::KindTime { kind, collective, seconds, hidden_seconds, phase_seconds, part_seconds, .. } = &x;
        same::<String>(type_of(kind));
        same::<bool>(type_of(collective));
        same::<f64>(type_of(seconds));
        same::<f64>(type_of(hidden_seconds));
        same::<Vec<f64>>(type_of(phase_seconds));
        same::<Vec<f64>>(type_of(part_seconds));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::KindTime>();
    }
}

mod Launch {
    use crate::{same, type_of};
    fn fields(x: shardwright::Launch) {
        let shardwright::Launch { ranks, command, backend, hosts, plain_stdout, relay, .. } = &x;
        same::<usize>(type_of(ranks));
        same::<Vec<std::ffi::OsString>>(type_of(command));
        same::<shardwright::Backend>(type_of(backend));
        same::<Vec<String>>(type_of(hosts));
        same::<bool>(type_of(plain_stdout));
        same::<Vec<std::ffi::OsString>>(type_of(relay));
    }
    fn new(x0: usize, x1: impl IntoIterator<Item = impl Into<std::ffi::OsString>>) -> shardwright::Launch {
        <shardwright::Launch>::new(x0, x1)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright::Launch>();
    }
}

mod LoadedRank {
    use crate::{same, type_of};
    fn fields(x: shardwright::LoadedRank) {
        let shardwright::LoadedRank { .. } = &x;
    }
    fn rank<'own>(x0: &'own shardwright::LoadedRank) -> usize {
        <shardwright::LoadedRank>::rank(x0)
    }
    fn device<'own>(x0: &'own shardwright::LoadedRank) -> shardwright::Device {
        <shardwright::LoadedRank>::device(x0)
    }
    fn partition<'own>(x0: &'own shardwright::LoadedRank) -> &'own shardwright::Partition {
        <shardwright::LoadedRank>::partition(x0)
    }
    fn weight_names<'own>(x0: &'own shardwright::LoadedRank) -> Vec<&'own str> {
        <shardwright::LoadedRank>::weight_names(x0)
    }
    fn weight_bytes<'own>(x0: &'own shardwright::LoadedRank) -> u64 {
        <shardwright::LoadedRank>::weight_bytes(x0)
    }
    fn shard<'own>(
        x0: &'own shardwright::LoadedRank,
        x1: &str,
    ) -> Result<(&'own shardwright_ir::Shard, shardwright_ir::Tensor), shardwright::Error> {
        <shardwright::LoadedRank>::shard(x0, x1)
    }
    fn runner<'own>(x0: &'own shardwright::LoadedRank) -> Result<shardwright::Runner, shardwright::Error> {
        <shardwright::LoadedRank>::runner(x0)
    }
    fn generator<'own>(x0: &'own shardwright::LoadedRank) -> Result<shardwright::Generator, shardwright::Error> {
        <shardwright::LoadedRank>::generator(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::fmt::Debug>() {}
        has::<shardwright::LoadedRank>();
    }
}

mod ModuleCost {
    use crate::{same, type_of};
    fn fields(x: shardwright::ModuleCost) {
        let shardwright::ModuleCost {
            path,
            compute_seconds,
            collective_seconds,
            hidden_seconds,
            parameter_bytes,
            cache_bytes,
            gradient_bytes,
            optimizer_bytes,
            transient_bytes,
            ..
        } = &x;
        same::<String>(type_of(path));
        same::<f64>(type_of(compute_seconds));
        same::<f64>(type_of(collective_seconds));
        same::<f64>(type_of(hidden_seconds));
        same::<u64>(type_of(parameter_bytes));
        same::<u64>(type_of(cache_bytes));
        same::<u64>(type_of(gradient_bytes));
        same::<u64>(type_of(optimizer_bytes));
        same::<u64>(type_of(transient_bytes));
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
                + Default
                + PartialEq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::ModuleCost>();
    }
}

mod Obstacle {
    use crate::{same, type_of};
    fn variants(x: shardwright::Obstacle) {
        match &x {
            shardwright::Obstacle::Pin => {}
            shardwright::Obstacle::Memory { needs, budget } => {
                same::<u64>(type_of(needs));
                same::<u64>(type_of(budget));
            }
            shardwright::Obstacle::ParamMemory { needs, budget } => {
                same::<u64>(type_of(needs));
                same::<u64>(type_of(budget));
            }
            _ => {}
        }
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Obstacle>();
    }
}

mod Options {
    use crate::{same, type_of};
    fn fields(x: shardwright::Options) {
        let shardwright::Options {
            ranks,
            device,
            cluster,
            mesh,
            batch,
            seq,
            max_new_tokens,
            dims,
            inputs,
            dtype,
            memory,
            param_memory,
            train,
            recipe,
            hints,
            time_limit,
            target,
            plan,
            threads,
            progress,
            interrupt,
            ..
        } = &x;
        same::<Option<usize>>(type_of(ranks));
        same::<Option<shardwright::Device>>(type_of(device));
        same::<Option<shardwright_comm::Cluster>>(type_of(cluster));
        same::<Option<shardwright_ir::Mesh>>(type_of(mesh));
        same::<Option<usize>>(type_of(batch));
        same::<Option<usize>>(type_of(seq));
        same::<Option<usize>>(type_of(max_new_tokens));
        same::<std::collections::BTreeMap<String, usize>>(type_of(dims));
        same::<Option<shardwright::Tensors>>(type_of(inputs));
        same::<Option<shardwright_ir::DType>>(type_of(dtype));
        same::<Option<u64>>(type_of(memory));
        same::<Option<u64>>(type_of(param_memory));
        same::<Option<shardwright::TrainOptions>>(type_of(train));
        same::<Option<shardwright_models::Recipe>>(type_of(recipe));
        same::<shardwright::Hints>(type_of(hints));
        same::<Option<std::time::Duration>>(type_of(time_limit));
        same::<shardwright::Target>(type_of(target));
        same::<Option<shardwright::PlanFile>>(type_of(plan));
        same::<Option<usize>>(type_of(threads));
        same::<shardwright::SearchProgress>(type_of(progress));
        same::<Option<std::sync::Arc<std::sync::atomic::AtomicBool>>>(type_of(interrupt));
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + Clone + std::fmt::Debug + Default>() {}
        has::<shardwright::Options>();
    }
}

mod Partition {
    use crate::{same, type_of};
    fn fields(x: shardwright::Partition) {
        let shardwright::Partition { .. } = &x;
    }
    fn is_at(x0: &std::path::Path) -> bool {
        <shardwright::Partition>::is_at(x0)
    }
    fn open(x0: &std::path::Path) -> Result<shardwright::Partition, shardwright::Error> {
        <shardwright::Partition>::open(x0)
    }
    fn ranks<'own>(x0: &'own shardwright::Partition) -> usize {
        <shardwright::Partition>::ranks(x0)
    }
    fn planned<'own>(x0: &'own shardwright::Partition) -> &'own shardwright::Planned {
        <shardwright::Partition>::planned(x0)
    }
    fn weights<'own>(
        x0: &'own shardwright::Partition,
    ) -> Result<impl shardwright_ir::Weights + use<>, shardwright::Error> {
        <shardwright::Partition>::weights(x0)
    }
    fn runner<'own>(x0: &'own shardwright::Partition) -> Result<shardwright::Runner, shardwright::Error> {
        <shardwright::Partition>::runner(x0)
    }
    fn generator<'own>(x0: &'own shardwright::Partition) -> Result<shardwright::Generator, shardwright::Error> {
        <shardwright::Partition>::generator(x0)
    }
    fn run<'own>(
        x0: &'own shardwright::Partition,
        x1: &shardwright::Options,
        x2: &shardwright::Tensors,
    ) -> Result<shardwright::Ran, shardwright::Error> {
        <shardwright::Partition>::run(x0, x1, x2)
    }
    fn generate<'own>(
        x0: &'own shardwright::Partition,
        x1: &shardwright::Options,
        x2: &shardwright::Generation,
        x3: impl FnMut(usize, &str),
    ) -> Result<shardwright::Generated, shardwright::Error> {
        <shardwright::Partition>::generate(x0, x1, x2, x3)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright::Partition>();
    }
}

mod Partitioned {
    use crate::{same, type_of};
    fn fields(x: shardwright::Partitioned) {
        let shardwright::Partitioned { files, run_tokens, plan, .. } = &x;
        same::<std::collections::BTreeMap<String, u64>>(type_of(files));
        same::<Option<usize>>(type_of(run_tokens));
        same::<shardwright::Report>(type_of(plan));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Partitioned>();
    }
}

mod PhaseReport {
    use crate::{same, type_of};
    fn fields(x: shardwright::PhaseReport) {
        let shardwright::PhaseReport { name, repeats, seconds, collective_seconds, .. } = &x;
        same::<String>(type_of(name));
        same::<usize>(type_of(repeats));
        same::<f64>(type_of(seconds));
        same::<f64>(type_of(collective_seconds));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::PhaseReport>();
    }
}

mod PlanFile {
    use crate::{same, type_of};
    fn fields(x: shardwright::PlanFile) {
        let shardwright::PlanFile { .. } = &x;
    }
    fn load<'own>(
        x0: &'own shardwright::PlanFile,
        x1: Option<&str>,
        x2: shardwright_models::Progress,
    ) -> Result<shardwright::Planned, shardwright::Error> {
        <shardwright::PlanFile>::load(x0, x1, x2)
    }
    fn open(x0: &std::path::Path) -> Result<shardwright::PlanFile, shardwright::Error> {
        <shardwright::PlanFile>::open(x0)
    }
    fn from_json(x0: &str) -> Result<shardwright::PlanFile, shardwright::Error> {
        <shardwright::PlanFile>::from_json(x0)
    }
    fn to_json<'own>(x0: &'own shardwright::PlanFile) -> String {
        <shardwright::PlanFile>::to_json(x0)
    }
    fn save<'own>(x0: &'own shardwright::PlanFile, x1: &std::path::Path) -> Result<(), shardwright::Error> {
        <shardwright::PlanFile>::save(x0, x1)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright::PlanFile>();
    }
}

mod Planned {
    use crate::{same, type_of};
    fn fields(x: shardwright::Planned) {
        let shardwright::Planned { .. } = &x;
    }
    fn against<'own>(
        x0: &'own shardwright::Planned,
        x1: &shardwright::Planned,
    ) -> Result<shardwright::Comparison, shardwright::Error> {
        <shardwright::Planned>::against(x0, x1)
    }
    fn html<'own>(x0: &'own shardwright::Planned) -> Result<String, shardwright::Error> {
        <shardwright::Planned>::html(x0)
    }
    fn save_html<'own>(x0: &'own shardwright::Planned, x1: &std::path::Path) -> Result<(), shardwright::Error> {
        <shardwright::Planned>::save_html(x0, x1)
    }
    fn why<'own>(
        x0: &'own shardwright::Planned,
        x1: &shardwright_ir::Pattern,
    ) -> Result<shardwright::Why, shardwright::Error> {
        <shardwright::Planned>::why(x0, x1)
    }
    fn explain<'own>(x0: &'own shardwright::Planned) -> Result<shardwright::Explanation, shardwright::Error> {
        <shardwright::Planned>::explain(x0)
    }
    fn export<'own>(x0: &'own shardwright::Planned, x1: shardwright::Framework) -> Result<String, shardwright::Error> {
        <shardwright::Planned>::export(x0, x1)
    }
    fn save_export<'own>(
        x0: &'own shardwright::Planned,
        x1: shardwright::Framework,
        x2: &std::path::Path,
    ) -> Result<(), shardwright::Error> {
        <shardwright::Planned>::save_export(x0, x1, x2)
    }
    fn partition<'own>(
        x0: &'own shardwright::Planned,
        x1: &(dyn shardwright_ir::Weights),
        x2: &std::path::Path,
    ) -> Result<shardwright::Partitioned, shardwright::Error> {
        <shardwright::Planned>::partition(x0, x1, x2)
    }
    fn to_file<'own>(x0: &'own shardwright::Planned) -> shardwright::PlanFile {
        <shardwright::Planned>::to_file(x0)
    }
    fn graph<'own>(x0: &'own shardwright::Planned) -> &'own shardwright_ir::Graph {
        <shardwright::Planned>::graph(x0)
    }
    fn plan<'own>(x0: &'own shardwright::Planned) -> &'own shardwright_ir::Plan {
        <shardwright::Planned>::plan(x0)
    }
    fn program<'own>(x0: &'own shardwright::Planned) -> &'own shardwright_passes::Program {
        <shardwright::Planned>::program(x0)
    }
    fn program_after<'own>(
        x0: &'own shardwright::Planned,
        x1: shardwright_passes::Pass,
    ) -> Result<shardwright_passes::Program, shardwright::Error> {
        <shardwright::Planned>::program_after(x0, x1)
    }
    fn session<'own>(
        x0: &'own shardwright::Planned,
        x1: &(dyn shardwright_ir::Weights),
    ) -> Result<shardwright_exec::Session, shardwright::Error> {
        <shardwright::Planned>::session(x0, x1)
    }
    fn trainer<'own>(
        x0: &'own shardwright::Planned,
        x1: &(dyn shardwright_ir::Weights),
    ) -> Result<shardwright_exec::Trainer, shardwright::Error> {
        <shardwright::Planned>::trainer(x0, x1)
    }
    fn report<'own>(x0: &'own shardwright::Planned) -> Result<shardwright::Report, shardwright::Error> {
        <shardwright::Planned>::report(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright::Planned>();
    }
}

mod Ran {
    use crate::{same, type_of};
    fn fields(x: shardwright::Ran) {
        let shardwright::Ran { outputs, seconds, plan, .. } = &x;
        same::<shardwright::Tensors>(type_of(outputs));
        same::<f64>(type_of(seconds));
        same::<shardwright::Report>(type_of(plan));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Ran>();
    }
}

mod RecipeReport {
    use crate::{same, type_of};
    fn fields(x: shardwright::RecipeReport) {
        let shardwright::RecipeReport { name, mesh, fits, objective, step_seconds, peak_bytes, .. } = &x;
        same::<String>(type_of(name));
        same::<String>(type_of(mesh));
        same::<bool>(type_of(fits));
        same::<f64>(type_of(objective));
        same::<f64>(type_of(step_seconds));
        same::<u64>(type_of(peak_bytes));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::RecipeReport>();
    }
}

mod Report {
    use crate::{same, type_of};
    fn fields(x: shardwright::Report) {
        let shardwright::Report {
            model,
            cluster,
            parameters,
            mesh,
            step_seconds,
            objective,
            lower_bound,
            timed_out,
            target,
            phases,
            peak_bytes,
            parameter_bytes,
            state_bytes,
            training,
            cache_bytes,
            activation_bytes,
            collectives,
            placements,
            layouts,
            recipes,
            hints,
            unsplittable,
            ..
        } = &x;
        same::<String>(type_of(model));
        same::<String>(type_of(cluster));
        same::<u64>(type_of(parameters));
        same::<Vec<shardwright::AxisReport>>(type_of(mesh));
        same::<f64>(type_of(step_seconds));
        same::<f64>(type_of(objective));
        same::<f64>(type_of(lower_bound));
        same::<bool>(type_of(timed_out));
        same::<Option<shardwright::TargetReport>>(type_of(target));
        same::<Vec<shardwright::PhaseReport>>(type_of(phases));
        same::<u64>(type_of(peak_bytes));
        same::<u64>(type_of(parameter_bytes));
        same::<u64>(type_of(state_bytes));
        same::<Option<shardwright::TrainingReport>>(type_of(training));
        same::<u64>(type_of(cache_bytes));
        same::<u64>(type_of(activation_bytes));
        same::<std::collections::BTreeMap<&'static str, usize>>(type_of(collectives));
        same::<std::collections::BTreeMap<String, Vec<String>>>(type_of(placements));
        same::<std::collections::BTreeMap<String, String>>(type_of(layouts));
        same::<Vec<shardwright::RecipeReport>>(type_of(recipes));
        same::<Vec<shardwright::HintReport>>(type_of(hints));
        same::<Vec<String>>(type_of(unsplittable));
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
                + serde::Serialize
                + std::fmt::Display,
        >() {
        }
        has::<shardwright::Report>();
    }
}

mod Runner {
    use crate::{same, type_of};
    fn fields(x: shardwright::Runner) {
        let shardwright::Runner { .. } = &x;
    }
    fn new(
        x0: &shardwright::Planned,
        x1: &(dyn shardwright_ir::Weights),
    ) -> Result<shardwright::Runner, shardwright::Error> {
        <shardwright::Runner>::new(x0, x1)
    }
    fn run<'own>(
        x0: &'own mut shardwright::Runner,
        x1: &shardwright::Tensors,
    ) -> Result<shardwright::Tensors, shardwright::Error> {
        <shardwright::Runner>::run(x0, x1)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::fmt::Debug>() {}
        has::<shardwright::Runner>();
    }
}

mod SearchProgress {
    use crate::{same, type_of};
    fn fields(x: shardwright::SearchProgress) {
        let shardwright::SearchProgress { .. } = &x;
    }
    fn new(x0: impl Fn(usize, usize) + Send + Sync + 'static) -> shardwright::SearchProgress {
        <shardwright::SearchProgress>::new(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + Clone + Default + std::fmt::Debug>() {}
        has::<shardwright::SearchProgress>();
    }
}

mod SeededWeights {
    use crate::{same, type_of};
    fn fields(x: shardwright::SeededWeights) {
        let shardwright::SeededWeights { .. } = &x;
    }
    fn new(x0: &shardwright_ir::Graph, x1: u64) -> shardwright::SeededWeights {
        <shardwright::SeededWeights>::new(x0, x1)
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
                + shardwright_ir::Weights,
        >() {
        }
        has::<shardwright::SeededWeights>();
    }
}

mod Sequence {
    use crate::{same, type_of};
    fn fields(x: shardwright::Sequence) {
        let shardwright::Sequence { ids, text, .. } = &x;
        same::<Vec<u32>>(type_of(ids));
        same::<String>(type_of(text));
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
                + Default
                + PartialEq
                + Eq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Sequence>();
    }
}

mod Style {
    use crate::{same, type_of};
    fn fields(x: shardwright::Style) {
        let shardwright::Style { .. } = &x;
    }
    fn colwise() -> shardwright::Style {
        <shardwright::Style>::colwise()
    }
    fn rowwise() -> shardwright::Style {
        <shardwright::Style>::rowwise()
    }
    fn sequence_parallel(x0: usize) -> shardwright::Style {
        <shardwright::Style>::sequence_parallel(x0)
    }
    fn replicate() -> shardwright::Style {
        <shardwright::Style>::replicate()
    }
    fn prepare_input(x0: shardwright_ir::Placement) -> shardwright::Style {
        <shardwright::Style>::prepare_input(x0)
    }
    fn prepare_output(x0: shardwright_ir::Placement) -> shardwright::Style {
        <shardwright::Style>::prepare_output(x0)
    }
    fn on(x0: shardwright::Style, x1: &str) -> shardwright::Style {
        <shardwright::Style>::on(x0, x1)
    }
    fn input(x0: shardwright::Style, x1: shardwright_ir::Placement) -> shardwright::Style {
        <shardwright::Style>::input(x0, x1)
    }
    fn output(x0: shardwright::Style, x1: shardwright_ir::Placement) -> shardwright::Style {
        <shardwright::Style>::output(x0, x1)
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
                + Eq
                + std::str::FromStr<Err = shardwright::Error>
                + std::fmt::Display,
        >() {
        }
        has::<shardwright::Style>();
    }
}

mod Target {
    use crate::{same, type_of};
    fn variants(x: shardwright::Target) {
        match &x {
            shardwright::Target::Native => {}
            shardwright::Target::Torch => {}
            _ => {}
        }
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
                + PartialEq
                + Eq
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright::Error>,
        >() {
        }
        has::<shardwright::Target>();
    }
}

mod TargetReport {
    use crate::{same, type_of};
    fn fields(x: shardwright::TargetReport) {
        let shardwright::TargetReport { name, native_step_seconds, .. } = &x;
        same::<String>(type_of(name));
        same::<Option<f64>>(type_of(native_step_seconds));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::TargetReport>();
    }
}

mod Tensors {
    use crate::{same, type_of};
    fn alias(x: shardwright::Tensors) {
        same::<std::collections::BTreeMap<String, shardwright_ir::Tensor>>(type_of(&x));
    }
}

mod TrainEvent {
    use crate::{same, type_of};
    fn variants<'a>(x: shardwright::TrainEvent<'a>) {
        match &x {
            shardwright::TrainEvent::Note { 0: field0 } => {
                same::<&'a str>(type_of(field0));
            }
            shardwright::TrainEvent::Planned { 0: field0 } => {
                same::<&'a shardwright::Report>(type_of(field0));
            }
            shardwright::TrainEvent::Step { 0: field0 } => {
                same::<&'a shardwright::TrainStep>(type_of(field0));
            }
            shardwright::TrainEvent::Saved { 0: field0 } => {
                same::<&'a std::path::Path>(type_of(field0));
            }
            shardwright::TrainEvent::Exported { 0: field0 } => {
                same::<&'a std::path::Path>(type_of(field0));
            }
            _ => {}
        }
    }
    fn traits0<'a>() {
        fn has<
            'a,
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug,
        >() {
        }
        has::<shardwright::TrainEvent<'a>>();
    }
}

mod TrainOptions {
    use crate::{same, type_of};
    fn fields(x: shardwright::TrainOptions) {
        let shardwright::TrainOptions { zero, recompute, accumulate, optimizer, .. } = &x;
        same::<Option<shardwright::ZeroStage>>(type_of(zero));
        same::<Option<shardwright_ir::Recompute>>(type_of(recompute));
        same::<Option<usize>>(type_of(accumulate));
        same::<shardwright_ir::Optimizer>(type_of(optimizer));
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
                + Default
                + PartialEq
                + Eq,
        >() {
        }
        has::<shardwright::TrainOptions>();
    }
}

mod TrainSettings {
    use crate::{same, type_of};
    fn fields(x: shardwright::TrainSettings) {
        let shardwright::TrainSettings {
            data,
            steps,
            optimizer,
            learning_rate,
            betas,
            epsilon,
            weight_decay,
            clip,
            seed,
            save,
            save_every,
            resume,
            export,
            ..
        } = &x;
        same::<Option<std::path::PathBuf>>(type_of(data));
        same::<u64>(type_of(steps));
        same::<Option<shardwright_ir::Optimizer>>(type_of(optimizer));
        same::<Option<f32>>(type_of(learning_rate));
        same::<Option<[f32; 2]>>(type_of(betas));
        same::<Option<f32>>(type_of(epsilon));
        same::<Option<f32>>(type_of(weight_decay));
        same::<Option<f32>>(type_of(clip));
        same::<Option<u64>>(type_of(seed));
        same::<Option<std::path::PathBuf>>(type_of(save));
        same::<Option<u64>>(type_of(save_every));
        same::<Option<std::path::PathBuf>>(type_of(resume));
        same::<Option<std::path::PathBuf>>(type_of(export));
    }
    fn new(x0: u64) -> shardwright::TrainSettings {
        <shardwright::TrainSettings>::new(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright::TrainSettings>();
    }
}

mod TrainStep {
    use crate::{same, type_of};
    fn fields(x: shardwright::TrainStep) {
        let shardwright::TrainStep { step, loss, grad_norm, skipped, tokens, seconds, .. } = &x;
        same::<u64>(type_of(step));
        same::<f32>(type_of(loss));
        same::<f32>(type_of(grad_norm));
        same::<bool>(type_of(skipped));
        same::<usize>(type_of(tokens));
        same::<f64>(type_of(seconds));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::TrainStep>();
    }
}

mod Trained {
    use crate::{same, type_of};
    fn fields(x: shardwright::Trained) {
        let shardwright::Trained { steps, seeded_weights, plan, .. } = &x;
        same::<Vec<shardwright::TrainStep>>(type_of(steps));
        same::<bool>(type_of(seeded_weights));
        same::<shardwright::Report>(type_of(plan));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Trained>();
    }
}

mod TrainingReport {
    use crate::{same, type_of};
    fn fields(x: shardwright::TrainingReport) {
        let shardwright::TrainingReport {
            optimizer,
            accumulation,
            gradient_bytes,
            optimizer_bytes,
            zero,
            recompute,
            ..
        } = &x;
        same::<String>(type_of(optimizer));
        same::<usize>(type_of(accumulation));
        same::<u64>(type_of(gradient_bytes));
        same::<u64>(type_of(optimizer_bytes));
        same::<std::collections::BTreeMap<String, u8>>(type_of(zero));
        same::<std::collections::BTreeMap<String, String>>(type_of(recompute));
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
                + Eq
                + serde::Serialize,
        >() {
        }
        has::<shardwright::TrainingReport>();
    }
}

mod Verified {
    use crate::{same, type_of};
    fn fields(x: shardwright::Verified) {
        let shardwright::Verified { matches, max_abs_error, tolerance, seeded_weights, plan, .. } = &x;
        same::<bool>(type_of(matches));
        same::<f32>(type_of(max_abs_error));
        same::<f32>(type_of(tolerance));
        same::<bool>(type_of(seeded_weights));
        same::<shardwright::Report>(type_of(plan));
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
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Verified>();
    }
}

mod Why {
    use crate::{same, type_of};
    fn fields(x: shardwright::Why) {
        let shardwright::Why { axes, step_seconds, micro_batches, decisions, skipped, .. } = &x;
        same::<Vec<String>>(type_of(axes));
        same::<f64>(type_of(step_seconds));
        same::<Option<usize>>(type_of(micro_batches));
        same::<Vec<shardwright::Decision>>(type_of(decisions));
        same::<Vec<String>>(type_of(skipped));
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + std::fmt::Display
                + Clone
                + std::fmt::Debug
                + serde::Serialize,
        >() {
        }
        has::<shardwright::Why>();
    }
}

mod ZeroStage {
    use crate::{same, type_of};
    fn fields(x: shardwright::ZeroStage) {
        let shardwright::ZeroStage { .. } = &x;
    }
    fn new(x0: u8) -> shardwright::ZeroStage {
        <shardwright::ZeroStage>::new(x0)
    }
    fn along(x0: shardwright::ZeroStage, x1: &str) -> shardwright::ZeroStage {
        <shardwright::ZeroStage>::along(x0, x1)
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
                + Eq
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright::Error>,
        >() {
        }
        has::<shardwright::ZeroStage>();
    }
}

mod calibrate {
    use crate::{same, type_of};
    fn calibrate(x0: Option<usize>, x1: shardwright::Device) -> Result<shardwright_comm::Cluster, shardwright::Error> {
        shardwright::calibrate(x0, x1)
    }
}

mod generate {
    use crate::{same, type_of};
    fn generate(
        x0: &shardwright_models::Model,
        x1: &shardwright::Options,
        x2: &shardwright::Generation,
        x3: impl FnMut(usize, &str),
    ) -> Result<shardwright::Generated, shardwright::Error> {
        shardwright::generate(x0, x1, x2, x3)
    }
}

mod launch {
    use crate::{same, type_of};
    fn launch(x0: &shardwright::Launch) -> Result<u8, shardwright::Error> {
        shardwright::launch(x0)
    }
}

mod load_partition {
    use crate::{same, type_of};
    fn load_partition(
        x0: &std::path::Path,
        x1: usize,
        x2: shardwright::Device,
    ) -> Result<shardwright::LoadedRank, shardwright::Error> {
        shardwright::load_partition(x0, x1, x2)
    }
}

mod load_tensors {
    use crate::{same, type_of};
    fn load_tensors(x0: &std::path::Path) -> Result<shardwright::Tensors, shardwright::Error> {
        shardwright::load_tensors(x0)
    }
}

mod open_cluster {
    use crate::{same, type_of};
    fn open_cluster(x0: &str) -> Result<shardwright_comm::Cluster, shardwright::Error> {
        shardwright::open_cluster(x0)
    }
}

mod partition {
    use crate::{same, type_of};
    fn partition(
        x0: &shardwright_models::Model,
        x1: &shardwright::Options,
        x2: &std::path::Path,
    ) -> Result<shardwright::Partitioned, shardwright::Error> {
        shardwright::partition(x0, x1, x2)
    }
}

mod plan {
    use crate::{same, type_of};
    fn plan(
        x0: &shardwright_models::Model,
        x1: &shardwright::Options,
    ) -> Result<shardwright::Planned, shardwright::Error> {
        shardwright::plan(x0, x1)
    }
}

mod plan_graph {
    use crate::{same, type_of};
    fn plan_graph(
        x0: shardwright_ir::Graph,
        x1: &[shardwright_ir::Phase],
        x2: &[shardwright_ir::Pin],
        x3: &shardwright::Options,
    ) -> Result<shardwright::Planned, shardwright::Error> {
        shardwright::plan_graph(x0, x1, x2, x3)
    }
}

mod relay {
    use crate::{same, type_of};
    fn relay(x0: &[std::ffi::OsString]) -> Result<u8, shardwright::Error> {
        shardwright::relay(x0)
    }
}

mod run {
    use crate::{same, type_of};
    fn run(
        x0: &shardwright_models::Model,
        x1: &shardwright::Options,
        x2: &shardwright::Tensors,
    ) -> Result<shardwright::Ran, shardwright::Error> {
        shardwright::run(x0, x1, x2)
    }
}

mod save_cluster {
    use crate::{same, type_of};
    fn save_cluster(x0: &shardwright_comm::Cluster, x1: &std::path::Path) -> Result<(), shardwright::Error> {
        shardwright::save_cluster(x0, x1)
    }
}

mod save_tensors {
    use crate::{same, type_of};
    fn save_tensors(x0: &shardwright::Tensors, x1: &std::path::Path) -> Result<(), shardwright::Error> {
        shardwright::save_tensors(x0, x1)
    }
}

mod train {
    use crate::{same, type_of};
    fn train(
        x0: &shardwright_models::Model,
        x1: &shardwright::Options,
        x2: &shardwright::TrainSettings,
        x3: impl FnMut(shardwright::TrainEvent<'_>),
    ) -> Result<shardwright::Trained, shardwright::Error> {
        shardwright::train(x0, x1, x2, x3)
    }
}

mod verify {
    use crate::{same, type_of};
    fn verify(
        x0: &shardwright_models::Model,
        x1: &shardwright::Options,
        x2: Option<f32>,
    ) -> Result<shardwright::Verified, shardwright::Error> {
        shardwright::verify(x0, x1, x2)
    }
}

const _: fn(shardwright::Cluster) -> shardwright_comm::Cluster = |x| x;
const _: fn(shardwright::Counters) -> shardwright_exec::Counters = |x| x;
const _: fn(shardwright::Dim) -> shardwright_models::Dim = |x| x;
const _: fn(shardwright::Held) -> shardwright_exec::Held = |x| x;
const _: fn(shardwright::Hyperparameters) -> shardwright_exec::Hyperparameters = |x| x;
const _: fn(shardwright::InputSpec) -> shardwright_models::InputSpec = |x| x;
const _: fn(shardwright::Job) -> shardwright_exec::Job = |x| x;
const _: fn(shardwright::Model) -> shardwright_models::Model = |x| x;
const _: fn(shardwright::Pass) -> shardwright_passes::Pass = |x| x;
const _: fn(shardwright::Program) -> shardwright_passes::Program = |x| x;
const _: fn(shardwright::Progress) -> shardwright_models::Progress = |x| x;
const _: fn(shardwright::Recipe) -> shardwright_models::Recipe = |x| x;
const _: fn(shardwright::Session) -> shardwright_exec::Session = |x| x;
const _: fn(shardwright::StepOutcome) -> shardwright_exec::StepOutcome = |x| x;
const _: fn(shardwright::Trainer) -> shardwright_exec::Trainer = |x| x;
const _: fn(shardwright::eager::Strategies) -> shardwright_exec::eager::Strategies = |x| x;
const _: fn(shardwright::eager::StrategyCost) -> shardwright_exec::eager::StrategyCost = |x| x;
const _: fn(shardwright::eager::World) -> shardwright_exec::eager::World = |x| x;
const _: fn(shardwright::eager::DistributedTensor) -> shardwright_exec::eager::DistributedTensor = |x| x;
const _: () = {
    let _ = [shardwright::format_bytes, shardwright_comm::format_bytes];
};
const _: () = {
    let _ = [shardwright::format_seconds, shardwright_comm::format_seconds];
};
const _: fn(shardwright::ir::Builder) -> shardwright_ir::Builder = |x| x;
const _: () = {
    let _ = [shardwright::ir::MAX_NODES, shardwright_ir::MAX_NODES];
};
const _: fn(shardwright::ir::Mask) -> shardwright_ir::Mask = |x| x;
const _: fn(shardwright::ir::Collective) -> shardwright_ir::Collective = |x| x;
const _: fn(shardwright::ir::DType) -> shardwright_ir::DType = |x| x;
const _: fn(shardwright::ir::Error) -> shardwright_ir::Error = |x| x;
const _: fn(shardwright::ir::Graph) -> shardwright_ir::Graph = |x| x;
const _: fn(shardwright::ir::Node) -> shardwright_ir::Node = |x| x;
const _: fn(shardwright::ir::Output) -> shardwright_ir::Output = |x| x;
const _: fn(shardwright::ir::Phase) -> shardwright_ir::Phase = |x| x;
const _: fn(shardwright::ir::RunTimeSize) -> shardwright_ir::RunTimeSize = |x| x;
const _: fn(shardwright::ir::ValueId) -> shardwright_ir::ValueId = |x| x;
const _: fn(shardwright::ir::Layout) -> shardwright_ir::Layout = |x| x;
const _: fn(shardwright::ir::Placement) -> shardwright_ir::Placement = |x| x;
const _: fn(shardwright::ir::Reduction) -> shardwright_ir::Reduction = |x| x;
const _: fn(shardwright::ir::Shard) -> shardwright_ir::Shard = |x| x;
const _: fn(shardwright::ir::Split) -> shardwright_ir::Split = |x| x;
const _: fn(shardwright::ir::Axis) -> shardwright_ir::Axis = |x| x;
const _: () = {
    let _ = [shardwright::ir::MAX_AXES, shardwright_ir::MAX_AXES];
};
const _: () = {
    let _ = [shardwright::ir::MAX_RANKS, shardwright_ir::MAX_RANKS];
};
const _: fn(shardwright::ir::Mesh) -> shardwright_ir::Mesh = |x| x;
const _: fn(shardwright::ir::Module) -> shardwright_ir::Module = |x| x;
const _: fn(shardwright::ir::Binary) -> shardwright_ir::Binary = |x| x;
const _: fn(shardwright::ir::Factor) -> shardwright_ir::Factor = |x| x;
const _: fn(shardwright::ir::Literal) -> shardwright_ir::Literal = |x| x;
const _: fn(shardwright::ir::Op) -> shardwright_ir::Op = |x| x;
const _: fn(shardwright::ir::Pooling) -> shardwright_ir::Pooling = |x| x;
const _: fn(shardwright::ir::Role) -> shardwright_ir::Role = |x| x;
const _: fn(shardwright::ir::Scalar) -> shardwright_ir::Scalar = |x| x;
const _: fn(shardwright::ir::Signature) -> shardwright_ir::Signature = |x| x;
const _: fn(shardwright::ir::Unary) -> shardwright_ir::Unary = |x| x;
const _: fn(shardwright::ir::Window) -> shardwright_ir::Window = |x| x;
const _: fn(shardwright::ir::Pattern) -> shardwright_ir::Pattern = |x| x;
const _: fn(shardwright::ir::Demand) -> shardwright_ir::Demand = |x| x;
const _: fn(shardwright::ir::Pin) -> shardwright_ir::Pin = |x| x;
const _: fn(shardwright::ir::Move) -> shardwright_ir::Move = |x| x;
const _: fn(shardwright::ir::NodePlan) -> shardwright_ir::NodePlan = |x| x;
const _: fn(shardwright::ir::Plan) -> shardwright_ir::Plan = |x| x;
const _: fn(shardwright::ir::Route) -> shardwright_ir::Route = |x| x;
const _: fn(shardwright::ir::Stage) -> shardwright_ir::Stage = |x| x;
const _: fn(shardwright::ir::Step) -> shardwright_ir::Step = |x| x;
const _: fn(shardwright::ir::Tensor) -> shardwright_ir::Tensor = |x| x;
const _: fn(&dyn shardwright::ir::Weights) -> &dyn shardwright_ir::Weights = |x| x;
const _: fn(shardwright::ir::GradientPlan) -> shardwright_ir::GradientPlan = |x| x;
const _: fn(shardwright::ir::Optimizer) -> shardwright_ir::Optimizer = |x| x;
const _: fn(shardwright::ir::Recompute) -> shardwright_ir::Recompute = |x| x;
const _: fn(shardwright::ir::Training) -> shardwright_ir::Training = |x| x;
const _: fn(shardwright::ir::Zero) -> shardwright_ir::Zero = |x| x;
const _: () = {
    let _ = [shardwright::ir::MAX_DIMS, shardwright_ir::MAX_DIMS];
};
const _: () = {
    let _ = [shardwright::ir::MAX_ELEMENTS, shardwright_ir::MAX_ELEMENTS];
};
const _: fn(shardwright::ir::Shape) -> shardwright_ir::Shape = |x| x;
const _: fn(shardwright::ir::Size) -> shardwright_ir::Size = |x| x;
const _: fn(shardwright::ir::TensorType) -> shardwright_ir::TensorType = |x| x;
const _: () = {
    let _ = [shardwright::parse_bytes, shardwright_comm::parse_bytes];
};
