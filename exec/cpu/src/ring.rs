//! The KV cache of a layer with a sliding window, which holds position `p` in slot `p % window`.

use shardwright_ir::Error;

use super::View;
use super::movement::locate;

/// Checks that each sequence's positions go up by one from a start of at least 0. The shard may lack the first tokens.
pub(super) fn check_consecutive(positions: &View<'_>) -> Result<(), Error> {
    let first_token = positions.extent.start(1);
    for row in positions.elements::<i32>().chunks(positions.shape[1].max(1)) {
        let first = i64::from(row[0]).max(first_token as i64);
        if let Some((found, due)) = row.iter().zip(first..).find(|&(&found, due)| i64::from(found) != due) {
            return Err(Error::new(format!(
                "position {found} should be {due}: a sliding window's cache needs consecutive positions"
            )));
        }
    }
    Ok(())
}

pub(super) fn write(ring: &View<'_>, [update, positions, last]: [View<'_>; 3], out: &mut [u8]) -> Result<(), Error> {
    check_consecutive(&positions)?;
    let window = ring.shape[1];
    let tokens = update.shape[1];
    let row = out.len() / (ring.shape[0] * window);
    for (sequence, (&last, slots)) in last.elements().iter().zip(out.chunks_exact_mut(window * row)).enumerate() {
        let count = locate(&update, 1, last, "index")?.map_or(0, |last| last + 1);
        for token in (count.saturating_sub(window)..count).map(|token| sequence * tokens + token) {
            let slot = positions.elements::<i32>()[token] as usize % window;
            slots[slot * row..][..row].copy_from_slice(&update.bytes[token * row..][..row]);
        }
    }
    Ok(())
}
