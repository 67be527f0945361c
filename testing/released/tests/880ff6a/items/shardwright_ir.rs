//! The released items of `shardwright_ir`. `rust_items.py` wrote this file; never edit it.

mod Axis {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Axis) {
        let shardwright_ir::Axis { .. } = &x;
    }
    fn index(x0: shardwright_ir::Axis) -> usize {
        <shardwright_ir::Axis>::index(x0)
    }
    fn size(x0: shardwright_ir::Axis) -> usize {
        <shardwright_ir::Axis>::size(x0)
    }
    fn is_whole(x0: shardwright_ir::Axis) -> bool {
        <shardwright_ir::Axis>::is_whole(x0)
    }
    fn whole(x0: shardwright_ir::Axis) -> shardwright_ir::Axis {
        <shardwright_ir::Axis>::whole(x0)
    }
    fn halves(x0: shardwright_ir::Axis, x1: usize) -> Option<(shardwright_ir::Axis, shardwright_ir::Axis)> {
        <shardwright_ir::Axis>::halves(x0, x1)
    }
    fn complement(x0: shardwright_ir::Axis) -> Option<shardwright_ir::Axis> {
        <shardwright_ir::Axis>::complement(x0)
    }
    fn is_major(x0: shardwright_ir::Axis) -> bool {
        <shardwright_ir::Axis>::is_major(x0)
    }
    fn overlaps(x0: shardwright_ir::Axis, x1: shardwright_ir::Axis) -> bool {
        <shardwright_ir::Axis>::overlaps(x0, x1)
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
                + PartialOrd
                + Ord,
        >() {
        }
        has::<shardwright_ir::Axis>();
    }
}

mod Binary {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Binary) {
        match &x {
            shardwright_ir::Binary::Add => {}
            shardwright_ir::Binary::Sub => {}
            shardwright_ir::Binary::Mul => {}
            shardwright_ir::Binary::Div => {}
            shardwright_ir::Binary::Max => {}
            shardwright_ir::Binary::Min => {}
            shardwright_ir::Binary::Pow => {}
            shardwright_ir::Binary::Rem => {}
            shardwright_ir::Binary::Mod => {}
            shardwright_ir::Binary::Equal => {}
            shardwright_ir::Binary::Less => {}
            shardwright_ir::Binary::LessOrEqual => {}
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
        has::<shardwright_ir::Binary>();
    }
}

mod Builder {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Builder) {
        let shardwright_ir::Builder { .. } = &x;
    }
    fn constant<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: impl Into<shardwright_ir::Literal>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::constant(x0, x1)
    }
    fn choose<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::choose(x0, x1, x2, x3)
    }
    fn expand<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: impl IntoIterator<Item = impl Into<shardwright_ir::Size>>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::expand(x0, x1, x2)
    }
    fn gather<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::gather(x0, x1, x2, x3)
    }
    fn gather_nd<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::gather_nd(x0, x1, x2, x3)
    }
    fn cumulative_sum<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::cumulative_sum(x0, x1, x2)
    }
    fn product<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::product(x0, x1, x2)
    }
    fn arg_extreme<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: usize,
        x3: bool,
        x4: bool,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::arg_extreme(x0, x1, x2, x3, x4)
    }
    fn conv<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: Option<shardwright_ir::ValueId>,
        x4: shardwright_ir::Window,
        x5: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::conv(x0, x1, x2, x3, x4, x5)
    }
    fn pool<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::Pooling,
        x2: shardwright_ir::ValueId,
        x3: shardwright_ir::Window,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::pool(x0, x1, x2, x3)
    }
    fn batch_norm<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: [shardwright_ir::ValueId; 4],
        x3: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::batch_norm(x0, x1, x2, x3)
    }
    fn new() -> shardwright_ir::Builder {
        <shardwright_ir::Builder>::new()
    }
    fn size<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: usize,
    ) -> Result<shardwright_ir::Size, shardwright_ir::Error> {
        <shardwright_ir::Builder>::size(x0, x1, x2)
    }
    fn module<'own, T>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: impl FnOnce(&mut shardwright_ir::Builder) -> T,
    ) -> T {
        <shardwright_ir::Builder>::module(x0, x1, x2)
    }
    fn at<'own>(x0: &'own mut shardwright_ir::Builder, x1: &str) -> &'own mut shardwright_ir::Builder {
        <shardwright_ir::Builder>::at(x0, x1)
    }
    fn ty<'own>(x0: &'own shardwright_ir::Builder, x1: shardwright_ir::ValueId) -> &'own shardwright_ir::TensorType {
        <shardwright_ir::Builder>::ty(x0, x1)
    }
    fn input<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: shardwright_ir::DType,
        x3: impl IntoIterator<Item = impl Into<shardwright_ir::Size>>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::input(x0, x1, x2, x3)
    }
    fn parameter<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: shardwright_ir::DType,
        x3: impl IntoIterator<Item = usize>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::parameter(x0, x1, x2, x3)
    }
    fn state<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: shardwright_ir::DType,
        x3: impl IntoIterator<Item = impl Into<shardwright_ir::Size>>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::state(x0, x1, x2, x3)
    }
    fn unary<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::Unary,
        x2: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::unary(x0, x1, x2)
    }
    fn binary<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::Binary,
        x2: shardwright_ir::ValueId,
        x3: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::binary(x0, x1, x2, x3)
    }
    fn cast<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::DType,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::cast(x0, x1, x2)
    }
    fn matmul<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::matmul(x0, x1, x2)
    }
    fn add_matmul<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: shardwright_ir::ValueId,
        x4: f32,
        x5: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::add_matmul(x0, x1, x2, x3, x4, x5)
    }
    fn linear<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: Option<shardwright_ir::ValueId>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::linear(x0, x1, x2, x3)
    }
    fn gemm<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: [shardwright_ir::ValueId; 2],
        x2: bool,
        x3: f32,
        x4: Option<(shardwright_ir::ValueId, f32)>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::gemm(x0, x1, x2, x3, x4)
    }
    fn reduce<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::Reduction,
        x2: shardwright_ir::ValueId,
        x3: &[usize],
        x4: bool,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::reduce(x0, x1, x2, x3, x4)
    }
    fn mean<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: &[usize],
        x3: bool,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::mean(x0, x1, x2, x3)
    }
    fn softmax<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::softmax(x0, x1, x2)
    }
    fn rms_norm<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::rms_norm(x0, x1, x2, x3)
    }
    fn layer_norm<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: Option<shardwright_ir::ValueId>,
        x4: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::layer_norm(x0, x1, x2, x3, x4)
    }
    fn reshape<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: impl IntoIterator<Item = impl Into<shardwright_ir::Size>>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::reshape(x0, x1, x2)
    }
    fn transpose<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: &[usize],
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::transpose(x0, x1, x2)
    }
    fn slice<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: usize,
        x3: std::ops::Range<usize>,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::slice(x0, x1, x2, x3)
    }
    fn concat<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &[shardwright_ir::ValueId],
        x2: usize,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::concat(x0, x1, x2)
    }
    fn embedding<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: shardwright_ir::DType,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::embedding(x0, x1, x2, x3)
    }
    fn select<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::select(x0, x1, x2)
    }
    fn rotary<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: &[f32],
        x4: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::rotary(x0, x1, x2, x3, x4)
    }
    fn attention<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: [shardwright_ir::ValueId; 3],
        x2: Option<shardwright_ir::ValueId>,
        x3: shardwright_ir::Mask,
        x4: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::attention(x0, x1, x2, x3, x4)
    }
    fn attention_with_dropout<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: [shardwright_ir::ValueId; 3],
        x2: shardwright_ir::Mask,
        x3: f32,
        x4: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::attention_with_dropout(x0, x1, x2, x3, x4)
    }
    fn dropout<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: f32,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::dropout(x0, x1, x2)
    }
    fn cross_entropy<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::cross_entropy(x0, x1, x2)
    }
    fn cache_write<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::ValueId,
        x3: shardwright_ir::ValueId,
    ) -> Result<shardwright_ir::ValueId, shardwright_ir::Error> {
        <shardwright_ir::Builder>::cache_write(x0, x1, x2, x3)
    }
    fn output<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: shardwright_ir::ValueId,
    ) -> Result<(), shardwright_ir::Error> {
        <shardwright_ir::Builder>::output(x0, x1, x2)
    }
    fn batched_output<'own>(
        x0: &'own mut shardwright_ir::Builder,
        x1: &str,
        x2: shardwright_ir::ValueId,
    ) -> Result<(), shardwright_ir::Error> {
        <shardwright_ir::Builder>::batched_output(x0, x1, x2)
    }
    fn finish(x0: shardwright_ir::Builder) -> Result<shardwright_ir::Graph, shardwright_ir::Error> {
        <shardwright_ir::Builder>::finish(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::fmt::Debug + Default,
        >() {
        }
        has::<shardwright_ir::Builder>();
    }
}

