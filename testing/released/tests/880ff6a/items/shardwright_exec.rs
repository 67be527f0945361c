//! The released items of `shardwright_exec`. `rust_items.py` wrote this file; never edit it.

mod Counters {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::Counters) {
        let shardwright_exec::Counters { steps, updates, loss_scale, good_steps, .. } = &x;
        same::<u64>(type_of(steps));
        same::<u64>(type_of(updates));
        same::<Option<f32>>(type_of(loss_scale));
        same::<u64>(type_of(good_steps));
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
        has::<shardwright_exec::Counters>();
    }
}

mod Error {
    use crate::{same, type_of};
    fn variants(x: shardwright_exec::Error) {
        match &x {
            shardwright_exec::Error::BadInput { 0: field0 } => {
                same::<shardwright_ir::Error>(type_of(field0));
            }
            shardwright_exec::Error::Device { 0: field0 } => {
                same::<shardwright_ir::Error>(type_of(field0));
            }
            shardwright_exec::Error::Rank { rank, cause, .. } => {
                same::<usize>(type_of(rank));
                same::<shardwright_ir::Error>(type_of(cause));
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
                + std::fmt::Debug
                + PartialEq
                + Eq
                + std::error::Error
                + std::fmt::Display
                + From<shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_exec::Error>();
    }
}

mod Held {
    use crate::{same, type_of};
    fn variants(x: shardwright_exec::Held) {
        match &x {
            shardwright_exec::Held::Weight => {}
            shardwright_exec::Held::Gradient => {}
            shardwright_exec::Held::Moment { 0: field0 } => {
                same::<usize>(type_of(field0));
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_exec::Held>();
    }
}

mod Hyperparameters {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::Hyperparameters) {
        let shardwright_exec::Hyperparameters { learning_rate, betas, epsilon, weight_decay, clip, seed, .. } = &x;
        same::<f32>(type_of(learning_rate));
        same::<[f32; 2]>(type_of(betas));
        same::<f32>(type_of(epsilon));
        same::<f32>(type_of(weight_decay));
        same::<Option<f32>>(type_of(clip));
        same::<u64>(type_of(seed));
    }
    fn new(x0: shardwright_ir::Optimizer) -> shardwright_exec::Hyperparameters {
        <shardwright_exec::Hyperparameters>::new(x0)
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
        has::<shardwright_exec::Hyperparameters>();
    }
}

mod Job {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::Job) {
        let shardwright_exec::Job { .. } = &x;
    }
    fn agree<'own>(x0: &'own shardwright_exec::Job, x1: &str, x2: &[u8]) -> Result<(), shardwright_exec::Error> {
        <shardwright_exec::Job>::agree(x0, x1, x2)
    }
    fn all_gather<'own>(
        x0: &'own shardwright_exec::Job,
        x1: &str,
        x2: &[u8],
    ) -> Result<Vec<Vec<u8>>, shardwright_exec::Error> {
        <shardwright_exec::Job>::all_gather(x0, x1, x2)
    }
    fn current() -> Result<Option<&'static shardwright_exec::Job>, shardwright_exec::Error> {
        <shardwright_exec::Job>::current()
    }
    fn rank<'own>(x0: &'own shardwright_exec::Job) -> usize {
        <shardwright_exec::Job>::rank(x0)
    }
    fn ranks<'own>(x0: &'own shardwright_exec::Job) -> usize {
        <shardwright_exec::Job>::ranks(x0)
    }
    fn local_ranks<'own>(x0: &'own shardwright_exec::Job) -> &'own [usize] {
        <shardwright_exec::Job>::local_ranks(x0)
    }
    fn memory_per_rank<'own>(x0: &'own shardwright_exec::Job) -> u64 {
        <shardwright_exec::Job>::memory_per_rank(x0)
    }
    fn keep_alive<'own>(x0: &'own shardwright_exec::Job) {
        <shardwright_exec::Job>::keep_alive(x0)
    }
    fn abort<'own>(x0: &'own shardwright_exec::Job, x1: u8, x2: &str) -> ! {
        <shardwright_exec::Job>::abort(x0, x1, x2)
    }
    fn report_failure_with(x0: impl Fn(&str) + Send + Sync + 'static) {
        <shardwright_exec::Job>::report_failure_with(x0)
    }
    fn launched_rank() -> Option<usize> {
        <shardwright_exec::Job>::launched_rank()
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::fmt::Debug>() {}
        has::<shardwright_exec::Job>();
    }
}

