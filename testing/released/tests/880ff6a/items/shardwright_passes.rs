//! The released items of `shardwright_passes`. `rust_items.py` wrote this file; never edit it.

mod Action {
    use crate::{same, type_of};
    fn variants(x: shardwright_passes::Action) {
        match &x {
            shardwright_passes::Action::Compute { 0: field0 } => {
                same::<shardwright_ir::Op>(type_of(field0));
            }
            shardwright_passes::Action::Convert { step, pack, unpack, .. } => {
                same::<shardwright_ir::Step>(type_of(step));
                same::<Option<usize>>(type_of(pack));
                same::<Option<usize>>(type_of(unpack));
            }
            shardwright_passes::Action::Seed => {}
            shardwright_passes::Action::Backward { op, types, saved, wanted, .. } => {
                same::<shardwright_ir::Op>(type_of(op));
                same::<std::sync::Arc<[shardwright_ir::TensorType]>>(type_of(types));
                same::<smallvec::SmallVec<[usize; 5]>>(type_of(saved));
                same::<smallvec::SmallVec<[usize; 3]>>(type_of(wanted));
            }
            shardwright_passes::Action::Sum => {}
            shardwright_passes::Action::Accumulate { restart, .. } => {
                same::<bool>(type_of(restart));
            }
            shardwright_passes::Action::Square { restart, .. } => {
                same::<bool>(type_of(restart));
            }
            shardwright_passes::Action::Update { optimizer, copy, .. } => {
                same::<shardwright_ir::Optimizer>(type_of(optimizer));
                same::<bool>(type_of(copy));
            }
            shardwright_passes::Action::Wait => {}
            _ => {}
        }
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_passes::Action>();
    }
}

mod Buffer {
    use crate::{same, type_of};
    fn fields(x: shardwright_passes::Buffer) {
        let shardwright_passes::Buffer { ty, layout, offset, source, .. } = &x;
        same::<shardwright_ir::TensorType>(type_of(ty));
        same::<shardwright_ir::Layout>(type_of(layout));
        same::<usize>(type_of(offset));
        same::<Option<shardwright_passes::Source>>(type_of(source));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_passes::Buffer>();
    }
}

mod Instruction {
    use crate::{same, type_of};
    fn fields(x: shardwright_passes::Instruction) {
        let shardwright_passes::Instruction { value, action, inputs, outputs, part, when, background, .. } = &x;
        same::<shardwright_ir::ValueId>(type_of(value));
        same::<shardwright_passes::Action>(type_of(action));
        same::<smallvec::SmallVec<[usize; 4]>>(type_of(inputs));
        same::<smallvec::SmallVec<[usize; 2]>>(type_of(outputs));
        same::<shardwright_passes::Part>(type_of(part));
        same::<shardwright_passes::When>(type_of(when));
        same::<bool>(type_of(background));
    }
    fn collective<'own>(x0: &'own shardwright_passes::Instruction) -> Option<shardwright_ir::Collective> {
        <shardwright_passes::Instruction>::collective(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_passes::Instruction>();
    }
}

mod Memory {
    use crate::{same, type_of};
    fn fields(x: shardwright_passes::Memory) {
        let shardwright_passes::Memory { parameters, cache, gradients, optimizer, arena, live, peak, .. } = &x;
        same::<u64>(type_of(parameters));
        same::<u64>(type_of(cache));
        same::<u64>(type_of(gradients));
        same::<u64>(type_of(optimizer));
        same::<u64>(type_of(arena));
        same::<u64>(type_of(live));
        same::<u64>(type_of(peak));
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
                + Eq,
        >() {
        }
        has::<shardwright_passes::Memory>();
    }
}

mod Part {
    use crate::{same, type_of};
    fn variants(x: shardwright_passes::Part) {
        match &x {
            shardwright_passes::Part::Forward => {}
            shardwright_passes::Part::Recompute => {}
            shardwright_passes::Part::Backward => {}
            shardwright_passes::Part::Update => {}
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
                + std::hash::Hash
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_passes::Part>();
    }
}

mod Pass {
    use crate::{same, type_of};
    fn variants(x: shardwright_passes::Pass) {
        match &x {
            shardwright_passes::Pass::Partition => {}
            shardwright_passes::Pass::Amp => {}
            shardwright_passes::Pass::Recompute => {}
            shardwright_passes::Pass::Zero => {}
            shardwright_passes::Pass::GradientMerge => {}
            _ => {}
        }
    }
    const _: &[shardwright_passes::Pass] = <shardwright_passes::Pass>::ALL;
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
                + PartialOrd
                + Ord
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_passes::Pass>();
    }
}

