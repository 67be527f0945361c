//! The search for the prices of memory that give the highest lower bound.
//!
//! At any prices, the least of `cost + prices · (memory - budget)` bounds the constrained optimum from below. Each
//! assignment makes that expression a plane over the prices, and the bound is the lowest of all such planes. The next
//! prices to try are at the peak of the planes seen so far; with one budget, that is where the two assignments on
//! either side of it cross.
//!
//! Invariant: no prices within the box give a bound above the peak.

/// The most passes that one search for prices may take.
pub(crate) const MOST_PASSES: usize = 40;
/// How much the box widens when the peak is near its edge.
const GROWTH: f64 = 16.0;

#[derive(Clone, Copy, PartialEq)]
struct Plane {
    cost: f64,
    overshoot: [f64; 2],
}

impl Plane {
    fn at(&self, prices: [f64; 2]) -> f64 {
        self.cost + prices[0] * self.overshoot[0] + prices[1] * self.overshoot[1]
    }
}

/// What the assignments seen so far say about the bound at other prices.
#[derive(Default)]
pub(crate) struct Planes {
    planes: Vec<Plane>,
    /// The highest prices considered. Until some mix of the assignments fits, the planes rise without end.
    corner: [f64; 2],
}

impl Planes {
    /// Records an assignment by its cost and by how far it is over each budget.
    pub(crate) fn add(&mut self, cost: f64, overshoot: [f64; 2]) {
        let plane = Plane { cost, overshoot };
        if !self.planes.contains(&plane) {
            self.planes.push(plane);
        }
    }

    /// The most promising prices, and the most that any bound can be: infinity if the peak may lie beyond the box.
    /// A kind of memory that never overshoots stays free.
    pub(crate) fn peak(&mut self) -> Option<([f64; 2], f64)> {
        let dearest = self.planes.iter().map(|plane| plane.cost).fold(0.0, f64::max);
        for kind in 0..2 {
            let worst = self.planes.iter().map(|plane| plane.overshoot[kind]).fold(0.0, f64::max);
            if self.corner[kind] == 0.0 && worst > 0.0 {
                self.corner[kind] = GROWTH * dearest / worst;
            }
        }
        let vertices = self.planes.iter().flat_map(|plane| self.facet(plane));
        let height = |prices| self.planes.iter().map(|plane| plane.at(prices)).fold(f64::INFINITY, f64::min);
        let (prices, mut peak) = vertices.map(|prices| (prices, height(prices))).reduce(|best, next| {
            // A budget that is met exactly makes a level facet. Its near end keeps the most digits of the cost.
            let is_level = (next.1 - best.1).abs() <= 1e-12 * best.1.abs();
            let is_better = if is_level { next.0 < best.0 } else { next.1 > best.1 };
            if is_better { next } else { best }
        })?;
        for (corner, price) in self.corner.iter_mut().zip(prices) {
            if price > *corner / 2.0 {
                *corner *= GROWTH;
                peak = f64::INFINITY;
            }
        }
        Some((prices, peak))
    }

    /// The corners of the part of the box where `plane` is the lowest.
    fn facet(&self, plane: &Plane) -> Vec<[f64; 2]> {
        let [right, top] = self.corner;
        let mut polygon = vec![[0.0, 0.0], [right, 0.0], [right, top], [0.0, top]];
        let mut clipped = Vec::new();
        for other in &self.planes {
            let margin = |prices| other.at(prices) - plane.at(prices);
            for (at, &here) in polygon.iter().enumerate() {
                let next = polygon[(at + 1) % polygon.len()];
                let (near, far) = (margin(here), margin(next));
                if near >= 0.0 {
                    clipped.push(here);
                }
                if (near >= 0.0) != (far >= 0.0) {
                    let shares = [far / (far - near), near / (near - far)];
                    clipped.push([0, 1].map(|kind| shares[0] * here[kind] + shares[1] * next[kind]));
                }
            }
            std::mem::swap(&mut polygon, &mut clipped);
            clipped.clear();
        }
        polygon
    }
}