mod Collective {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Collective) {
        match &x {
            shardwright_ir::Collective::AllReduce => {}
            shardwright_ir::Collective::AllGather => {}
            shardwright_ir::Collective::ReduceScatter => {}
            shardwright_ir::Collective::AllToAll => {}
            shardwright_ir::Collective::Permute => {}
            _ => {}
        }
    }
    const _: &[shardwright_ir::Collective] = <shardwright_ir::Collective>::ALL;
    const fn key(x0: shardwright_ir::Collective) -> &'static str {
        <shardwright_ir::Collective>::key(x0)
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
                + PartialOrd
                + Ord
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_ir::Collective>();
    }
}

mod DType {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::DType) {
        match &x {
            shardwright_ir::DType::F32 => {}
            shardwright_ir::DType::Bf16 => {}
            shardwright_ir::DType::F16 => {}
            shardwright_ir::DType::I32 => {}
            shardwright_ir::DType::I64 => {}
            shardwright_ir::DType::U8 => {}
            shardwright_ir::DType::Bool => {}
            _ => {}
        }
    }
    const fn bytes(x0: shardwright_ir::DType) -> usize {
        <shardwright_ir::DType>::bytes(x0)
    }
    const fn is_float(x0: shardwright_ir::DType) -> bool {
        <shardwright_ir::DType>::is_float(x0)
    }
    fn widen(x0: shardwright_ir::DType, x1: &[u8], x2: &mut [f32]) {
        <shardwright_ir::DType>::widen(x0, x1, x2)
    }
    fn narrow(x0: shardwright_ir::DType, x1: &[f32], x2: &mut [u8]) {
        <shardwright_ir::DType>::narrow(x0, x1, x2)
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
                + PartialOrd
                + Ord
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_ir::DType>();
    }
}

mod Demand {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Demand) {
        match &x {
            shardwright_ir::Demand::Layout { 0: field0 } => {
                same::<shardwright_ir::Layout>(type_of(field0));
            }
            shardwright_ir::Demand::Held { 0: field0, 1: field1 } => {
                same::<shardwright_ir::Axis>(type_of(field0));
                same::<shardwright_ir::Placement>(type_of(field1));
            }
            shardwright_ir::Demand::Reached { 0: field0, 1: field1 } => {
                same::<shardwright_ir::Axis>(type_of(field0));
                same::<shardwright_ir::Placement>(type_of(field1));
            }
            shardwright_ir::Demand::Chunked { 0: field0, 1: field1 } => {
                same::<shardwright_ir::Axis>(type_of(field0));
                same::<usize>(type_of(field1));
            }
            shardwright_ir::Demand::Read { 0: field0, 1: field1 } => {
                same::<shardwright_ir::Axis>(type_of(field0));
                same::<shardwright_ir::Placement>(type_of(field1));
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::Demand>();
    }
}

mod Error {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Error) {
        let shardwright_ir::Error { .. } = &x;
    }
    fn new(x0: impl Into<String>) -> shardwright_ir::Error {
        <shardwright_ir::Error>::new(x0)
    }
    fn with_help(x0: shardwright_ir::Error, x1: impl Into<String>) -> shardwright_ir::Error {
        <shardwright_ir::Error>::with_help(x0, x1)
    }
    fn within(x0: shardwright_ir::Error, x1: impl std::fmt::Display) -> shardwright_ir::Error {
        <shardwright_ir::Error>::within(x0, x1)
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
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::Error>();
    }
}

mod Factor {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Factor) {
        let shardwright_ir::Factor { size, role, positional, .. } = &x;
        same::<shardwright_ir::Size>(type_of(size));
        same::<shardwright_ir::Role>(type_of(role));
        same::<bool>(type_of(positional));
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
        has::<shardwright_ir::Factor>();
    }
}

mod GradientPlan {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::GradientPlan) {
        let shardwright_ir::GradientPlan { operands, result, zero, regathers, .. } = &x;
        same::<Vec<Option<shardwright_ir::Route>>>(type_of(operands));
        same::<shardwright_ir::Route>(type_of(result));
        same::<Option<shardwright_ir::Zero>>(type_of(zero));
        same::<bool>(type_of(regathers));
    }
    fn new(x0: Vec<Option<shardwright_ir::Route>>, x1: shardwright_ir::Route) -> shardwright_ir::GradientPlan {
        <shardwright_ir::GradientPlan>::new(x0, x1)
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::GradientPlan>();
    }
}