mod Pipeline {
    use crate::{same, type_of};
    fn fields<'a>(x: shardwright_passes::Pipeline<'a>) {
        let shardwright_passes::Pipeline { .. } = &x;
    }
    fn finish(x0: shardwright_passes::Pipeline<'_>) -> Result<shardwright_passes::Program, shardwright_ir::Error> {
        <shardwright_passes::Pipeline<'_>>::finish(x0)
    }
    fn new<'a>(
        x0: &'a shardwright_ir::Graph,
        x1: &'a shardwright_ir::Plan,
        x2: &shardwright_comm::Cluster,
    ) -> Result<shardwright_passes::Pipeline<'a>, shardwright_ir::Error> {
        <shardwright_passes::Pipeline<'a>>::new(x0, x1, x2)
    }
    fn through<'a>(
        x0: shardwright_passes::Pass,
        x1: &'a shardwright_ir::Graph,
        x2: &'a shardwright_ir::Plan,
        x3: &shardwright_comm::Cluster,
    ) -> Result<shardwright_passes::Pipeline<'a>, shardwright_ir::Error> {
        <shardwright_passes::Pipeline<'a>>::through(x0, x1, x2, x3)
    }
    fn apply<'a>(
        x0: shardwright_passes::Pipeline<'a>,
        x1: shardwright_passes::Pass,
    ) -> Result<shardwright_passes::Pipeline<'a>, shardwright_ir::Error> {
        <shardwright_passes::Pipeline<'a>>::apply(x0, x1)
    }
    fn traits0<'a>() {
        fn has<
            'a,
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_passes::Pipeline<'a>>();
    }
}

mod Program {
    use crate::{same, type_of};
    fn fields(x: shardwright_passes::Program) {
        let shardwright_passes::Program { .. } = &x;
    }
    fn lives<'own>(
        x0: &'own shardwright_passes::Program,
    ) -> impl Iterator<Item = (usize, std::ops::RangeInclusive<usize>)> {
        <shardwright_passes::Program>::lives(x0)
    }
    fn new(
        x0: &shardwright_ir::Graph,
        x1: &shardwright_ir::Plan,
        x2: &shardwright_comm::Cluster,
    ) -> Result<shardwright_passes::Program, shardwright_ir::Error> {
        <shardwright_passes::Program>::new(x0, x1, x2)
    }
    fn step_seconds<'own>(
        x0: &'own shardwright_passes::Program,
        x1: &shardwright_comm::Cluster,
        x2: &[shardwright_ir::Phase],
    ) -> Result<f64, shardwright_ir::Error> {
        <shardwright_passes::Program>::step_seconds(x0, x1, x2)
    }
    fn exposed_seconds<'own>(
        x0: &'own shardwright_passes::Program,
        x1: &shardwright_comm::Cluster,
        x2: &shardwright_ir::Phase,
    ) -> Result<Vec<f64>, shardwright_ir::Error> {
        <shardwright_passes::Program>::exposed_seconds(x0, x1, x2)
    }
    fn clock<'own>(
        x0: &'own shardwright_passes::Program,
        x1: &shardwright_comm::Cluster,
        x2: &shardwright_ir::Phase,
        x3: usize,
    ) -> Result<Vec<f64>, shardwright_ir::Error> {
        <shardwright_passes::Program>::clock(x0, x1, x2, x3)
    }
    fn objective<'own>(
        x0: &'own shardwright_passes::Program,
        x1: &shardwright_comm::Cluster,
        x2: &[shardwright_ir::Phase],
    ) -> Result<f64, shardwright_ir::Error> {
        <shardwright_passes::Program>::objective(x0, x1, x2)
    }
    fn seconds<'own>(
        x0: &'own shardwright_passes::Program,
        x1: &shardwright_comm::Cluster,
        x2: &[usize],
    ) -> Result<Vec<f64>, shardwright_ir::Error> {
        <shardwright_passes::Program>::seconds(x0, x1, x2)
    }
    fn mesh<'own>(x0: &'own shardwright_passes::Program) -> &'own shardwright_ir::Mesh {
        <shardwright_passes::Program>::mesh(x0)
    }
    fn sizes<'own>(x0: &'own shardwright_passes::Program) -> &'own [shardwright_ir::RunTimeSize] {
        <shardwright_passes::Program>::sizes(x0)
    }
    fn buffers<'own>(x0: &'own shardwright_passes::Program) -> &'own [shardwright_passes::Buffer] {
        <shardwright_passes::Program>::buffers(x0)
    }
    fn instructions<'own>(x0: &'own shardwright_passes::Program) -> &'own [shardwright_passes::Instruction] {
        <shardwright_passes::Program>::instructions(x0)
    }
    fn inputs<'own>(x0: &'own shardwright_passes::Program) -> &'own [(String, shardwright_ir::TensorType)] {
        <shardwright_passes::Program>::inputs(x0)
    }
    fn outputs<'own>(x0: &'own shardwright_passes::Program) -> &'own [(String, usize)] {
        <shardwright_passes::Program>::outputs(x0)
    }
    fn memory<'own>(x0: &'own shardwright_passes::Program) -> shardwright_passes::Memory {
        <shardwright_passes::Program>::memory(x0)
    }
    fn is_for_cpu<'own>(x0: &'own shardwright_passes::Program) -> bool {
        <shardwright_passes::Program>::is_for_cpu(x0)
    }
    fn training<'own>(x0: &'own shardwright_passes::Program) -> Option<&'own shardwright_passes::TrainingStep> {
        <shardwright_passes::Program>::training(x0)
    }
    fn count<'own>(x0: &'own shardwright_passes::Program, x1: shardwright_ir::Collective) -> usize {
        <shardwright_passes::Program>::count(x0, x1)
    }
    fn hop<'a>(
        x0: &'a shardwright_passes::Program,
        x1: &'a shardwright_passes::Instruction,
    ) -> Option<shardwright_comm::Hop<'a>> {
        <shardwright_passes::Program>::hop(x0, x1)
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
        has::<shardwright_passes::Program>();
    }
}

