//! Ranks arranged on named axes.

use std::fmt;
use std::str::FromStr;

use crate::error::ensure;
use crate::{Error, joined};

/// The most axes that a mesh may have.
pub const MAX_AXES: usize = 8;
/// The most ranks that a mesh may have.
pub const MAX_RANKS: usize = 1 << 20;

/// An axis of a mesh, or a sub-axis: the major or minor digit of a rank's coordinate on it.
///
/// Sub-axes let one axis span two factors: 16 ranks over 8 KV heads are 8 x 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Axis {
    index: u8,
    size: u32,
    /// The digit is `coordinate / stride % size`.
    stride: u32,
    /// The size of the whole axis.
    whole: u32,
}

impl Axis {
    /// Which axis of the mesh this is, or is part of.
    pub fn index(self) -> usize {
        self.index.into()
    }

    /// The number of positions along it.
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// Whether it is a whole axis of the mesh.
    pub fn is_whole(self) -> bool {
        self.size == self.whole
    }

    /// The whole axis that this is part of.
    #[must_use]
    pub fn whole(self) -> Self {
        Self { size: self.whole, stride: 1, ..self }
    }

    /// The major sub-axis with `major` positions and the minor one with the rest, if `major` divides this whole axis.
    pub fn halves(self, major: usize) -> Option<(Self, Self)> {
        (self.is_whole() && 1 < major && major < self.size() && self.size().is_multiple_of(major)).then(|| {
            let minor = self.size / major as u32;
            (Self { size: major as u32, stride: minor, ..self }, Self { size: minor, ..self })
        })
    }

    /// The other half of a sub-axis.
    pub fn complement(self) -> Option<Self> {
        let stride = if self.stride == 1 { self.size } else { 1 };
        (!self.is_whole()).then_some(Self { size: self.whole / self.size, stride, ..self })
    }

    /// Whether this is the major half of an axis.
    pub fn is_major(self) -> bool {
        self.stride > 1
    }

    /// Whether the two share any part of a coordinate, so that one layout cannot use both.
    pub fn overlaps(self, other: Self) -> bool {
        self.index == other.index && self.complement() != Some(other)
    }
}

/// An N-dimensional grid of ranks with named axes, written `dp=2,tp=4`.
///
/// Ranks are numbered row-major, so neighbours on the last axis are neighbouring devices, unless the mesh has a device
/// order, written `dp=2,tp=2@0,2,1,3`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mesh {
    axes: Vec<(String, usize)>,
    order: Option<Vec<usize>>,
}

impl Mesh {
    /// A mesh with these axes, major first.
    pub fn new(axes: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Result<Self, Error> {
        let axes: Vec<(String, usize)> = axes.into_iter().map(|(name, size)| (name.into(), size)).collect();
        ensure!((1..=MAX_AXES).contains(&axes.len()), "a mesh needs 1 to {MAX_AXES} axes, not {}", axes.len());
        for (index, (name, size)) in axes.iter().enumerate() {
            let word = name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(word && name != "None", "`{name}` cannot name an axis: use a letter, then letters, digits or `_`");
            ensure!(axes[..index].iter().all(|other| other.0 != *name), "the mesh has two axes named `{name}`");
            ensure!(*size > 0, "mesh axis `{name}` has size 0, and needs at least 1");
        }
        let ranks = axes.iter().try_fold(1usize, |product, axis| product.checked_mul(axis.1));
        ensure!(ranks.is_some_and(|n| n <= MAX_RANKS), "the mesh has more than the limit of {MAX_RANKS} ranks");
        Ok(Self { axes, order: None })
    }

    /// Puts rank `r` on device `order[r]`.
    pub fn with_device_order(self, order: Vec<usize>) -> Result<Self, Error> {
        let mut sorted = order.clone();
        sorted.sort_unstable();
        let ranks = self.ranks();
        ensure!(sorted.iter().copied().eq(0..ranks), "a device order must list each of 0 to {} once", ranks - 1);
        Ok(Self { order: (order != sorted).then_some(order), ..self })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.axes.iter().map(|axis| axis.1).product()
    }

    /// Whether any rank runs on another device than that of its own number.
    #[doc(hidden)]
    pub fn has_device_order(&self) -> bool {
        self.order.is_some()
    }

    /// The device that a rank runs on.
    pub fn device(&self, rank: usize) -> usize {
        self.order.as_ref().map_or(rank, |order| order[rank])
    }

    /// The axes, major first.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = Axis> + ExactSizeIterator + Clone {
        self.axes.iter().enumerate().map(|(index, &(_, size))| Axis {
            index: index as u8,
            size: size as u32,
            stride: 1,
            whole: size as u32,
        })
    }