mod Session {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::Session) {
        let shardwright_exec::Session { .. } = &x;
    }
    fn new(
        x0: &shardwright_passes::Program,
        x1: &(dyn shardwright_ir::Weights),
    ) -> Result<shardwright_exec::Session, shardwright_exec::Error> {
        <shardwright_exec::Session>::new(x0, x1)
    }
    fn run<'own>(
        x0: &'own mut shardwright_exec::Session,
        x1: &[(&str, &shardwright_ir::Tensor)],
    ) -> Result<&'own [shardwright_ir::Tensor], shardwright_exec::Error> {
        <shardwright_exec::Session>::run(x0, x1)
    }
    fn bytes_received<'own>(x0: &'own shardwright_exec::Session) -> Vec<u64> {
        <shardwright_exec::Session>::bytes_received(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::fmt::Debug>() {}
        has::<shardwright_exec::Session>();
    }
}

mod StepOutcome {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::StepOutcome) {
        let shardwright_exec::StepOutcome { loss, grad_norm, skipped, .. } = &x;
        same::<f32>(type_of(loss));
        same::<f32>(type_of(grad_norm));
        same::<bool>(type_of(skipped));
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
        has::<shardwright_exec::StepOutcome>();
    }
}

mod Trainer {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::Trainer) {
        let shardwright_exec::Trainer { .. } = &x;
    }
    fn new(
        x0: &shardwright_passes::Program,
        x1: &(dyn shardwright_ir::Weights),
    ) -> Result<shardwright_exec::Trainer, shardwright_exec::Error> {
        <shardwright_exec::Trainer>::new(x0, x1)
    }
    fn resume(
        x0: &shardwright_passes::Program,
        x1: &(dyn shardwright_ir::Weights),
        x2: &[&(dyn shardwright_ir::Weights)],
        x3: shardwright_exec::Counters,
    ) -> Result<shardwright_exec::Trainer, shardwright_exec::Error> {
        <shardwright_exec::Trainer>::resume(x0, x1, x2, x3)
    }
    fn step<'own>(
        x0: &'own mut shardwright_exec::Trainer,
        x1: &[&[(&str, &shardwright_ir::Tensor)]],
        x2: f32,
        x3: &shardwright_exec::Hyperparameters,
    ) -> Result<shardwright_exec::StepOutcome, shardwright_exec::Error> {
        <shardwright_exec::Trainer>::step(x0, x1, x2, x3)
    }
    fn counters<'own>(x0: &'own shardwright_exec::Trainer) -> shardwright_exec::Counters {
        <shardwright_exec::Trainer>::counters(x0)
    }
    fn with_shard<'own, R>(
        x0: &'own shardwright_exec::Trainer,
        x1: usize,
        x2: &str,
        x3: shardwright_exec::Held,
        x4: impl FnOnce(&shardwright_ir::TensorType, &shardwright_ir::Layout, &[u8]) -> R,
    ) -> Result<R, shardwright_exec::Error> {
        <shardwright_exec::Trainer>::with_shard(x0, x1, x2, x3, x4)
    }
    fn layout<'own>(
        x0: &'own shardwright_exec::Trainer,
        x1: &str,
        x2: shardwright_exec::Held,
    ) -> Result<(&'own shardwright_ir::TensorType, &'own shardwright_ir::Layout), shardwright_exec::Error> {
        <shardwright_exec::Trainer>::layout(x0, x1, x2)
    }
    fn gather<'own>(
        x0: &'own shardwright_exec::Trainer,
        x1: &str,
        x2: shardwright_exec::Held,
    ) -> Result<shardwright_ir::Tensor, shardwright_exec::Error> {
        <shardwright_exec::Trainer>::gather(x0, x1, x2)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + std::fmt::Debug>() {}
        has::<shardwright_exec::Trainer>();
    }
}

mod eager_DistributedTensor {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::eager::DistributedTensor) {
        let shardwright_exec::eager::DistributedTensor { .. } = &x;
    }
    fn ty<'own>(x0: &'own shardwright_exec::eager::DistributedTensor) -> &'own shardwright_ir::TensorType {
        <shardwright_exec::eager::DistributedTensor>::ty(x0)
    }
    fn layout<'own>(x0: &'own shardwright_exec::eager::DistributedTensor) -> &'own shardwright_ir::Layout {
        <shardwright_exec::eager::DistributedTensor>::layout(x0)
    }
    fn local<'own>(x0: &'own shardwright_exec::eager::DistributedTensor) -> &'own [shardwright_ir::Tensor] {
        <shardwright_exec::eager::DistributedTensor>::local(x0)
    }
    fn redistribute<'own>(
        x0: &'own shardwright_exec::eager::DistributedTensor,
        x1: &str,
    ) -> Result<shardwright_exec::eager::DistributedTensor, shardwright_exec::Error> {
        <shardwright_exec::eager::DistributedTensor>::redistribute(x0, x1)
    }
    fn full_tensor<'own>(
        x0: &'own shardwright_exec::eager::DistributedTensor,
    ) -> Result<shardwright_ir::Tensor, shardwright_exec::Error> {
        <shardwright_exec::eager::DistributedTensor>::full_tensor(x0)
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
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_exec::eager::DistributedTensor>();
    }
}

