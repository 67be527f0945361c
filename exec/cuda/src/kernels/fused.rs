//! Attention on tensor cores: which problems its kernels take, and their launches.

use shardwright_ir::DType;

use super::attention::{Attention, AttentionGradients};
use super::common::{Data, Type};
use super::matmul::TILE;
use super::modules::entry;
use super::step::Patch;
use super::tiling::Cores;
use super::{Script, Tiling};

/// The threads of a block. Each of its warps owns 16 lines of a tile.
pub(super) const THREADS: usize = 2 * TILE;

impl Script {
    /// The tiling that takes a problem, if the rank has any. `read` and `written` are its tensors beyond the usual ones.
    pub(super) fn tiling(
        &self,
        attention: &Attention,
        patch: Patch,
        read: &[Data],
        written: &[Data],
    ) -> Option<Tiling> {
        let &Attention { q, k, v, out, key_ring, value_ring, width, value_width, scale, cap, .. } = attention;
        let dtype = match q.r#type {
            Type::Bf16 => DType::Bf16,
            Type::F16 => DType::F16,
            _ => return None,
        };
        let can_read = |x: &Data| x.bytes == 0 || (x.r#type == q.r#type && x.bytes.is_multiple_of(16));
        let can_write = |x: &Data| x.r#type == Type::F32 || can_read(x);
        let has_suitable_tensors = [q, k, v, key_ring, value_ring].iter().chain(read).all(can_read)
            && written.iter().chain([&out]).all(can_write);
        // Only dropout has a patch, and only the plain kernels have dropout.
        let has_dropout = !matches!(patch, Patch::None);
        // These kernels take the largest dot product for the largest score.
        if !has_suitable_tensors || has_dropout || scale <= 0.0 {
            return None;
        }
        let widths = [width as usize, value_width as usize];
        Tiling::candidates(dtype, widths, cap > 0.0).find(|tiling| self.tilings.contains(tiling))
    }

    pub(super) fn attend_fused(&mut self, tiling: Tiling, attention: Attention) {
        let Attention { pairs, rows, value_width, .. } = attention;
        let slabs = (value_width as usize).div_ceil(tiling.width);
        // Latent attention decodes with all its heads as the rows of one pair, and those are up to two tiles.
        let is_decoding = rows <= 2 * TILE && attention.log_sum_exp == 0;
        let (kernel, owned_rows) = match tiling.cores {
            Cores::Hopper if is_decoding || rows <= TILE => (entry::hopper_decode, TILE),
            Cores::Hopper => (entry::hopper_attention, 2 * TILE),
            Cores::Ampere => (entry::fused_attention, TILE),
        };
        let blocks = pairs * rows.div_ceil(owned_rows) * slabs;
        let attention = if is_decoding { self.in_parts(attention, blocks) } else { attention };
        self.launch_patched(kernel.tiled(tiling), [blocks, attention.parts], attention, Patch::None);
        self.merge_parts(attention);
    }

    /// The pass over the queries runs even if their gradient is not wanted, since it finds their totals.
    pub(super) fn fused_gradients(&mut self, tiling: Tiling, gradients: AttentionGradients) {
        let Attention { pairs, rows, keys, width, value_width, .. } = gradients.attention;
        let [query_tiles, key_tiles] = [rows, keys as usize].map(|lines| pairs * lines.div_ceil(TILE));
        let [key_slabs, value_slabs] = [width, value_width].map(|width| (width as usize).div_ceil(tiling.width));
        let [_, wants_keys, wants_values] = gradients.outs.map(|out| out.bytes != 0);
        let passes = match tiling.cores {
            Cores::Hopper => vec![
                (entry::hopper_queries, query_tiles, true),
                (entry::hopper_keys, key_tiles, wants_keys || wants_values),
            ],
            Cores::Ampere => vec![
                (entry::fused_queries, query_tiles * key_slabs, true),
                (entry::fused_keys, key_tiles * key_slabs, wants_keys),
                (entry::fused_values, key_tiles * value_slabs, wants_values),
            ],
        };
        for (kernel, blocks, is_needed) in passes {
            if is_needed {
                self.launch(kernel.tiled(tiling), blocks, gradients);
            }
        }
    }
}