mod Graph {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Graph) {
        let shardwright_ir::Graph { .. } = &x;
    }
    fn values<'own>(
        x0: &'own shardwright_ir::Graph,
    ) -> impl DoubleEndedIterator<Item = shardwright_ir::ValueId> + ExactSizeIterator + use<> {
        <shardwright_ir::Graph>::values(x0)
    }
    fn node<'own>(x0: &'own shardwright_ir::Graph, x1: shardwright_ir::ValueId) -> &'own shardwright_ir::Node {
        <shardwright_ir::Graph>::node(x0, x1)
    }
    fn ty<'own>(x0: &'own shardwright_ir::Graph, x1: shardwright_ir::ValueId) -> &'own shardwright_ir::TensorType {
        <shardwright_ir::Graph>::ty(x0, x1)
    }
    fn users<'own>(
        x0: &'own shardwright_ir::Graph,
        x1: shardwright_ir::ValueId,
    ) -> impl Iterator<Item = (shardwright_ir::ValueId, usize)> {
        <shardwright_ir::Graph>::users(x0, x1)
    }
    fn outputs<'own>(x0: &'own shardwright_ir::Graph) -> &'own [shardwright_ir::Output] {
        <shardwright_ir::Graph>::outputs(x0)
    }
    fn sizes<'own>(x0: &'own shardwright_ir::Graph) -> &'own [shardwright_ir::RunTimeSize] {
        <shardwright_ir::Graph>::sizes(x0)
    }
    fn parameters<'own>(x0: &'own shardwright_ir::Graph) -> impl Iterator<Item = shardwright_ir::ValueId> {
        <shardwright_ir::Graph>::parameters(x0)
    }
    fn find<'own>(x0: &'own shardwright_ir::Graph, x1: &str) -> Option<shardwright_ir::ValueId> {
        <shardwright_ir::Graph>::find(x0, x1)
    }
    fn types<'own>(
        x0: &'own shardwright_ir::Graph,
        x1: shardwright_ir::ValueId,
    ) -> smallvec::SmallVec<[&'own shardwright_ir::TensorType; 5]> {
        <shardwright_ir::Graph>::types(x0, x1)
    }
    fn signature<'own>(x0: &'own shardwright_ir::Graph, x1: shardwright_ir::ValueId) -> shardwright_ir::Signature {
        <shardwright_ir::Graph>::signature(x0, x1)
    }
    fn describe<'own>(x0: &'own shardwright_ir::Graph, x1: shardwright_ir::ValueId) -> String {
        <shardwright_ir::Graph>::describe(x0, x1)
    }
    fn modules<'own>(x0: &'own shardwright_ir::Graph) -> Vec<shardwright_ir::Module> {
        <shardwright_ir::Graph>::modules(x0)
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
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::Graph>();
    }
}

mod Layout {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Layout) {
        let shardwright_ir::Layout { .. } = &x;
    }
    fn shard<'own>(
        x0: &'own shardwright_ir::Layout,
        x1: &shardwright_ir::TensorType,
        x2: &shardwright_ir::Mesh,
        x3: usize,
    ) -> shardwright_ir::Shard {
        <shardwright_ir::Layout>::shard(x0, x1, x2, x3)
    }
    fn parse(
        x0: &str,
        x1: &shardwright_ir::TensorType,
        x2: &shardwright_ir::Mesh,
    ) -> Result<shardwright_ir::Layout, shardwright_ir::Error> {
        <shardwright_ir::Layout>::parse(x0, x1, x2)
    }
    fn from_placements(
        x0: &[shardwright_ir::Placement],
        x1: &shardwright_ir::TensorType,
        x2: &shardwright_ir::Mesh,
    ) -> Result<shardwright_ir::Layout, shardwright_ir::Error> {
        <shardwright_ir::Layout>::from_placements(x0, x1, x2)
    }
    fn placements<'own>(x0: &'own shardwright_ir::Layout, x1: &shardwright_ir::Mesh) -> Vec<shardwright_ir::Placement> {
        <shardwright_ir::Layout>::placements(x0, x1)
    }
    fn text<'own>(
        x0: &'own shardwright_ir::Layout,
        x1: &shardwright_ir::TensorType,
        x2: &shardwright_ir::Mesh,
    ) -> String {
        <shardwright_ir::Layout>::text(x0, x1, x2)
    }
    fn replicated() -> shardwright_ir::Layout {
        <shardwright_ir::Layout>::replicated()
    }
    fn new(
        x0: &shardwright_ir::TensorType,
        x1: impl IntoIterator<Item = shardwright_ir::Split>,
    ) -> Result<shardwright_ir::Layout, shardwright_ir::Error> {
        <shardwright_ir::Layout>::new(x0, x1)
    }
    fn with_split<'own>(
        x0: &'own shardwright_ir::Layout,
        x1: &shardwright_ir::TensorType,
        x2: shardwright_ir::Split,
    ) -> Option<shardwright_ir::Layout> {
        <shardwright_ir::Layout>::with_split(x0, x1, x2)
    }
    fn with_pending<'own>(
        x0: &'own shardwright_ir::Layout,
        x1: shardwright_ir::Reduction,
        x2: impl IntoIterator<Item = shardwright_ir::Axis>,
    ) -> Result<shardwright_ir::Layout, shardwright_ir::Error> {
        <shardwright_ir::Layout>::with_pending(x0, x1, x2)
    }
    fn resolved<'own>(x0: &'own shardwright_ir::Layout) -> shardwright_ir::Layout {
        <shardwright_ir::Layout>::resolved(x0)
    }
    fn splits<'own>(x0: &'own shardwright_ir::Layout) -> &'own [shardwright_ir::Split] {
        <shardwright_ir::Layout>::splits(x0)
    }
    fn pending<'own>(x0: &'own shardwright_ir::Layout) -> &'own [shardwright_ir::Axis] {
        <shardwright_ir::Layout>::pending(x0)
    }
    fn reduction<'own>(x0: &'own shardwright_ir::Layout) -> Option<shardwright_ir::Reduction> {
        <shardwright_ir::Layout>::reduction(x0)
    }
    fn is_split_on<'own>(x0: &'own shardwright_ir::Layout, x1: shardwright_ir::Axis) -> bool {
        <shardwright_ir::Layout>::is_split_on(x0, x1)
    }
    fn is_pending_on<'own>(x0: &'own shardwright_ir::Layout, x1: shardwright_ir::Axis) -> bool {
        <shardwright_ir::Layout>::is_pending_on(x0, x1)
    }
    fn placement<'own>(x0: &'own shardwright_ir::Layout, x1: shardwright_ir::Axis) -> shardwright_ir::Placement {
        <shardwright_ir::Layout>::placement(x0, x1)
    }
    fn suits<'own>(
        x0: &'own shardwright_ir::Layout,
        x1: &shardwright_ir::TensorType,
        x2: &shardwright_ir::Mesh,
    ) -> bool {
        <shardwright_ir::Layout>::suits(x0, x1, x2)
    }
    fn local_shape<'own>(
        x0: &'own shardwright_ir::Layout,
        x1: &shardwright_ir::TensorType,
        x2: &[usize],
    ) -> shardwright_ir::Shape {
        <shardwright_ir::Layout>::local_shape(x0, x1, x2)
    }
    fn local_bytes<'own>(x0: &'own shardwright_ir::Layout, x1: &shardwright_ir::TensorType, x2: &[usize]) -> u64 {
        <shardwright_ir::Layout>::local_bytes(x0, x1, x2)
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
                + std::hash::Hash
                + PartialOrd
                + Ord,
        >() {
        }
        has::<shardwright_ir::Layout>();
    }
}

