//! The released items of `shardwright_rules`. `rust_items.py` wrote this file; never edit it.

mod Rules {
    use crate::{same, type_of};
    fn fields(x: shardwright_rules::Rules) {
        let shardwright_rules::Rules { .. } = &x;
    }
    fn new() -> shardwright_rules::Rules {
        <shardwright_rules::Rules>::new()
    }
    fn strategies<'own>(
        x0: &'own mut shardwright_rules::Rules,
        x1: &shardwright_ir::Graph,
        x2: shardwright_ir::ValueId,
        x3: &shardwright_ir::Mesh,
    ) -> std::sync::Arc<[shardwright_rules::Strategy]> {
        <shardwright_rules::Rules>::strategies(x0, x1, x2, x3)
    }
    fn layouts<'own>(
        x0: &'own shardwright_rules::Rules,
        x1: &shardwright_ir::TensorType,
        x2: &shardwright_ir::Mesh,
    ) -> Vec<shardwright_ir::Layout> {
        <shardwright_rules::Rules>::layouts(x0, x1, x2)
    }
    fn meets<'own>(
        x0: &'own mut shardwright_rules::Rules,
        x1: &shardwright_ir::Layout,
        x2: &shardwright_ir::Demand,
        x3: &shardwright_ir::TensorType,
        x4: &shardwright_ir::Mesh,
    ) -> bool {
        <shardwright_rules::Rules>::meets(x0, x1, x2, x3, x4)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::fmt::Debug + Default,
        >() {
        }
        has::<shardwright_rules::Rules>();
    }
}

mod Strategy {
    use crate::{same, type_of};
    fn fields(x: shardwright_rules::Strategy) {
        let shardwright_rules::Strategy { .. } = &x;
    }
    fn operands<'own>(x0: &'own shardwright_rules::Strategy) -> &'own [shardwright_ir::Layout] {
        <shardwright_rules::Strategy>::operands(x0)
    }
    fn result<'own>(x0: &'own shardwright_rules::Strategy) -> &'own shardwright_ir::Layout {
        <shardwright_rules::Strategy>::result(x0)
    }
    fn text<'own>(
        x0: &'own shardwright_rules::Strategy,
        x1: &[&shardwright_ir::TensorType],
        x2: &shardwright_ir::Mesh,
    ) -> String {
        <shardwright_rules::Strategy>::text(x0, x1, x2)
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
        has::<shardwright_rules::Strategy>();
    }
}
