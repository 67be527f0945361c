//! The released items of `shardwright_models`. `rust_items.py` wrote this file; never edit it.

mod Checkpoint {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::Checkpoint) {
        let shardwright_models::Checkpoint { .. } = &x;
    }
    fn open_file(x0: &std::path::Path) -> Result<shardwright_models::Checkpoint, shardwright_models::Error> {
        <shardwright_models::Checkpoint>::open_file(x0)
    }
    fn names<'own>(x0: &'own shardwright_models::Checkpoint) -> Vec<&'own str> {
        <shardwright_models::Checkpoint>::names(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + shardwright_ir::Weights + std::fmt::Debug>() {}
        has::<shardwright_models::Checkpoint>();
    }
}

mod Decoder {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::Decoder) {
        let shardwright_models::Decoder { .. } = &x;
    }
    fn graph<'own>(x0: &'own shardwright_models::Decoder) -> &'own shardwright_ir::Graph {
        <shardwright_models::Decoder>::graph(x0)
    }
    fn into_graph(x0: shardwright_models::Decoder) -> shardwright_ir::Graph {
        <shardwright_models::Decoder>::into_graph(x0)
    }
    fn pins<'own>(
        x0: &'own shardwright_models::Decoder,
        x1: shardwright_models::Recipe,
        x2: &shardwright_ir::Mesh,
    ) -> Result<Vec<shardwright_ir::Pin>, shardwright_models::Error> {
        <shardwright_models::Decoder>::pins(x0, x1, x2)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_models::Decoder>();
    }
}

mod DecoderShape {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::DecoderShape) {
        let shardwright_models::DecoderShape { batch, tokens, context, dtype, .. } = &x;
        same::<usize>(type_of(batch));
        same::<usize>(type_of(tokens));
        same::<usize>(type_of(context));
        same::<shardwright_ir::DType>(type_of(dtype));
    }
    fn new(x0: usize, x1: usize, x2: usize, x3: shardwright_ir::DType) -> shardwright_models::DecoderShape {
        <shardwright_models::DecoderShape>::new(x0, x1, x2, x3)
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
        has::<shardwright_models::DecoderShape>();
    }
}

mod Dim {
    use crate::{same, type_of};
    fn variants(x: shardwright_models::Dim) {
        match &x {
            shardwright_models::Dim::Fixed { 0: field0 } => {
                same::<usize>(type_of(field0));
            }
            shardwright_models::Dim::Named { name, default, .. } => {
                same::<String>(type_of(name));
                same::<Option<usize>>(type_of(default));
            }
            _ => {}
        }
    }
    fn name<'own>(x0: &'own shardwright_models::Dim) -> Option<&'own str> {
        <shardwright_models::Dim>::name(x0)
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
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_models::Dim>();
    }
}

mod Error {
    use crate::{same, type_of};
    fn variants(x: shardwright_models::Error) {
        match &x {
            shardwright_models::Error::BadInput { 0: field0 } => {
                same::<shardwright_ir::Error>(type_of(field0));
            }
            shardwright_models::Error::Failed { 0: field0 } => {
                same::<shardwright_ir::Error>(type_of(field0));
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
        has::<shardwright_models::Error>();
    }
}

mod ForwardShape {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::ForwardShape) {
        let shardwright_models::ForwardShape { dims, values, dtype, .. } = &x;
        same::<std::collections::BTreeMap<String, usize>>(type_of(dims));
        same::<std::collections::BTreeMap<String, shardwright_ir::Tensor>>(type_of(values));
        same::<shardwright_ir::DType>(type_of(dtype));
    }
    fn new(
        x0: std::collections::BTreeMap<String, usize>,
        x1: shardwright_ir::DType,
    ) -> shardwright_models::ForwardShape {
        <shardwright_models::ForwardShape>::new(x0, x1)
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
        has::<shardwright_models::ForwardShape>();
    }
}

mod InputSpec {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::InputSpec) {
        let shardwright_models::InputSpec { name, dtype, dims, is_static, .. } = &x;
        same::<String>(type_of(name));
        same::<shardwright_ir::DType>(type_of(dtype));
        same::<Vec<shardwright_models::Dim>>(type_of(dims));
        same::<bool>(type_of(is_static));
    }
    fn batch_dims(x0: &[shardwright_models::InputSpec]) -> Vec<&str> {
        <shardwright_models::InputSpec>::batch_dims(x0)
    }
    fn token_dims(x0: &[shardwright_models::InputSpec]) -> Vec<&str> {
        <shardwright_models::InputSpec>::token_dims(x0)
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
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_models::InputSpec>();
    }
}