mod Literal {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Literal) {
        let shardwright_ir::Literal { .. } = &x;
    }
    fn tensor<'own>(x0: &'own shardwright_ir::Literal) -> &'own shardwright_ir::Tensor {
        <shardwright_ir::Literal>::tensor(x0)
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + From<shardwright_ir::Tensor>
                + PartialEq
                + Eq
                + std::hash::Hash
                + std::fmt::Debug,
        >() {
        }
        has::<shardwright_ir::Literal>();
    }
}

mod MAX_AXES {
    use crate::{same, type_of};
    const _: usize = shardwright_ir::MAX_AXES;
}

mod MAX_DIMS {
    use crate::{same, type_of};
    const _: usize = shardwright_ir::MAX_DIMS;
}

mod MAX_ELEMENTS {
    use crate::{same, type_of};
    const _: usize = shardwright_ir::MAX_ELEMENTS;
}

mod MAX_NODES {
    use crate::{same, type_of};
    const _: usize = shardwright_ir::MAX_NODES;
}

mod MAX_RANKS {
    use crate::{same, type_of};
    const _: usize = shardwright_ir::MAX_RANKS;
}

mod Mask {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Mask) {
        match &x {
            shardwright_ir::Mask::None => {}
            shardwright_ir::Mask::Causal => {}
            shardwright_ir::Mask::Window { 0: field0 } => {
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
                + Eq,
        >() {
        }
        has::<shardwright_ir::Mask>();
    }
}

mod Mesh {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Mesh) {
        let shardwright_ir::Mesh { .. } = &x;
    }
    fn new(
        x0: impl IntoIterator<Item = (impl Into<String>, usize)>,
    ) -> Result<shardwright_ir::Mesh, shardwright_ir::Error> {
        <shardwright_ir::Mesh>::new(x0)
    }
    fn with_device_order(
        x0: shardwright_ir::Mesh,
        x1: Vec<usize>,
    ) -> Result<shardwright_ir::Mesh, shardwright_ir::Error> {
        <shardwright_ir::Mesh>::with_device_order(x0, x1)
    }
    fn ranks<'own>(x0: &'own shardwright_ir::Mesh) -> usize {
        <shardwright_ir::Mesh>::ranks(x0)
    }
    fn device<'own>(x0: &'own shardwright_ir::Mesh, x1: usize) -> usize {
        <shardwright_ir::Mesh>::device(x0, x1)
    }
    fn axes<'own>(
        x0: &'own shardwright_ir::Mesh,
    ) -> impl DoubleEndedIterator<Item = shardwright_ir::Axis> + ExactSizeIterator + Clone {
        <shardwright_ir::Mesh>::axes(x0)
    }
    fn axis<'own>(x0: &'own shardwright_ir::Mesh, x1: &str) -> Result<shardwright_ir::Axis, shardwright_ir::Error> {
        <shardwright_ir::Mesh>::axis(x0, x1)
    }
    fn name<'own>(x0: &'own shardwright_ir::Mesh, x1: shardwright_ir::Axis) -> String {
        <shardwright_ir::Mesh>::name(x0, x1)
    }
    fn contains<'own>(x0: &'own shardwright_ir::Mesh, x1: shardwright_ir::Axis) -> bool {
        <shardwright_ir::Mesh>::contains(x0, x1)
    }
    fn coordinate<'own>(x0: &'own shardwright_ir::Mesh, x1: usize, x2: shardwright_ir::Axis) -> usize {
        <shardwright_ir::Mesh>::coordinate(x0, x1, x2)
    }
    fn moved<'own>(x0: &'own shardwright_ir::Mesh, x1: usize, x2: shardwright_ir::Axis, x3: usize) -> usize {
        <shardwright_ir::Mesh>::moved(x0, x1, x2, x3)
    }
    fn group<'own>(x0: &'own shardwright_ir::Mesh, x1: usize, x2: &[shardwright_ir::Axis]) -> Vec<usize> {
        <shardwright_ir::Mesh>::group(x0, x1, x2)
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
                + std::hash::Hash
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_ir::Mesh>();
    }
}

mod Module {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Module) {
        let shardwright_ir::Module { path, ops, parameters, inputs, outputs, .. } = &x;
        same::<String>(type_of(path));
        same::<Vec<shardwright_ir::ValueId>>(type_of(ops));
        same::<Vec<shardwright_ir::ValueId>>(type_of(parameters));
        same::<Vec<shardwright_ir::ValueId>>(type_of(inputs));
        same::<Vec<shardwright_ir::ValueId>>(type_of(outputs));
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
        has::<shardwright_ir::Module>();
    }
}

mod Move {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Move) {
        match &x {
            shardwright_ir::Move::Slice => {}
            shardwright_ir::Move::Defer => {}
            shardwright_ir::Move::Collective { 0: field0 } => {
                same::<shardwright_ir::Collective>(type_of(field0));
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
                + std::hash::Hash
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_ir::Move>();
    }
}

mod Node {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Node) {
        let shardwright_ir::Node { .. } = &x;
    }
    fn op<'own>(x0: &'own shardwright_ir::Node) -> &'own shardwright_ir::Op {
        <shardwright_ir::Node>::op(x0)
    }
    fn operands<'own>(x0: &'own shardwright_ir::Node) -> &'own [shardwright_ir::ValueId] {
        <shardwright_ir::Node>::operands(x0)
    }
    fn ty<'own>(x0: &'own shardwright_ir::Node) -> &'own shardwright_ir::TensorType {
        <shardwright_ir::Node>::ty(x0)
    }
    fn path<'own>(x0: &'own shardwright_ir::Node) -> &'own str {
        <shardwright_ir::Node>::path(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_ir::Node>();
    }
}

