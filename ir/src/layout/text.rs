//! Layouts as text, in JAX's form (an entry a dim) and DTensor's (an entry an axis).

use std::fmt;
use std::str::FromStr;

use super::{Layout, Placement, Reduction, Split};
use crate::error::ensure;
use crate::{Axis, Error, Mesh, TensorType, joined};

const ZIGZAG: &str = "zigzag";

impl Layout {
    /// Reads a layout in either form.
    ///
    /// - An entry a dim, as in JAX: `(dp, None, tp)`, or `((tp, dp), None)` with the major axis first. `tp@3x192` cuts
    ///   the 3 of a dim viewed as 3 x 192, and `tp@3x9x64` the 9. `cp@zigzag` gives each position a piece from each
    ///   end of a dim with a run-time size. A pending reduction follows: `(dp, None) sum(tp)`.
    /// - An entry an axis, as in DTensor: `S0, P` or `[Shard(0), Partial()]`.
    pub fn parse(text: &str, ty: &TensorType, mesh: &Mesh) -> Result<Self, Error> {
        let compact: String = text.chars().filter(|c| !c.is_whitespace() && !"'\"".contains(*c)).collect();
        let spec = ["PartitionSpec", "P"].iter().find_map(|name| compact.strip_prefix(name)?.strip_prefix('('));
        let listed = entries(compact.trim_start_matches(['(', '[']).trim_end_matches(']'));
        let is_placement = |entry: &str| entry.parse::<Placement>().is_ok() && mesh.axis(entry).is_err();
        let bare = |entry: &'_ str| entry.strip_suffix(')').is_some_and(is_placement);
        let layout = if listed.first().is_some_and(|first| is_placement(first) || bare(first)) {
            let inner = compact.strip_prefix(['(', '[']).and_then(|rest| rest.strip_suffix([')', ']']));
            let placements = entries(inner.unwrap_or(&compact)).into_iter().map(str::parse);
            placements.collect::<Result<Vec<_>, _>>().and_then(|list| Self::from_placements(&list, ty, mesh))
        } else {
            let body = spec.or(compact.strip_prefix('('));
            body.ok_or_else(|| Error::new("it starts with neither `(` nor a placement"))
                .and_then(|body| per_dim(body, ty, mesh))
        };
        layout.map_err(|error| error.within(format!("in the layout `{text}` of {ty} on {mesh}")))
    }

    /// The layout that DTensor means by these placements, one for each axis: the leftmost axis is major.
    pub fn from_placements(placements: &[Placement], ty: &TensorType, mesh: &Mesh) -> Result<Self, Error> {
        let (given, axes) = (placements.len(), mesh.axes().len());
        ensure!(given == axes, "there are {given} placements for {axes} mesh axes");
        let (mut splits, mut pending, mut reduction) = (Vec::new(), Vec::new(), None);
        for (placement, axis) in placements.iter().zip(mesh.axes()) {
            match *placement {
                Placement::Replicate => {}
                Placement::Split(dim) => splits.push(Split::new(dim, axis)),
                Placement::Strided { dim, parts, unit } => splits.push(Split::on_factor(dim, axis, parts, unit)),
                Placement::Pending(kind) => {
                    ensure!(*reduction.get_or_insert(kind) == kind, "different reductions cannot be pending together");
                    pending.push(axis);
                }
            }
        }
        Self::new(ty, splits)?.with_pending(reduction.unwrap_or(Reduction::Sum), pending)
    }

    /// DTensor's form. It drops the order of nested splits and their factors.
    pub fn placements(&self, mesh: &Mesh) -> Vec<Placement> {
        mesh.axes().map(|axis| self.placement(axis)).collect()
    }

    /// The whole layout in JAX's form, which [`parse`](Self::parse) reads back.
    pub fn text(&self, ty: &TensorType, mesh: &Mesh) -> String {
        let split = |split: &Split| {
            let name = mesh.name(split.axis);
            let count = ty.sizes()[split.dim].bound() / split.outer / split.unit;
            match (split.outer, split.unit) {
                (1, 1) if split.is_zigzag => format!("{name}@{ZIGZAG}"),
                (1, 1) => name,
                (1, unit) => format!("{name}@{count}x{unit}"),
                (outer, unit) => format!("{name}@{outer}x{count}x{unit}"),
            }
        };
        let dim = |dim| match &self.splits().iter().filter(|split| split.dim == dim).map(split).collect::<Vec<_>>()[..]
        {
            [] => "None".to_owned(),
            [only] => only.clone(),
            nested => format!("({})", nested.join(", ")),
        };
        let dims = joined((0..ty.dims()).map(dim), ", ");
        let axes = joined(self.pending().iter().map(|&axis| mesh.name(axis)), ", ");
        self.reduction().map_or_else(|| format!("({dims})"), |reduction| format!("({dims}) {reduction}({axes})"))
    }
}

