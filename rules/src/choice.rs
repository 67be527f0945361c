//! What one mesh axis can do for one op.

use shardwright_ir::{Axis, Role, Signature, TensorType};

/// A split of one of the op's factors, viewed as `[outer, _, unit]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub(crate) factor: usize,
    pub(crate) axis: Axis,
    pub(crate) outer: usize,
    pub(crate) unit: usize,
    pub(crate) is_zigzag: bool,
}

impl Cut {
    pub(crate) fn new(factor: usize, axis: Axis, outer: usize, unit: usize) -> Self {
        Self { factor, axis, outer, unit, is_zigzag: false }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Choice {
    /// Every position does the same work.
    Replicate,
    /// One cut by the whole axis or its major half, or two cuts by its two halves, or the two cuts of a ring.
    Split(Vec<Cut>),
    /// A pending sum passes through this linear set of operands.
    Pass(usize),
}

/// Every choice for an axis, replication first.
pub(crate) fn choices(signature: &Signature, types: &[&TensorType], axis: Axis) -> Vec<Choice> {
    let mut choices = vec![Choice::Replicate];
    if axis.size() == 1 {
        return choices;
    }
    for (factor, about) in signature.factors().iter().enumerate() {
        let size = about.size.bound();
        if about.role == Role::Whole || size <= 1 {
            continue;
        }
        let parts = signature.parts(factor, types);
        choices.extend(leading(signature, types, factor, axis));
        if parts.len() > 1 || axis.halves(size).is_some() {
            choices.push(Choice::Split(vec![Cut::new(factor, axis, 1, 1)]));
        }
        // The last part, such as a head's width, is left out: the op that made it a factor needs it whole.
        for part in (1..parts.len().saturating_sub(1)).filter(|_| !about.positional) {
            let (outer, unit) = (parts[..part].iter().product(), parts[part + 1..].iter().product());
            choices.push(Choice::Split(vec![Cut::new(factor, axis, outer, unit)]));
        }
    }
    choices.extend((0..signature.linear().len()).map(Choice::Pass));
    choices
}

/// The ways to split a factor that keep its leading part in whole pieces, the one that spreads the most first.
///
/// An axis that is a multiple of that part would leave ranks empty. Its major half takes the part, and its minor half
/// takes the next part or factor, or replicates.
pub(crate) fn leading(signature: &Signature, types: &[&TensorType], factor: usize, axis: Axis) -> Vec<Choice> {
    let about = signature.factors()[factor];
    let parts = signature.parts(factor, types);
    let unit = parts[1..].iter().product();
    let whole = Cut::new(factor, axis, 1, unit);
    let Some((major, minor)) = axis.halves(parts[0]) else { return vec![Choice::Split(vec![whole])] };
    let first = Cut { axis: major, ..whole };
    let second = match parts.len() {
        1 => follower(signature, factor).map(|next| {
            let unit = signature.parts(next, types)[1..].iter().product();
            Cut::new(next, minor, 1, unit)
        }),
        2 => None,
        _ => Some(Cut::new(factor, minor, parts[0], unit / parts[1])),
    };
    let both = second.map(|second| vec![first, second]);
    // A reduction is pending over whole axes only.
    let alone = if about.role == Role::Free { first } else { whole };
    both.into_iter().chain([vec![alone]]).map(Choice::Split).collect()
}

/// The factor that comes right after `factor` in some dim, if it can be split.
fn follower(signature: &Signature, factor: usize) -> Option<usize> {
    let after = |(tensor, dim, _, _)| signature.dim(tensor, dim).iter().skip_while(|&&other| other != factor).nth(1);
    signature.uses(factor).filter_map(after).copied().find(|&next| {
        let about = signature.factors()[next];
        about.role == Role::Free && about.size.bound() > 1
    })
}