mod NodePlan {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::NodePlan) {
        let shardwright_ir::NodePlan { operands, result, gradient, recompute, .. } = &x;
        same::<Vec<shardwright_ir::Route>>(type_of(operands));
        same::<shardwright_ir::Route>(type_of(result));
        same::<Option<shardwright_ir::GradientPlan>>(type_of(gradient));
        same::<shardwright_ir::Recompute>(type_of(recompute));
    }
    fn new(x0: Vec<shardwright_ir::Route>, x1: shardwright_ir::Route) -> shardwright_ir::NodePlan {
        <shardwright_ir::NodePlan>::new(x0, x1)
    }
    fn stored<'own>(x0: &'own shardwright_ir::NodePlan) -> &'own shardwright_ir::Layout {
        <shardwright_ir::NodePlan>::stored(x0)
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::NodePlan>();
    }
}

mod Op {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Op) {
        match &x {
            shardwright_ir::Op::Input => {}
            shardwright_ir::Op::Parameter => {}
            shardwright_ir::Op::State => {}
            shardwright_ir::Op::Unary { 0: field0 } => {
                same::<shardwright_ir::Unary>(type_of(field0));
            }
            shardwright_ir::Op::Binary { 0: field0 } => {
                same::<shardwright_ir::Binary>(type_of(field0));
            }
            shardwright_ir::Op::Cast { 0: field0 } => {
                same::<shardwright_ir::DType>(type_of(field0));
            }
            shardwright_ir::Op::MatMul { transposed, alpha, beta, .. } => {
                same::<bool>(type_of(transposed));
                same::<shardwright_ir::Scalar>(type_of(alpha));
                same::<shardwright_ir::Scalar>(type_of(beta));
            }
            shardwright_ir::Op::Reduce { reduction, mean, dims, keep, .. } => {
                same::<shardwright_ir::Reduction>(type_of(reduction));
                same::<bool>(type_of(mean));
                same::<Vec<usize>>(type_of(dims));
                same::<bool>(type_of(keep));
            }
            shardwright_ir::Op::Softmax { dim, .. } => {
                same::<usize>(type_of(dim));
            }
            shardwright_ir::Op::Norm { centred, epsilon, .. } => {
                same::<bool>(type_of(centred));
                same::<shardwright_ir::Scalar>(type_of(epsilon));
            }
            shardwright_ir::Op::Reshape => {}
            shardwright_ir::Op::Transpose { order, .. } => {
                same::<Vec<usize>>(type_of(order));
            }
            shardwright_ir::Op::Slice { dim, start, end, .. } => {
                same::<usize>(type_of(dim));
                same::<usize>(type_of(start));
                same::<usize>(type_of(end));
            }
            shardwright_ir::Op::Concat { dim, .. } => {
                same::<usize>(type_of(dim));
            }
            shardwright_ir::Op::Embedding => {}
            shardwright_ir::Op::Select => {}
            shardwright_ir::Op::Rotary { frequencies, scale, .. } => {
                same::<std::sync::Arc<[shardwright_ir::Scalar]>>(type_of(frequencies));
                same::<shardwright_ir::Scalar>(type_of(scale));
            }
            shardwright_ir::Op::Attention { scale, causal, window, dropout, .. } => {
                same::<shardwright_ir::Scalar>(type_of(scale));
                same::<bool>(type_of(causal));
                same::<Option<usize>>(type_of(window));
                same::<shardwright_ir::Scalar>(type_of(dropout));
            }
            shardwright_ir::Op::CacheWrite => {}
            shardwright_ir::Op::Dropout { rate, .. } => {
                same::<shardwright_ir::Scalar>(type_of(rate));
            }
            shardwright_ir::Op::LogitMax => {}
            shardwright_ir::Op::LogitSum => {}
            shardwright_ir::Op::CrossEntropy => {}
            shardwright_ir::Op::Constant { 0: field0 } => {
                same::<shardwright_ir::Literal>(type_of(field0));
            }
            shardwright_ir::Op::Where => {}
            shardwright_ir::Op::Expand => {}
            shardwright_ir::Op::Gather { dim, .. } => {
                same::<usize>(type_of(dim));
            }
            shardwright_ir::Op::GatherNd { batch_dims, .. } => {
                same::<usize>(type_of(batch_dims));
            }
            shardwright_ir::Op::CumSum { dim, .. } => {
                same::<usize>(type_of(dim));
            }
            shardwright_ir::Op::Product { dim, .. } => {
                same::<usize>(type_of(dim));
            }
            shardwright_ir::Op::ArgExtreme { dim, largest, last, .. } => {
                same::<usize>(type_of(dim));
                same::<bool>(type_of(largest));
                same::<bool>(type_of(last));
            }
            shardwright_ir::Op::Conv { window, groups, .. } => {
                same::<std::sync::Arc<shardwright_ir::Window>>(type_of(window));
                same::<usize>(type_of(groups));
            }
            shardwright_ir::Op::Pool { pooling, window, .. } => {
                same::<shardwright_ir::Pooling>(type_of(pooling));
                same::<std::sync::Arc<shardwright_ir::Window>>(type_of(window));
            }
            shardwright_ir::Op::BatchNorm { epsilon, .. } => {
                same::<shardwright_ir::Scalar>(type_of(epsilon));
            }
            _ => {}
        }
    }
    fn signature<'own>(
        x0: &'own shardwright_ir::Op,
        x1: &[&shardwright_ir::TensorType],
        x2: &shardwright_ir::TensorType,
    ) -> shardwright_ir::Signature {
        <shardwright_ir::Op>::signature(x0, x1, x2)
    }
    fn is_source<'own>(x0: &'own shardwright_ir::Op) -> bool {
        <shardwright_ir::Op>::is_source(x0)
    }
    fn reuses_operand<'own>(x0: &'own shardwright_ir::Op) -> bool {
        <shardwright_ir::Op>::reuses_operand(x0)
    }
    fn updates_in_place<'own>(x0: &'own shardwright_ir::Op) -> bool {
        <shardwright_ir::Op>::updates_in_place(x0)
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
                + std::hash::Hash
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::Op>();
    }
}

mod Optimizer {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Optimizer) {
        match &x {
            shardwright_ir::Optimizer::AdamW => {}
            shardwright_ir::Optimizer::Sgd => {}
            _ => {}
        }
    }
    const fn moments(x0: shardwright_ir::Optimizer) -> usize {
        <shardwright_ir::Optimizer>::moments(x0)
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
                + std::hash::Hash
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_ir::Optimizer>();
    }
}

mod Output {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Output) {
        let shardwright_ir::Output { name, value, batched, .. } = &x;
        same::<String>(type_of(name));
        same::<shardwright_ir::ValueId>(type_of(value));
        same::<bool>(type_of(batched));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_ir::Output>();
    }
}

mod Pattern {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Pattern) {
        let shardwright_ir::Pattern { .. } = &x;
    }
    fn matches<'own>(x0: &'own shardwright_ir::Pattern, x1: &str) -> bool {
        <shardwright_ir::Pattern>::matches(x0, x1)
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
                + std::str::FromStr<Err = shardwright_ir::Error>
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::Pattern>();
    }
}