mod Model {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::Model) {
        let shardwright_models::Model { .. } = &x;
    }
    fn open(
        x0: &str,
        x1: shardwright_models::Progress,
    ) -> Result<shardwright_models::Model, shardwright_models::Error> {
        <shardwright_models::Model>::open(x0, x1)
    }
    fn name<'own>(x0: &'own shardwright_models::Model) -> &'own str {
        <shardwright_models::Model>::name(x0)
    }
    fn is_language_model<'own>(x0: &'own shardwright_models::Model) -> bool {
        <shardwright_models::Model>::is_language_model(x0)
    }
    fn vocabulary<'own>(x0: &'own shardwright_models::Model) -> usize {
        <shardwright_models::Model>::vocabulary(x0)
    }
    fn max_positions<'own>(x0: &'own shardwright_models::Model) -> usize {
        <shardwright_models::Model>::max_positions(x0)
    }
    fn has_files<'own>(x0: &'own shardwright_models::Model) -> bool {
        <shardwright_models::Model>::has_files(x0)
    }
    fn checkpoint<'own>(
        x0: &'own shardwright_models::Model,
    ) -> Result<shardwright_models::Checkpoint, shardwright_models::Error> {
        <shardwright_models::Model>::checkpoint(x0)
    }
    fn inputs<'own>(x0: &'own shardwright_models::Model) -> Vec<shardwright_models::InputSpec> {
        <shardwright_models::Model>::inputs(x0)
    }
    fn forward<'own>(
        x0: &'own shardwright_models::Model,
        x1: &shardwright_models::ForwardShape,
        x2: Option<&shardwright_models::Checkpoint>,
    ) -> Result<shardwright_models::Decoder, shardwright_models::Error> {
        <shardwright_models::Model>::forward(x0, x1, x2)
    }
    fn tokenizer<'own>(
        x0: &'own shardwright_models::Model,
    ) -> Result<shardwright_models::Tokenizer, shardwright_models::Error> {
        <shardwright_models::Model>::tokenizer(x0)
    }
    fn end_tokens<'own>(x0: &'own shardwright_models::Model) -> Result<Vec<u32>, shardwright_models::Error> {
        <shardwright_models::Model>::end_tokens(x0)
    }
    fn decoder<'own>(
        x0: &'own shardwright_models::Model,
        x1: &shardwright_models::DecoderShape,
        x2: Option<&shardwright_models::Checkpoint>,
    ) -> Result<shardwright_models::Decoder, shardwright_models::Error> {
        <shardwright_models::Model>::decoder(x0, x1, x2)
    }
    fn loss_graph<'own>(
        x0: &'own shardwright_models::Model,
        x1: usize,
        x2: usize,
        x3: shardwright_ir::DType,
        x4: Option<&shardwright_models::Checkpoint>,
    ) -> Result<shardwright_models::Decoder, shardwright_models::Error> {
        <shardwright_models::Model>::loss_graph(x0, x1, x2, x3, x4)
    }
    fn companion_files<'own>(
        x0: &'own shardwright_models::Model,
    ) -> Result<Vec<(String, Vec<u8>)>, shardwright_models::Error> {
        <shardwright_models::Model>::companion_files(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + Clone + std::fmt::Debug>() {}
        has::<shardwright_models::Model>();
    }
}

mod Progress {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::Progress) {
        let shardwright_models::Progress { .. } = &x;
    }
    fn new(x0: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> shardwright_models::Progress {
        <shardwright_models::Progress>::new(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + Clone + Default + std::fmt::Debug>() {}
        has::<shardwright_models::Progress>();
    }
}

mod Recipe {
    use crate::{same, type_of};
    fn variants(x: shardwright_models::Recipe) {
        match &x {
            shardwright_models::Recipe::Ddp => {}
            shardwright_models::Recipe::Fsdp => {}
            shardwright_models::Recipe::Tp => {}
            shardwright_models::Recipe::FsdpTp => {}
            _ => {}
        }
    }
    const _: &'static [shardwright_models::Recipe] = <shardwright_models::Recipe>::ALL;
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
                + std::str::FromStr<Err = shardwright_models::Error>,
        >() {
        }
        has::<shardwright_models::Recipe>();
    }
}

mod TextStream {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::TextStream) {
        let shardwright_models::TextStream { .. } = &x;
    }
    fn push<'own>(x0: &'own mut shardwright_models::TextStream, x1: u32) -> Result<String, shardwright_models::Error> {
        <shardwright_models::TextStream>::push(x0, x1)
    }
    fn finish(x0: shardwright_models::TextStream) -> Result<String, shardwright_models::Error> {
        <shardwright_models::TextStream>::finish(x0)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + Clone + std::fmt::Debug>() {}
        has::<shardwright_models::TextStream>();
    }
}

mod Tokenizer {
    use crate::{same, type_of};
    fn fields(x: shardwright_models::Tokenizer) {
        let shardwright_models::Tokenizer { .. } = &x;
    }
    fn encode<'own>(x0: &'own shardwright_models::Tokenizer, x1: &str) -> Result<Vec<u32>, shardwright_models::Error> {
        <shardwright_models::Tokenizer>::encode(x0, x1)
    }
    fn encode_chat<'own>(
        x0: &'own shardwright_models::Tokenizer,
        x1: &str,
    ) -> Result<Vec<u32>, shardwright_models::Error> {
        <shardwright_models::Tokenizer>::encode_chat(x0, x1)
    }
    fn decode<'own>(x0: &'own shardwright_models::Tokenizer, x1: &[u32]) -> Result<String, shardwright_models::Error> {
        <shardwright_models::Tokenizer>::decode(x0, x1)
    }
    fn stream<'own>(x0: &'own shardwright_models::Tokenizer, x1: &[u32]) -> shardwright_models::TextStream {
        <shardwright_models::Tokenizer>::stream(x0, x1)
    }
    fn traits0() {
        fn has<X: Send + Sync + Unpin + Clone + std::fmt::Debug>() {}
        has::<shardwright_models::Tokenizer>();
    }
}