/// Splits at the commas outside brackets, and allows one after the last entry.
fn entries(text: &str) -> Vec<&str> {
    let mut depth = 0i32;
    let mut entries: Vec<&str> = text
        .split(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ',' && depth == 0
        })
        .collect();
    if entries.last() == Some(&"") {
        entries.pop();
    }
    entries
}

/// Reads JAX's form, after its opening bracket.
fn per_dim(body: &str, ty: &TensorType, mesh: &Mesh) -> Result<Layout, Error> {
    let mut depth = 1;
    let close = body.find(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    });
    let close = close.ok_or_else(|| Error::new("a bracket is not closed"))?;
    let dims = entries(&body[..close]);
    ensure!(dims.len() == ty.dims(), "there are {} entries for {} dims", dims.len(), ty.dims());
    let mut splits = Vec::new();
    for (dim, entry) in dims.into_iter().enumerate().filter(|(_, entry)| *entry != "None") {
        let nested = entry.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(entry);
        for split in entries(nested) {
            splits.push(one_split(split, dim, ty, mesh)?);
        }
    }
    let layout = Layout::new(ty, splits)?;
    let tail = &body[close + 1..];
    if tail.is_empty() {
        return Ok(layout);
    }
    let (reduction, axes) = (tail.strip_suffix(')').and_then(|tail| tail.split_once('(')))
        .ok_or_else(|| Error::new(format!("cannot read `{tail}` as a pending reduction, such as sum(tp)")))?;
    let axes = entries(axes).into_iter().map(|name| axis(name, mesh)).collect::<Result<Vec<_>, _>>()?;
    layout.with_pending(reduction.parse()?, axes)
}

fn axis(text: &str, mesh: &Mesh) -> Result<Axis, Error> {
    text.parse().ok().and_then(|index| mesh.axes().nth(index)).map_or_else(|| mesh.axis(text), Ok)
}

fn one_split(text: &str, dim: usize, ty: &TensorType, mesh: &Mesh) -> Result<Split, Error> {
    let Some((name, view)) = text.split_once('@') else { return Ok(Split::new(dim, axis(text, mesh)?)) };
    if view == ZIGZAG {
        return Ok(Split::zigzag(dim, axis(name, mesh)?));
    }
    let size = ty.sizes()[dim].bound();
    let factors: Option<Vec<usize>> = view.split('x').map(|factor| factor.parse().ok()).collect();
    let exact = |factors: &Vec<usize>| factors.iter().try_fold(1usize, |all, &one| all.checked_mul(one)) == Some(size);
    match factors.filter(exact).as_deref() {
        Some(&[_, unit]) => Ok(Split::on_factor(dim, axis(name, mesh)?, 1, unit)),
        Some(&[outer, _, unit]) => Ok(Split::on_factor(dim, axis(name, mesh)?, outer, unit)),
        _ => Err(Error::new(format!("`{view}` is not two or three factors of {size}, the size of dim {dim}"))),
    }
}

impl FromStr for Reduction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        crate::names::find_by(|name| name == text).ok_or_else(|| crate::names::unknown::<Self>("reduction", text))
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Replicate => f.write_str("R"),
            Self::Split(dim) => write!(f, "S{dim}"),
            Self::Strided { dim, parts, unit } => write!(f, "S{dim}@{parts}x_x{unit}"),
            Self::Pending(Reduction::Sum) => f.write_str("P"),
            Self::Pending(reduction) => write!(f, "P({reduction})"),
        }
    }
}

impl FromStr for Placement {
    type Err = Error;

    /// Reads `R`, `S0` and `P(max)`, and DTensor's `Replicate()`, `Shard(dim=0)` and `Partial(max)`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let (name, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len()));
        let argument = rest.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(rest);
        let placement = match (name, argument.trim_start_matches("dim=").trim_start_matches("reduce_op=")) {
            ("R" | "Replicate", "") => Some(Self::Replicate),
            ("S" | "Shard", dim) => dim.parse().ok().map(Self::Split),
            ("P" | "Partial", "") => Some(Self::Pending(Reduction::Sum)),
            ("P" | "Partial", reduction) => reduction.parse().ok().map(Self::Pending),
            _ => None,
        };
        placement.ok_or_else(|| Error::new(format!("unknown placement `{text}`")).with_help("use R, S<dim> or P"))
    }
}