mod Phase {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Phase) {
        let shardwright_ir::Phase { name, sizes, repeats, .. } = &x;
        same::<String>(type_of(name));
        same::<Vec<usize>>(type_of(sizes));
        same::<usize>(type_of(repeats));
    }
    fn new(x0: impl Into<String>, x1: Vec<usize>, x2: usize) -> shardwright_ir::Phase {
        <shardwright_ir::Phase>::new(x0, x1, x2)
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
        has::<shardwright_ir::Phase>();
    }
}

mod Pin {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Pin) {
        let shardwright_ir::Pin { value, demand, user, .. } = &x;
        same::<shardwright_ir::ValueId>(type_of(value));
        same::<shardwright_ir::Demand>(type_of(demand));
        same::<Option<shardwright_ir::ValueId>>(type_of(user));
    }
    fn new(x0: shardwright_ir::ValueId, x1: shardwright_ir::Demand) -> shardwright_ir::Pin {
        <shardwright_ir::Pin>::new(x0, x1)
    }
    fn read_by(
        x0: shardwright_ir::ValueId,
        x1: shardwright_ir::ValueId,
        x2: shardwright_ir::Axis,
        x3: shardwright_ir::Placement,
    ) -> shardwright_ir::Pin {
        <shardwright_ir::Pin>::read_by(x0, x1, x2, x3)
    }
    fn readers<'own>(
        x0: &'own shardwright_ir::Pin,
        x1: &shardwright_ir::Graph,
    ) -> impl Iterator<Item = (shardwright_ir::ValueId, usize)> {
        <shardwright_ir::Pin>::readers(x0, x1)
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
        has::<shardwright_ir::Pin>();
    }
}

mod Placement {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Placement) {
        match &x {
            shardwright_ir::Placement::Replicate => {}
            shardwright_ir::Placement::Split { 0: field0 } => {
                same::<usize>(type_of(field0));
            }
            shardwright_ir::Placement::Pending { 0: field0 } => {
                same::<shardwright_ir::Reduction>(type_of(field0));
            }
            shardwright_ir::Placement::Strided { dim, parts, unit } => {
                same::<usize>(type_of(dim));
                same::<usize>(type_of(parts));
                same::<usize>(type_of(unit));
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
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>
                + Clone
                + Copy
                + std::fmt::Debug
                + PartialEq
                + Eq
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::Placement>();
    }
}

mod Plan {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Plan) {
        let shardwright_ir::Plan { stages, training, .. } = &x;
        same::<Vec<shardwright_ir::Stage>>(type_of(stages));
        same::<Option<shardwright_ir::Training>>(type_of(training));
    }
    fn new(
        x0: shardwright_ir::Mesh,
        x1: Vec<std::sync::Arc<shardwright_ir::NodePlan>>,
        x2: Vec<shardwright_ir::Route>,
    ) -> shardwright_ir::Plan {
        <shardwright_ir::Plan>::new(x0, x1, x2)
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
        has::<shardwright_ir::Plan>();
    }
}

mod Pooling {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Pooling) {
        match &x {
            shardwright_ir::Pooling::Max => {}
            shardwright_ir::Pooling::Mean => {}
            shardwright_ir::Pooling::MeanWithPadding => {}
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
        has::<shardwright_ir::Pooling>();
    }
}

mod Recompute {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Recompute) {
        match &x {
            shardwright_ir::Recompute::None => {}
            shardwright_ir::Recompute::Selective => {}
            shardwright_ir::Recompute::Full => {}
            _ => {}
        }
    }
    const _: &[shardwright_ir::Recompute] = <shardwright_ir::Recompute>::ALL;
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
                + std::hash::Hash
                + PartialOrd
                + Ord
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_ir::Recompute>();
    }
}

mod Reduction {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Reduction) {
        match &x {
            shardwright_ir::Reduction::Sum => {}
            shardwright_ir::Reduction::Max => {}
            shardwright_ir::Reduction::Min => {}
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
                + std::fmt::Display
                + std::str::FromStr<Err = shardwright_ir::Error>
                + Clone
                + Copy
                + std::fmt::Debug
                + PartialEq
                + Eq
                + std::hash::Hash
                + PartialOrd
                + Ord,
        >() {
        }
        has::<shardwright_ir::Reduction>();
    }
}

mod Role {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Role) {
        match &x {
            shardwright_ir::Role::Free => {}
            shardwright_ir::Role::Reduced { 0: field0 } => {
                same::<shardwright_ir::Reduction>(type_of(field0));
            }
            shardwright_ir::Role::Whole => {}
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
        has::<shardwright_ir::Role>();
    }
}

mod Route {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Route) {
        let shardwright_ir::Route { from, steps, .. } = &x;
        same::<shardwright_ir::Layout>(type_of(from));
        same::<Vec<shardwright_ir::Step>>(type_of(steps));
    }
    fn new(x0: shardwright_ir::Layout, x1: Vec<shardwright_ir::Step>) -> shardwright_ir::Route {
        <shardwright_ir::Route>::new(x0, x1)
    }
    fn to<'own>(x0: &'own shardwright_ir::Route) -> &'own shardwright_ir::Layout {
        <shardwright_ir::Route>::to(x0)
    }
    fn hops<'own>(
        x0: &'own shardwright_ir::Route,
    ) -> impl Iterator<Item = (&'own shardwright_ir::Layout, &'own shardwright_ir::Step)> {
        <shardwright_ir::Route>::hops(x0)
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::Route>();
    }
}

mod RunTimeSize {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::RunTimeSize) {
        let shardwright_ir::RunTimeSize { name, bound, .. } = &x;
        same::<String>(type_of(name));
        same::<usize>(type_of(bound));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_ir::RunTimeSize>();
    }
}

mod Scalar {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Scalar) {
        let shardwright_ir::Scalar { .. } = &x;
    }
    fn get(x0: shardwright_ir::Scalar) -> f32 {
        <shardwright_ir::Scalar>::get(x0)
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
                + PartialEq
                + Eq
                + std::hash::Hash
                + From<f32>
                + std::fmt::Debug,
        >() {
        }
        has::<shardwright_ir::Scalar>();
    }
}

mod Shape {
    use crate::{same, type_of};
    fn alias(x: shardwright_ir::Shape) {
        same::<smallvec::SmallVec<[usize; 8]>>(type_of(&x));
    }
}

