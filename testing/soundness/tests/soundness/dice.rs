//! Random choices. They are read from a list that proptest draws and shrinks, so a failing case gets simpler.

use std::cell::Cell;

use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};
use shardwright_ir::{Layout, Mesh, Reduction, Split, TensorType};

pub(crate) struct Dice {
    rolls: Vec<u16>,
    used: Cell<usize>,
}

/// Runs a test that panics on failure, with so many sets of dice.
pub(crate) fn for_cases(cases: u32, test: impl Fn(&Dice)) {
    let cases = if crate::gpus::are_tested() { cases.div_ceil(crate::gpus::THINNING) } else { cases };
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 60, ..Config::default() };
    let rolls = proptest::collection::vec(any::<u16>(), 251);
    let outcome = TestRunner::new(contextualize_config(config)).run(&rolls, |rolls| {
        test(&Dice { rolls, used: Cell::new(0) });
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(why, _) | proptest::test_runner::TestError::Abort(why)) = outcome
    {
        panic!("{why}");
    }
}

impl Dice {
    pub(crate) fn below(&self, count: usize) -> usize {
        let used = self.used.replace(self.used.get() + 1);
        let (lap, roll) = (used / self.rolls.len(), usize::from(self.rolls[used % self.rolls.len()]));
        (roll * (lap + 1) + roll / 251 * lap) % count
    }

    pub(crate) fn one_in(&self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub(crate) fn pick<T: Clone>(&self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    pub(crate) fn shuffled<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut items: Vec<T> = items.into_iter().collect();
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
        items
    }

    pub(crate) fn divisor(&self, n: usize) -> usize {
        self.pick(&(1..=n.max(1)).filter(|&divisor| n.is_multiple_of(divisor)).collect::<Vec<_>>())
    }

    pub(crate) fn mesh(&self, options: &[&str]) -> Mesh {
        self.pick(options).parse().unwrap()
    }

    pub(crate) fn reduction(&self) -> Reduction {
        self.pick(&[Reduction::Sum, Reduction::Sum, Reduction::Max, Reduction::Min])
    }

    /// Any layout: axes in any order, on factors, in zigzag and as sub-axes unless `plain`, and some of the rest pending.
    pub(crate) fn layout(&self, ty: &TensorType, mesh: &Mesh, reduction: Option<Reduction>, plain: bool) -> Layout {
        let halves = |axis: shardwright_ir::Axis| match axis.halves(self.divisor(axis.size())).filter(|_| !plain) {
            Some((major, minor)) => vec![major, minor],
            None => vec![axis],
        };
        let mut layout = Layout::replicated();
        for axis in self.shuffled(mesh.axes().flat_map(halves)).into_iter().filter(|_| ty.dims() > 0) {
            let dim = self.below(ty.dims());
            let factor = |of| if !plain && self.one_in(3) { self.divisor(of) } else { 1 };
            let outer = factor(ty.sizes()[dim].bound());
            let split = Split::on_factor(dim, axis, outer, factor(ty.sizes()[dim].bound() / outer));
            let may_zigzag = !plain && ty.sizes()[dim].symbol().is_some();
            let split = if may_zigzag && self.one_in(2) { Split::zigzag(dim, axis) } else { split };
            layout = layout.with_split(ty, split).filter(|_| self.below(5) > 1).unwrap_or(layout);
        }
        let Some(reduction) = reduction.filter(|_| ty.dtype().is_float()) else { return layout };
        let pending = mesh.axes().filter(|&axis| !layout.is_split_on(axis) && self.one_in(2));
        layout.with_pending(reduction, pending).unwrap()
    }
}
