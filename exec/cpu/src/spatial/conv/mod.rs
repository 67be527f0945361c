//! Convolution, by whichever of three methods suits its shape. All read the weights where they lie.

mod depthwise;
mod direct;
mod winograd;

use super::planes::Slide;
use super::window::Geometry;
use crate::lanes::Lanes;

/// The elements of room that a convolution needs.
pub(super) const ROOM: usize = winograd::ROOM;
const _: () = assert!(ROOM >= direct::ROOM && ROOM >= depthwise::ROOM);

/// A convolution of a rank's own images, groups and channels.
#[derive(Clone, Copy)]
pub(super) struct Conv<'a> {
    pub(super) geometry: Geometry,
    pub(super) images: usize,
    pub(super) groups: usize,
    /// The channels that one group reads.
    pub(super) inputs: usize,
    /// The channels that one group writes.
    pub(super) outputs: usize,
    pub(super) x: &'a [f32],
    pub(super) weight: &'a [f32],
    pub(super) bias: Option<&'a [f32]>,
}

impl Conv<'_> {
    pub(super) fn compute<L: Lanes>(&self, lanes: L, out: &mut [f32], room: &mut [f32]) {
        if self.x.is_empty() {
            // A rank with no input channels still owes its term of the sum.
            for (plane, out) in out.chunks_exact_mut(self.geometry.output()).enumerate() {
                out.fill(self.bias(plane % (self.groups * self.outputs)));
            }
        } else if let Some(slide) = Slide::new(&self.geometry).filter(|_| self.suits_depthwise()) {
            self.depthwise(lanes, &slide, out, room);
        } else if self.suits_winograd() {
            (0..self.groups).for_each(|group| self.winograd(lanes, group, out, room));
        } else {
            (0..self.groups).for_each(|group| self.direct(lanes, group, out, room));
        }
    }

    #[inline(always)]
    fn bias(&self, channel: usize) -> f32 {
        self.bias.map_or(0.0, |bias| bias[channel])
    }
}