mod eager_Strategies {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::eager::Strategies) {
        let shardwright_exec::eager::Strategies { .. } = &x;
    }
    fn as_slice<'own>(x0: &'own shardwright_exec::eager::Strategies) -> &'own [shardwright_exec::eager::StrategyCost] {
        <shardwright_exec::eager::Strategies>::as_slice(x0)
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
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_exec::eager::Strategies>();
    }
}

mod eager_StrategyCost {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::eager::StrategyCost) {
        let shardwright_exec::eager::StrategyCost {
            text, routes, result, redistribution_seconds, compute_seconds, ..
        } = &x;
        same::<String>(type_of(text));
        same::<Vec<shardwright_ir::Route>>(type_of(routes));
        same::<shardwright_ir::Layout>(type_of(result));
        same::<f64>(type_of(redistribution_seconds));
        same::<f64>(type_of(compute_seconds));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_exec::eager::StrategyCost>();
    }
}

mod eager_World {
    use crate::{same, type_of};
    fn fields(x: shardwright_exec::eager::World) {
        let shardwright_exec::eager::World { .. } = &x;
    }
    fn greedy_plan<'own>(
        x0: &'own shardwright_exec::eager::World,
        x1: &shardwright_ir::Graph,
        x2: &[shardwright_ir::Phase],
        x3: impl Fn(shardwright_ir::ValueId) -> shardwright_ir::Layout,
    ) -> Result<shardwright_ir::Plan, shardwright_ir::Error> {
        <shardwright_exec::eager::World>::greedy_plan(x0, x1, x2, x3)
    }
    fn new(x0: shardwright_ir::Mesh) -> Result<shardwright_exec::eager::World, shardwright_exec::Error> {
        <shardwright_exec::eager::World>::new(x0)
    }
    fn priced_for(
        x0: shardwright_ir::Mesh,
        x1: shardwright_comm::Cluster,
    ) -> Result<shardwright_exec::eager::World, shardwright_exec::Error> {
        <shardwright_exec::eager::World>::priced_for(x0, x1)
    }
    fn mesh<'own>(x0: &'own shardwright_exec::eager::World) -> &'own shardwright_ir::Mesh {
        <shardwright_exec::eager::World>::mesh(x0)
    }
    fn distribute<'own>(
        x0: &'own shardwright_exec::eager::World,
        x1: &shardwright_ir::Tensor,
        x2: &str,
    ) -> Result<shardwright_exec::eager::DistributedTensor, shardwright_exec::Error> {
        <shardwright_exec::eager::World>::distribute(x0, x1, x2)
    }
    fn from_local<'own>(
        x0: &'own shardwright_exec::eager::World,
        x1: Vec<shardwright_ir::Tensor>,
        x2: &[usize],
        x3: &str,
    ) -> Result<shardwright_exec::eager::DistributedTensor, shardwright_exec::Error> {
        <shardwright_exec::eager::World>::from_local(x0, x1, x2, x3)
    }
    fn apply<'own>(
        x0: &'own shardwright_exec::eager::World,
        x1: &[&shardwright_exec::eager::DistributedTensor],
        x2: impl FnOnce(
            &mut shardwright_ir::Builder,
            &[shardwright_ir::ValueId],
        ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error>,
    ) -> Result<shardwright_exec::eager::DistributedTensor, shardwright_exec::Error> {
        <shardwright_exec::eager::World>::apply(x0, x1, x2)
    }
    fn strategies<'own>(
        x0: &'own shardwright_exec::eager::World,
        x1: &[&shardwright_exec::eager::DistributedTensor],
        x2: impl FnOnce(
            &mut shardwright_ir::Builder,
            &[shardwright_ir::ValueId],
        ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error>,
    ) -> Result<shardwright_exec::eager::Strategies, shardwright_exec::Error> {
        <shardwright_exec::eager::World>::strategies(x0, x1, x2)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_exec::eager::World>();
    }
}
