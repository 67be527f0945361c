//! A decode step allocates nothing, on any rank. The count is of the whole process, so this test is alone in its own.
#![expect(unsafe_code, reason = "an allocator is the only way to see allocations")]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use common::{fixture, on_cpus, open};
use shardwright::ir::DType;
use shardwright::{Generator, Recipe, plan};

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
fn a_decode_step_allocates_nothing() {
    for (name, mesh, recipe, dtype) in [
        ("llama2", "tp=1", Recipe::Tp, DType::F32),
        ("mistral", "tp=3", Recipe::Tp, DType::F32),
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