mod Source {
    use crate::{same, type_of};
    fn variants(x: shardwright_passes::Source) {
        match &x {
            shardwright_passes::Source::Input { 0: field0 } => {
                same::<String>(type_of(field0));
            }
            shardwright_passes::Source::Parameter { 0: field0 } => {
                same::<String>(type_of(field0));
            }
            shardwright_passes::Source::State => {}
            shardwright_passes::Source::Master { 0: field0 } => {
                same::<String>(type_of(field0));
            }
            shardwright_passes::Source::Moment => {}
            shardwright_passes::Source::Gradient => {}
            _ => {}
        }
    }
    fn lasts<'own>(x0: &'own shardwright_passes::Source) -> bool {
        <shardwright_passes::Source>::lasts(x0)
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
                + Eq,
        >() {
        }
        has::<shardwright_passes::Source>();
    }
}

mod Trained {
    use crate::{same, type_of};
    fn fields(x: shardwright_passes::Trained) {
        let shardwright_passes::Trained { name, weight, gradient, moments, .. } = &x;
        same::<String>(type_of(name));
        same::<usize>(type_of(weight));
        same::<usize>(type_of(gradient));
        same::<Vec<usize>>(type_of(moments));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_passes::Trained>();
    }
}

mod TrainingStep {
    use crate::{same, type_of};
    fn fields(x: shardwright_passes::TrainingStep) {
        let shardwright_passes::TrainingStep { training, scales_loss, weights, squares, exposure, .. } = &x;
        same::<shardwright_ir::Training>(type_of(training));
        same::<bool>(type_of(scales_loss));
        same::<Vec<shardwright_passes::Trained>>(type_of(weights));
        same::<usize>(type_of(squares));
        same::<f64>(type_of(exposure));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_passes::TrainingStep>();
    }
}

mod When {
    use crate::{same, type_of};
    fn variants(x: shardwright_passes::When) {
        match &x {
            shardwright_passes::When::Always => {}
            shardwright_passes::When::First => {}
            shardwright_passes::When::Last => {}
            _ => {}
        }
    }
    fn includes(x0: shardwright_passes::When, x1: bool, x2: bool) -> bool {
        <shardwright_passes::When>::includes(x0, x1, x2)
    }
    fn times(x0: shardwright_passes::When, x1: usize) -> usize {
        <shardwright_passes::When>::times(x0, x1)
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
        has::<shardwright_passes::When>();
    }
}

mod check {
    use crate::{same, type_of};
    fn check(x0: &shardwright_ir::Graph, x1: &shardwright_ir::Plan) -> Result<(), shardwright_ir::Error> {
        shardwright_passes::check(x0, x1)
    }
}
