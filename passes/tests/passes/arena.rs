//! Where buffers lie.

use std::ops::Range;

use shardwright_passes::{Buffer, Source};

use crate::Case;

fn bytes_of(buffer: &Buffer) -> Range<u64> {
    let start = buffer.offset as u64;
    start..start + buffer.layout.local_bytes(&buffer.ty, &[])
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

#[test]
fn buffers_that_are_live_at_once_share_no_byte() {
    for case in Case::all() {
        let program = case.program();
        let lives: Vec<_> = program.lives().collect();
        assert!(lives.len() > 5);
        for (place, (first, first_life)) in lives.iter().enumerate() {
            for (second, second_life) in &lives[..place] {
                let are_live_at_once =
                    first_life.start() <= second_life.end() && second_life.start() <= first_life.end();
                let [first_bytes, second_bytes] = [first, second].map(|&buffer| bytes_of(&program.buffers()[buffer]));
                assert!(!(are_live_at_once && overlap(&first_bytes, &second_bytes)), "{first} and {second}\n{program}");
            }
        }
    }
}

#[test]
fn persistent_buffers_lie_below_the_arena_and_all_lie_within_the_peak() {
    for case in Case::all() {
        let program = case.program();
        let memory = program.memory();
        let arena_start = memory.peak - memory.arena;
        for buffer in program.buffers() {
            let is_persistent = buffer.source.as_ref().is_some_and(Source::lasts);
            assert!(bytes_of(buffer).end <= if is_persistent { arena_start } else { memory.peak });
        }
        assert!(program.lives().all(|(buffer, _)| bytes_of(&program.buffers()[buffer]).start >= arena_start));
        assert!(memory.live <= memory.arena);
    }
}

#[test]
fn inference_reuses_the_bytes_of_dead_values() {
    let program = Case::tensor_parallel().program();
    let unshared: u64 =
        program.lives().map(|(buffer, _)| bytes_of(&program.buffers()[buffer])).map(|own| own.end - own.start).sum();
    assert!(2 * program.memory().arena < unshared, "{:?} of {unshared}", program.memory());
}