    /// The axis with this name. `tp/2` is the sub-axis `coordinate / 2`, and `tp%2` is `coordinate % 2`.
    pub fn axis(&self, name: &str) -> Result<Axis, Error> {
        let (base, digits) = name.split_once(['/', '%']).unwrap_or((name, ""));
        let axis = self.axes().find(|axis| self.axes[axis.index()].0 == base).ok_or_else(|| {
            Error::new(format!("the mesh {self} has no axis `{base}`"))
                .with_help(format!("its axes are {}", joined(self.axes.iter().map(|axis| &axis.0), ", ")))
        })?;
        if base == name {
            return Ok(axis);
        }
        let minor = digits.parse().ok().filter(|&minor| minor > 0 && axis.size().is_multiple_of(minor));
        let halves = minor.and_then(|minor| axis.halves(axis.size() / minor));
        let halves =
            halves.ok_or_else(|| Error::new(format!("`{name}` does not divide {base}={} in two", axis.size)))?;
        Ok(if name.contains('/') { halves.0 } else { halves.1 })
    }

    /// The name that [`axis`](Self::axis) reads.
    pub fn name(&self, axis: Axis) -> String {
        let base = self.axes.get(axis.index()).map_or("?", |axis| &axis.0);
        match (axis.is_whole(), axis.is_major()) {
            (true, _) => base.to_owned(),
            (false, true) => format!("{base}/{}", axis.stride),
            (false, false) => format!("{base}%{}", axis.size),
        }
    }

    /// Whether the axis or sub-axis belongs to this mesh.
    pub fn contains(&self, axis: Axis) -> bool {
        self.axes.get(axis.index()).is_some_and(|own| own.1 == axis.whole as usize)
    }

    /// How far apart the ranks of two neighbours on the axis are.
    fn step(&self, axis: Axis) -> usize {
        self.axes[axis.index() + 1..].iter().map(|axis| axis.1).product::<usize>() * axis.stride as usize
    }

    /// The position of a rank along an axis.
    pub fn coordinate(&self, rank: usize, axis: Axis) -> usize {
        rank / self.step(axis) % axis.size()
    }

    /// The rank that differs from `rank` only in having this position along the axis.
    pub fn moved(&self, rank: usize, axis: Axis, coordinate: usize) -> usize {
        rank - self.coordinate(rank, axis) * self.step(axis) + coordinate * self.step(axis)
    }

    /// The ranks that differ from `rank` only along `axes`, itself included, with the first axis major.
    pub fn group(&self, rank: usize, axes: &[Axis]) -> Vec<usize> {
        axes.iter().fold(vec![rank], |ranks, &axis| {
            let step = self.step(axis);
            let firsts = ranks.into_iter().map(|rank| self.moved(rank, axis, 0));
            firsts.flat_map(|first| (0..axis.size()).map(move |position| first + position * step)).collect()
        })
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.axes.iter().map(|(name, size)| format!("{name}={size}")), ","))?;
        self.order.iter().try_for_each(|order| write!(f, "@{}", joined(order, ",")))
    }
}

impl FromStr for Mesh {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |part: &str| {
            Error::new(format!("cannot read `{}` in the mesh `{text}`", part.trim()))
                .with_help("write a name and a size for each axis, as in dp=2,tp=4")
        };
        let number = |digits: &str| digits.trim().parse::<usize>().map_err(|_| bad(digits));
        let (axes, order) = text.split_once('@').map_or((text, None), |(axes, order)| (axes, Some(order)));
        let axis = |part| {
            let (name, size) = str::split_once(part, '=').ok_or_else(|| bad(part))?;
            Ok((name.trim(), number(size)?))
        };
        let mesh = Self::new(axes.split(',').map(axis).collect::<Result<Vec<_>, Error>>()?)?;
        match order {
            Some(order) => mesh.with_device_order(order.split(',').map(number).collect::<Result<_, _>>()?),
            None => Ok(mesh),
        }
    }
}
