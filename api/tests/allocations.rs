//! A step allocates nothing, on any rank. The count is of the whole process, so this test is alone in its own.
#![expect(unsafe_code, reason = "an allocator is the only way to see allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use shardwright::ir::{DType, Optimizer, Recompute, Tensor, TensorType};
use shardwright::{Generator, Recipe, TrainOptions, ZeroStage, plan};
use shardwright_exec::Hyperparameters;
use shardwright_fixtures::{fixture, on_cpus, open};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_step_allocates_nothing() {
    a_decode_step_allocates_nothing();
    a_training_step_allocates_nothing();
}

fn a_training_step_allocates_nothing() {
    for (name, mesh, stage, recompute, dtype) in [
        ("llama2", "dp=2", 3, Recompute::Full, DType::F32),
        ("qwen3", "dp=2,tp=2", 1, Recompute::Selective, DType::Bf16),
        ("qwen2", "dp=2", 2, Recompute::None, DType::F16),
        ("llama2", "pp=2,dp=2", 1, Recompute::None, DType::F32),
    ] {
        let (model, mut options, mut train) = (open(&fixture(name)), on_cpus(mesh, [4, 5, 0]), TrainOptions::default());
        (train.zero, train.recompute, train.accumulate) = (Some(ZeroStage::new(stage)), Some(recompute), Some(2));
        (options.train, options.dtype, options.max_new_tokens) = (Some(train), Some(dtype), None);
        let planned = plan(&model, &options).unwrap();
        let mut trainer = planned.trainer(&model.checkpoint().unwrap()).unwrap();
        // The two micro-batches differ in their run-time sizes, so the ranks find their shapes anew for each.
        let tensors = [3, 5].map(|tokens| {
            let zeros = |ty: &TensorType| Tensor::zeros(ty.dtype(), &ty.shape(&[tokens])).unwrap();
            planned.program().inputs().iter().map(|(name, ty)| (name.as_str(), zeros(ty))).collect::<Vec<_>>()
        });
        let batches =
            tensors.each_ref().map(|all| all.iter().map(|(name, tensor)| (*name, tensor)).collect::<Vec<_>>());
        let mut step = || trainer.step(&[&batches[0], &batches[1]], 16.0, &Hyperparameters::new(Optimizer::AdamW));
        // A thread allocates as it starts, and only a step waits for that.
        step().unwrap();
        let before = ALLOCATIONS.load(SeqCst);
        (0..3).for_each(|_| _ = step().unwrap());
        assert_eq!(ALLOCATIONS.load(SeqCst), before, "{name} on {mesh}");
    }
}

fn a_decode_step_allocates_nothing() {
    for (name, mesh, recipe, dtype) in [
        ("llama2", "tp=1", Recipe::Tp, DType::F32),
        ("mistral", "tp=3", Recipe::Tp, DType::F32),
        ("llama2", "pp=2,tp=2", Recipe::Tp, DType::F32),
        ("qwen3", "dp=2,tp=2", Recipe::FsdpTp, DType::Bf16),
    ] {
        let (model, mut options) = (open(&fixture(name)), on_cpus(mesh, [2, 5, 8]));
        (options.recipe, options.dtype) = (Some(recipe), Some(dtype));
        let mut generator = Generator::new(&plan(&model, &options).unwrap(), &model.checkpoint().unwrap()).unwrap();
        generator.prefill(&[vec![3, 4, 5], vec![6]]).unwrap();
        let before = ALLOCATIONS.load(SeqCst);
        assert!(before > 0);
        (0..8).for_each(|token| _ = generator.decode(&[token, 9]).unwrap());
        assert_eq!(ALLOCATIONS.load(SeqCst), before, "{name} on {mesh}");
    }
}
