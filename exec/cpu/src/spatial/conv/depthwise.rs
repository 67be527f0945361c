//! Groups of one input channel: each plane of the result is a filter over one plane of the input.

use super::Conv;
use crate::lanes::{Element, Lanes, MAX_WIDTH};
use crate::spatial::planes::{self, Planes, REGION, Slide, Stencil};

/// A window has no more taps than a region has pixels.
const FILTERS: usize = (REGION + MAX_WIDTH) * MAX_WIDTH;
pub(super) const ROOM: usize = FILTERS + planes::ROOM;

impl Conv<'_> {
    /// With more filters on a plane, or too few planes to fill the lanes, a product is faster.
    pub(super) fn suits_depthwise(&self) -> bool {
        self.inputs == 1 && self.outputs < 4 && self.images * self.groups * self.outputs >= 4
    }

    pub(super) fn depthwise<L: Lanes>(&self, lanes: L, slide: &Slide, out: &mut [f32], room: &mut [f32]) {
        let (taps, input, plane) = (self.geometry.taps(), self.geometry.input(), self.geometry.output());
        let (filters, room) = room.split_at_mut(FILTERS);
        let filters = bytemuck::cast_slice_mut(filters);
        lanes.enabled(
            #[inline(always)]
            || {
                for (index, out) in out.chunks_mut(L::WIDTH * plane).enumerate() {
                    let (first, count) = (index * L::WIDTH, out.len() / plane);
                    let channel = |lane| (first + lane) % (self.groups * self.outputs);
                    let weights = Planes::new(self.weight, [1, taps], count, |lane| channel(lane) * taps);
                    weights.gather(lanes, [0, 0], [1, taps], 0.0, filters);
                    let bias: [f32; MAX_WIDTH] = std::array::from_fn(|lane| self.bias(channel(lane)));
                    let shape = slide.axes.map(|axis| axis.input);
                    let planes = Planes::new(self.x, shape, count, |lane| (first + lane) / self.outputs * input);
                    slide.run(lanes, &Filter { taps: filters, bias: f32::load(lanes, &bias) }, &planes, out, room);
                }
            },
        );
    }
}

struct Filter<'a, V> {
    taps: &'a [V],
    bias: V,
}

impl<L: Lanes> Stencil<L> for Filter<'_, L::Vector> {
    const FILL: f32 = 0.0;

    #[inline(always)]
    fn start(&self, _: L) -> L::Vector {
        self.bias
    }

    #[inline(always)]
    fn fold(&self, lanes: L, tap: usize, sum: L::Vector, pixel: L::Vector) -> L::Vector {
        lanes.mul_add(self.taps[tap], pixel, sum)
    }
}
