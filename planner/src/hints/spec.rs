//! A mark's partition spec, as torch_xla and JAX write it.

use shardwright_base::Error;
use shardwright_ir::{Axis, Layout, Mesh, TensorType};

use super::{bracketed, items, shortened, unquoted};

/// For each tensor dim, the axes that split it, major first. Each is a name or an index, and may have the factors that
/// a plan prints, as in `tp@3x192`.
#[derive(Debug)]
pub(super) struct Spec(Vec<Vec<String>>);

impl Spec {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let unreadable = |part: &str| {
            Error::bad(format!("cannot read `{}` in the spec", shortened(part)))
                .help("give each tensor dim an axis, None, or a tuple of axes, as in (dp, None, (tp, 2))")
        };
        let (called, arguments) = text.split_at(text.find('(').unwrap_or(0));
        let is_call = matches!(called.trim().rsplit('.').next(), Some("P" | "PartitionSpec"));
        let list = if is_call { arguments } else { text };
        // Python needs no brackets around a tuple, so those at the two ends may belong to different entries.
        let list = bracketed(list).filter(|_| items(list).len() == 1).unwrap_or(list);
        let axis = |item: &str| {
            let word = unquoted(item);
            let plain = |c: char| c.is_ascii_alphanumeric() || "_@/%".contains(c);
            let valid = !word.is_empty() && word != "None" && word.chars().all(plain);
            if valid { Ok(word.to_owned()) } else { Err(unreadable(if item.is_empty() { text } else { item })) }
        };
        let entry = |item: &str| match bracketed(item) {
            _ if matches!(unquoted(item), "None" | "null") => Ok(Vec::new()),
            Some(nested) => items(nested).into_iter().map(axis).collect(),
            None => Ok(vec![axis(item)?]),
        };
        if text.is_empty() {
            return Err(Error::bad("the spec is empty").help("write (None, None) to replicate a tensor of two dims"));
        }
        items(list).into_iter().map(entry).collect::<Result<_, _>>().map(Self)
    }

    /// The whole axes that it names.
    pub(super) fn axes(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flatten().filter_map(|word| word.split(['@', '/', '%']).next())
    }

    /// Fails unless each axis is one of the mesh, and is used once.
    pub(super) fn check(&self, mesh: &Mesh) -> Result<(), Error> {
        let mut used: Vec<Axis> = Vec::new();
        for word in self.0.iter().flatten() {
            let axis = axis(word.split('@').next().unwrap_or_default(), mesh)?;
            if used.iter().any(|other| other.overlaps(axis)) {
                let cause = format!("the spec uses the axis `{}` twice", mesh.name(axis.whole()));
                return Err(Error::bad(cause).help("an axis can split only one dim, once; write None for the other"));
            }
            used.push(axis);
        }
        Ok(())
    }

    /// The layout of one tensor, which errors call `name`.
    pub(super) fn layout(&self, name: &str, ty: &TensorType, mesh: &Mesh) -> Result<Layout, Error> {
        if self.0.len() != ty.dims() {
            let (entries, dims) = (self.0.len(), ty.dims());
            let cause = format!("the spec has length {entries}, but `{name}` is {ty}, which needs {dims}");
            return Err(Error::bad(cause).help("give one entry for each dim, with None for those that stay whole"));
        }
        let entries: Vec<String> = self.0.iter().map(|axes| format!("({})", axes.join(","))).collect();
        Ok(Layout::parse(&format!("({})", entries.join(",")), ty, mesh)?)
    }
}

/// An axis by its name or its index.
pub(super) fn axis(word: &str, mesh: &Mesh) -> Result<Axis, Error> {
    let Ok(index) = word.parse::<usize>() else { return Ok(mesh.axis(word)?) };
    mesh.axes().nth(index).ok_or_else(|| {
        Error::bad(format!("the mesh {mesh} has no axis {index}"))
            .help(format!("its axes count from 0 to {}", mesh.axes().len() - 1))
    })
}