mod Shard {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Shard) {
        let shardwright_ir::Shard { .. } = &x;
    }
    fn ranges<'own>(x0: &'own shardwright_ir::Shard, x1: usize) -> &'own [std::ops::Range<usize>] {
        <shardwright_ir::Shard>::ranges(x0, x1)
    }
    fn shape<'own>(x0: &'own shardwright_ir::Shard) -> shardwright_ir::Shape {
        <shardwright_ir::Shard>::shape(x0)
    }
    fn elements<'own>(x0: &'own shardwright_ir::Shard) -> usize {
        <shardwright_ir::Shard>::elements(x0)
    }
    fn offset<'own>(x0: &'own shardwright_ir::Shard) -> shardwright_ir::Shape {
        <shardwright_ir::Shard>::offset(x0)
    }
    fn intersect<'own>(x0: &'own shardwright_ir::Shard, x1: &shardwright_ir::Shard) -> shardwright_ir::Shard {
        <shardwright_ir::Shard>::intersect(x0, x1)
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
        has::<shardwright_ir::Shard>();
    }
}

mod Signature {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Signature) {
        let shardwright_ir::Signature { .. } = &x;
    }
    fn factors<'own>(x0: &'own shardwright_ir::Signature) -> &'own [shardwright_ir::Factor] {
        <shardwright_ir::Signature>::factors(x0)
    }
    fn dim<'own>(x0: &'own shardwright_ir::Signature, x1: usize, x2: usize) -> &'own [usize] {
        <shardwright_ir::Signature>::dim(x0, x1, x2)
    }
    fn linear<'own>(x0: &'own shardwright_ir::Signature) -> &'own [Vec<usize>] {
        <shardwright_ir::Signature>::linear(x0)
    }
    fn addend<'own>(x0: &'own shardwright_ir::Signature) -> Option<usize> {
        <shardwright_ir::Signature>::addend(x0)
    }
    fn uses<'own>(
        x0: &'own shardwright_ir::Signature,
        x1: usize,
    ) -> impl Iterator<Item = (usize, usize, usize, usize)> {
        <shardwright_ir::Signature>::uses(x0, x1)
    }
    fn parts<'own>(
        x0: &'own shardwright_ir::Signature,
        x1: usize,
        x2: &[&shardwright_ir::TensorType],
    ) -> shardwright_ir::Shape {
        <shardwright_ir::Signature>::parts(x0, x1, x2)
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
        has::<shardwright_ir::Signature>();
    }
}

mod Size {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Size) {
        let shardwright_ir::Size { .. } = &x;
    }
    fn bound(x0: shardwright_ir::Size) -> usize {
        <shardwright_ir::Size>::bound(x0)
    }
    fn symbol(x0: shardwright_ir::Size) -> Option<usize> {
        <shardwright_ir::Size>::symbol(x0)
    }
    fn at(x0: shardwright_ir::Size, x1: &[usize]) -> usize {
        <shardwright_ir::Size>::at(x0, x1)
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
                + From<usize>
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::Size>();
    }
}

mod Split {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Split) {
        let shardwright_ir::Split { dim, outer, unit, axis, .. } = &x;
        same::<usize>(type_of(dim));
        same::<usize>(type_of(outer));
        same::<usize>(type_of(unit));
        same::<shardwright_ir::Axis>(type_of(axis));
    }
    fn new(x0: usize, x1: shardwright_ir::Axis) -> shardwright_ir::Split {
        <shardwright_ir::Split>::new(x0, x1)
    }
    fn on_factor(x0: usize, x1: shardwright_ir::Axis, x2: usize, x3: usize) -> shardwright_ir::Split {
        <shardwright_ir::Split>::on_factor(x0, x1, x2, x3)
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
                + PartialOrd
                + Ord,
        >() {
        }
        has::<shardwright_ir::Split>();
    }
}

mod Stage {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Stage) {
        let shardwright_ir::Stage { first_device, mesh, nodes, outputs, .. } = &x;
        same::<usize>(type_of(first_device));
        same::<shardwright_ir::Mesh>(type_of(mesh));
        same::<Vec<std::sync::Arc<shardwright_ir::NodePlan>>>(type_of(nodes));
        same::<Vec<shardwright_ir::Route>>(type_of(outputs));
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
        has::<shardwright_ir::Stage>();
    }
}

mod Step {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Step) {
        let shardwright_ir::Step { kind, axes, to, .. } = &x;
        same::<shardwright_ir::Move>(type_of(kind));
        same::<Vec<shardwright_ir::Axis>>(type_of(axes));
        same::<shardwright_ir::Layout>(type_of(to));
    }
    fn new(
        x0: shardwright_ir::Move,
        x1: Vec<shardwright_ir::Axis>,
        x2: shardwright_ir::Layout,
    ) -> shardwright_ir::Step {
        <shardwright_ir::Step>::new(x0, x1, x2)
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::Step>();
    }
}

mod Tensor {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Tensor) {
        let shardwright_ir::Tensor { .. } = &x;
    }
    fn zeros(x0: shardwright_ir::DType, x1: &[usize]) -> Result<shardwright_ir::Tensor, shardwright_ir::Error> {
        <shardwright_ir::Tensor>::zeros(x0, x1)
    }
    fn from_f32(x0: &[usize], x1: &[f32]) -> Result<shardwright_ir::Tensor, shardwright_ir::Error> {
        <shardwright_ir::Tensor>::from_f32(x0, x1)
    }
    fn from_i32(x0: &[usize], x1: &[i32]) -> Result<shardwright_ir::Tensor, shardwright_ir::Error> {
        <shardwright_ir::Tensor>::from_i32(x0, x1)
    }
    fn from_i64(x0: &[usize], x1: &[i64]) -> Result<shardwright_ir::Tensor, shardwright_ir::Error> {
        <shardwright_ir::Tensor>::from_i64(x0, x1)
    }
    fn from_bytes(
        x0: shardwright_ir::DType,
        x1: &[usize],
        x2: &[u8],
    ) -> Result<shardwright_ir::Tensor, shardwright_ir::Error> {
        <shardwright_ir::Tensor>::from_bytes(x0, x1, x2)
    }
    fn dtype<'own>(x0: &'own shardwright_ir::Tensor) -> shardwright_ir::DType {
        <shardwright_ir::Tensor>::dtype(x0)
    }
    fn shape<'own>(x0: &'own shardwright_ir::Tensor) -> &'own [usize] {
        <shardwright_ir::Tensor>::shape(x0)
    }
    fn bytes<'own>(x0: &'own shardwright_ir::Tensor) -> &'own [u8] {
        <shardwright_ir::Tensor>::bytes(x0)
    }
    fn bytes_mut<'own>(x0: &'own mut shardwright_ir::Tensor) -> &'own mut [u8] {
        <shardwright_ir::Tensor>::bytes_mut(x0)
    }
    fn to_f32<'own>(x0: &'own shardwright_ir::Tensor) -> Vec<f32> {
        <shardwright_ir::Tensor>::to_f32(x0)
    }
    fn to_i64<'own>(x0: &'own shardwright_ir::Tensor) -> Vec<i64> {
        <shardwright_ir::Tensor>::to_i64(x0)
    }
    fn cast<'own>(
        x0: &'own shardwright_ir::Tensor,
        x1: shardwright_ir::DType,
    ) -> Result<shardwright_ir::Tensor, shardwright_ir::Error> {
        <shardwright_ir::Tensor>::cast(x0, x1)
    }
    fn elements<'own>(x0: &'own shardwright_ir::Tensor) -> usize {
        <shardwright_ir::Tensor>::elements(x0)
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
                + PartialEq,
        >() {
        }
        has::<shardwright_ir::Tensor>();
    }
    fn traits1() {
        fn has<X: From<shardwright_ir::Tensor>>() {}
        has::<shardwright_ir::Literal>();
    }
}

mod TensorType {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::TensorType) {
        let shardwright_ir::TensorType { .. } = &x;
    }
    fn new(
        x0: shardwright_ir::DType,
        x1: impl IntoIterator<Item = impl Into<shardwright_ir::Size>>,
    ) -> Result<shardwright_ir::TensorType, shardwright_ir::Error> {
        <shardwright_ir::TensorType>::new(x0, x1)
    }
    fn dtype<'own>(x0: &'own shardwright_ir::TensorType) -> shardwright_ir::DType {
        <shardwright_ir::TensorType>::dtype(x0)
    }
    fn with_dtype<'own>(x0: &'own shardwright_ir::TensorType, x1: shardwright_ir::DType) -> shardwright_ir::TensorType {
        <shardwright_ir::TensorType>::with_dtype(x0, x1)
    }
    fn sizes<'own>(x0: &'own shardwright_ir::TensorType) -> &'own [shardwright_ir::Size] {
        <shardwright_ir::TensorType>::sizes(x0)
    }
    fn dims<'own>(x0: &'own shardwright_ir::TensorType) -> usize {
        <shardwright_ir::TensorType>::dims(x0)
    }
    fn shape<'own>(x0: &'own shardwright_ir::TensorType, x1: &[usize]) -> shardwright_ir::Shape {
        <shardwright_ir::TensorType>::shape(x0, x1)
    }
    fn elements<'own>(x0: &'own shardwright_ir::TensorType) -> usize {
        <shardwright_ir::TensorType>::elements(x0)
    }
    fn factors<'own>(x0: &'own shardwright_ir::TensorType, x1: usize) -> shardwright_ir::Shape {
        <shardwright_ir::TensorType>::factors(x0, x1)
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
                + std::hash::Hash
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::TensorType>();
    }
}

mod Training {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Training) {
        let shardwright_ir::Training { optimizer, accumulation, .. } = &x;
        same::<shardwright_ir::Optimizer>(type_of(optimizer));
        same::<usize>(type_of(accumulation));
    }
    fn new(x0: shardwright_ir::Optimizer, x1: usize) -> shardwright_ir::Training {
        <shardwright_ir::Training>::new(x0, x1)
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
        has::<shardwright_ir::Training>();
    }
}

mod Unary {
    use crate::{same, type_of};
    fn variants(x: shardwright_ir::Unary) {
        match &x {
            shardwright_ir::Unary::Neg => {}
            shardwright_ir::Unary::Abs => {}
            shardwright_ir::Unary::Relu => {}
            shardwright_ir::Unary::Silu => {}
            shardwright_ir::Unary::GeluTanh => {}
            shardwright_ir::Unary::Sigmoid => {}
            shardwright_ir::Unary::Tanh => {}
            shardwright_ir::Unary::Exp => {}
            shardwright_ir::Unary::Sqrt => {}
            shardwright_ir::Unary::Scale { 0: field0 } => {
                same::<shardwright_ir::Scalar>(type_of(field0));
            }
            shardwright_ir::Unary::Offset { 0: field0 } => {
                same::<shardwright_ir::Scalar>(type_of(field0));
            }
            shardwright_ir::Unary::Gelu => {}
            shardwright_ir::Unary::Erf => {}
            shardwright_ir::Unary::Log => {}
            shardwright_ir::Unary::Softplus => {}
            shardwright_ir::Unary::Sin => {}
            shardwright_ir::Unary::Cos => {}
            shardwright_ir::Unary::Reciprocal => {}
            shardwright_ir::Unary::Floor => {}
            shardwright_ir::Unary::Round => {}
            shardwright_ir::Unary::Sign => {}
            shardwright_ir::Unary::IsNan => {}
            shardwright_ir::Unary::Not => {}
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
        has::<shardwright_ir::Unary>();
    }
}

mod ValueId {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::ValueId) {
        let shardwright_ir::ValueId { .. } = &x;
    }
    fn index(x0: shardwright_ir::ValueId) -> usize {
        <shardwright_ir::ValueId>::index(x0)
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
                + PartialOrd
                + Ord
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_ir::ValueId>();
    }
}

mod Weights {
    use crate::{same, type_of};
    fn describe<'own>(
        x0: &'own dyn shardwright_ir::Weights,
        x1: &str,
    ) -> Result<(shardwright_ir::DType, Vec<usize>), shardwright_ir::Error> {
        shardwright_ir::Weights::describe(x0, x1)
    }
    fn read<'own>(
        x0: &'own dyn shardwright_ir::Weights,
        x1: &str,
        x2: usize,
        x3: &mut [u8],
    ) -> Result<(), shardwright_ir::Error> {
        shardwright_ir::Weights::read(x0, x1, x2, x3)
    }
    struct Own;
    impl shardwright_ir::Weights for Own {
        fn describe(self: &Self, name: &str) -> Result<(shardwright_ir::DType, Vec<usize>), shardwright_ir::Error> {
            loop {}
        }
        fn read(self: &Self, name: &str, start: usize, out: &mut [u8]) -> Result<(), shardwright_ir::Error> {
            loop {}
        }
    }
}

mod Window {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Window) {
        let shardwright_ir::Window { kernel, strides, dilations, pads, ceil, .. } = &x;
        same::<Vec<usize>>(type_of(kernel));
        same::<Vec<usize>>(type_of(strides));
        same::<Vec<usize>>(type_of(dilations));
        same::<Vec<[usize; 2]>>(type_of(pads));
        same::<bool>(type_of(ceil));
    }
    fn new(x0: &[usize]) -> shardwright_ir::Window {
        <shardwright_ir::Window>::new(x0)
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::Window>();
    }
}

mod Zero {
    use crate::{same, type_of};
    fn fields(x: shardwright_ir::Zero) {
        let shardwright_ir::Zero { stage, gather, .. } = &x;
        same::<u8>(type_of(stage));
        same::<shardwright_ir::Route>(type_of(gather));
    }
    fn new(x0: u8, x1: shardwright_ir::Route) -> shardwright_ir::Zero {
        <shardwright_ir::Zero>::new(x0, x1)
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
                + std::hash::Hash,
        >() {
        }
        has::<shardwright_ir::Zero>();
    }
}
