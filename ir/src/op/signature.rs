//! Each op stated once, by index factors: `matmul: (m k), (k n) -> (m n)`.
//!
//! Splitting a factor splits every dim that it appears in. Strategies, the checker and the factors of types all
//! follow from this, and none of them looks at an op's kind.

use smallvec::{SmallVec, smallvec};

use super::{Binary, Experts, Foreign, Op, RingFactors, Unary};
use crate::ty::factors_between;
use crate::{Reduction, Shape, Size, TensorType, gcd};

/// What splitting a factor does to the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Each rank computes its own part of the result.
    Free,
    /// Each rank computes one term of the result.
    Reduced(Reduction),
    /// It cannot be split.
    Whole,
}

/// An index that an op loops over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Factor {
    /// Its extent.
    pub size: Size,
    /// What splitting it does.
    pub role: Role,
    /// The kernel uses the index itself, found from the shard's offset, so a rank's part must be one range.
    pub positional: bool,
    /// A positional kernel can also follow the two ranges of a zigzag split.
    #[doc(hidden)]
    pub follows_zigzag: bool,
}

/// The factors of one dim, major first. A dim that is broadcast has none.
type DimFactors = SmallVec<[usize; 2]>;

/// How an op's operands and result are indexed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    factors: Vec<Factor>,
    /// The operands, then the result.
    tensors: Vec<Vec<DimFactors>>,
    linear: Vec<Vec<usize>>,
    addend: Option<usize>,
    ring: Option<RingFactors>,
    experts: Option<usize>,
}

impl Signature {
    /// The op's factors. Elsewhere a factor is an index into this list.
    pub fn factors(&self) -> &[Factor] {
        &self.factors
    }

    /// The factors of a dim, major first. `tensor` counts the operands and then the result.
    pub fn dim(&self, tensor: usize, dim: usize) -> &[usize] {
        &self.tensors[tensor][dim]
    }

    /// Sets of operands in which the op is jointly linear: when all of one set are pending sums, so is the result.
    pub fn linear(&self) -> &[Vec<usize>] {
        &self.linear
    }

    /// The operand that is added to the result. It must be pending wherever the result is, or every rank would add
    /// its own copy.
    pub fn addend(&self) -> Option<usize> {
        self.addend
    }

    /// The factors that make a ring, if the op can run as one.
    #[doc(hidden)]
    pub fn ring(&self) -> Option<RingFactors> {
        self.ring
    }

    /// The factor that counts experts, if the op has one.
    #[doc(hidden)]
    pub fn experts(&self) -> Option<usize> {
        self.experts
    }

    /// Each place where a factor appears, as (tensor, dim, product of the factors before it, and of those after it).
    pub fn uses(&self, factor: usize) -> impl Iterator<Item = (usize, usize, usize, usize)> {
        let product = |factors: &[usize]| factors.iter().map(|&factor| self.factors[factor].size.bound()).product();
        self.tensors.iter().enumerate().flat_map(move |(tensor, dims)| {
            dims.iter().enumerate().filter_map(move |(dim, factors)| {
                let position = factors.iter().position(|&other| other == factor)?;
                Some((tensor, dim, product(&factors[..position]), product(&factors[position + 1..])))
            })
        })
    }

    /// The finer factors that the types know within a factor, major first. `types` are the operands' and the result's.
    pub fn parts(&self, factor: usize, types: &[&TensorType]) -> Shape {
        let mut cuts = Shape::new();
        for cut in self.cuts(factor, types) {
            if cuts.iter().all(|&known| known != cut && (known % cut == 0 || cut.is_multiple_of(known))) {
                cuts.push(cut);
            }
        }
        cuts.sort_unstable();
        factors_between(self.factors[factor].size.bound(), cuts.into_iter())
    }

    /// The boundaries that the types know inside a factor, relative to it.
    pub(crate) fn cuts(&self, factor: usize, types: &[&TensorType]) -> Shape {
        let size = self.factors[factor].size.bound();
        let relative = self.uses(factor).flat_map(|(tensor, dim, _, inner)| {
            types[tensor].cuts(dim).filter(move |cut| cut.is_multiple_of(inner)).map(move |cut| cut / inner)
        });
        relative.filter(|&cut| 1 < cut && cut < size && size.is_multiple_of(cut)).collect()
    }

    fn factor(&mut self, size: Size, role: Role) -> usize {
        self.factors.push(Factor { size, role, positional: false, follows_zigzag: false });
        self.factors.len() - 1
    }

    /// A new factor for each size.
    fn fresh(&mut self, sizes: &[Size], role: impl Fn(usize) -> Role) -> Vec<DimFactors> {
        sizes.iter().enumerate().map(|(dim, &size)| smallvec![self.factor(size, role(dim))]).collect()
    }

    /// The dims of a tensor that broadcasts against `dims`.
    fn broadcast(&self, sizes: &[Size], dims: &[DimFactors]) -> Vec<DimFactors> {
        let same = |(size, dim): (&Size, &DimFactors)| {
            if self.factors[dim[0]].size == *size { dim.clone() } else { DimFactors::new() }
        };
        sizes.iter().zip(&dims[dims.len() - sizes.len()..]).map(same).collect()
    }

    /// `(n, g i, ..), (g o, i, ..), (g o) -> (n, g o, ..)`. A window reads its neighbours, so space stays whole.
    fn conv(&mut self, operands: &[&TensorType], result: &TensorType, groups: usize) -> Vec<Vec<DimFactors>> {
        let weight = operands[1].sizes();
        let batch: DimFactors = smallvec![self.factor(result.sizes()[0], Role::Free)];
        let group = (groups > 1).then(|| self.factor(groups.into(), Role::Free));
        let out = self.factor((weight[0].bound() / groups).into(), Role::Free);
        // A kernel counts its groups by its input channels, so those are split only where there is one group.
        let within = self.factor(weight[1], if groups > 1 { Role::Whole } else { Role::Reduced(Reduction::Sum) });
        let [read, written] = [within, out].map(|minor| group.into_iter().chain([minor]).collect::<DimFactors>());
        let mut spatial = |channels: [DimFactors; 2], ty: &TensorType| {
            channels.into_iter().chain(self.fresh(&ty.sizes()[2..], |_| Role::Whole)).collect::<Vec<_>>()
        };
        let sides =
            [spatial([batch.clone(), read], operands[0]), spatial([written.clone(), smallvec![within]], operands[1])];
        let (bias, out) = (operands.get(2).map(|_| vec![written.clone()]), spatial([batch, written], result));
        self.addend = bias.is_some().then_some(2);
        sides.into_iter().chain(bias).chain([out]).collect()
    }

    /// `(.., h), (.., e), (e, 2 f, h), (e, h, f), (e, 2 f) -> (.., h)`, or with the weights the other way round.
    fn mixture(&mut self, op: Experts, operands: &[&TensorType]) -> Vec<Vec<DimFactors>> {
        let last = operands[0].dims() - 1;
        let x = self.fresh(operands[0].sizes(), |dim| if dim == last { Role::Whole } else { Role::Free });
        let summed = Role::Reduced(Reduction::Sum);
        let expert = self.factor(operands[1].sizes()[last], summed);
        let inner = self.factor(operands[3].sizes()[op.inner_dim_of_down()], summed);
        let gate_or_up = self.factor(2.into(), Role::Whole);
        self.experts = Some(expert);
        let both: DimFactors = if op.is_interleaved { [inner, gate_or_up] } else { [gate_or_up, inner] }.into();
        let weight = |outputs: &DimFactors, inputs: &DimFactors| {
            let [rows, columns] = if op.is_interleaved { [inputs, outputs] } else { [outputs, inputs] };
            vec![smallvec![expert], rows.clone(), columns.clone()]
        };
        let gates = [&x[..last], &[smallvec![expert]]].concat();
        let bias = operands.get(4).map(|_| vec![smallvec![expert], both.clone()]);
        let weights = [weight(&both, &x[last]), weight(&x[last], &smallvec![inner])];
        [x.clone(), gates].into_iter().chain(weights).chain(bias).chain([x]).collect()
    }

    /// Each split is the leading factor of its dims, and all else stays whole.
    fn foreign(&mut self, op: &Foreign, types: &[&TensorType]) -> Vec<Vec<DimFactors>> {
        let mut tensors: Vec<Vec<DimFactors>> = types.iter().map(|ty| vec![DimFactors::new(); ty.dims()]).collect();
        let summed =
            if types[types.len() - 1].dtype().is_float() { Role::Reduced(Reduction::Sum) } else { Role::Whole };
        for split in &op.splits {
            let role = if split[types.len() - 1].is_some() { Role::Free } else { summed };
            let factor = self.factor(Foreign::extent(split, types).into(), role);
            for (dims, dim) in tensors.iter_mut().zip(split) {
                dim.iter().for_each(|&dim| dims[dim].push(factor));
            }
        }
        for (factors, size) in tensors.iter_mut().zip(types).flat_map(|(dims, ty)| dims.iter_mut().zip(ty.sizes())) {
            let rest = size.bound() / factors.first().map_or(1, |&factor| self.factors[factor].size.bound());
            if rest > 1 {
                factors.push(self.factor(rest.into(), Role::Whole));
            }
        }
        tensors
    }

    /// Shares the leading factors that both shapes have. Where they interleave, as 3 x 8 does with 4 x 6, the dims
    /// stay whole until the two line up again.
    fn reshape(&mut self, from: &[Size], to: &[Size]) -> Vec<Vec<DimFactors>> {
        let mut dims = vec![vec![DimFactors::new(); from.len()], vec![DimFactors::new(); to.len()]];
        let mut left = [from.to_vec(), to.to_vec()];
        let mut done = [1, 1];
        let next = |left: &[Size]| left.iter().position(|&size| size != 1.into());
        loop {
            let at = [next(&left[0]), next(&left[1])];
            if let ([Some(i), Some(j)], true) = (at, done[0] == done[1]) {
                let (a, b) = (left[0][i], left[1][j]);
                let common = if a == b { a } else { gcd(a.bound(), b.bound()).into() };
                if common != 1.into() {
                    let factor = self.factor(common, Role::Free);
                    for (side, dim) in [i, j].into_iter().enumerate() {
                        dims[side][dim].push(factor);
                        left[side][dim] = (left[side][dim].bound() / common.bound()).into();
                    }
                    continue;
                }
            }
            let side = usize::from(done[1] < done[0]);
            let Some(dim) = at[side] else { return dims };
            let rest = std::mem::replace(&mut left[side][dim], 1.into());
            dims[side][dim].push(self.factor(rest, Role::Whole));
            done[side] *= rest.bound();
        }
    }
}

impl Op {
    /// The op's signature at these types, which must be those of a node of a graph.
    pub fn signature(&self, operands: &[&TensorType], result: &TensorType) -> Signature {
        let mut s = Signature::default();
        let free = |_| Role::Free;
        let whole_at = |whole: usize| move |dim| if dim == whole { Role::Whole } else { Role::Free };
        // Only floating-point values can be pending.
        let reduced = |kind| if result.dtype().is_float() { Role::Reduced(kind) } else { Role::Whole };
        let last = result.dims().saturating_sub(1);
        s.tensors = match self {
            Self::Input | Self::Parameter | Self::State => vec![s.fresh(result.sizes(), free)],
            Self::Constant(_) => {
                let out = s.fresh(result.sizes(), free);
                s.factors.iter_mut().for_each(|factor| factor.positional = true);
                vec![out]
            }
            Self::Unary(_)
            | Self::Binary(_)
            | Self::Cast(_)
            | Self::Where
            | Self::Expand
            | Self::Softmax { .. }
            | Self::CumSum { .. }
            | Self::Route(_)
            | Self::Norm { .. } => {
                let out = match self {
                    Self::Softmax { dim } | Self::CumSum { dim } => s.fresh(result.sizes(), whole_at(*dim)),
                    Self::Norm { .. } | Self::Route(_) => s.fresh(result.sizes(), whole_at(last)),
                    _ => s.fresh(result.sizes(), free),
                };
                operands.iter().map(|operand| s.broadcast(operand.sizes(), &out)).chain([out.clone()]).collect()
            }
            Self::MatMul { transposed, .. } => {
                let out = s.fresh(result.sizes(), free);
                let (a, b) = (operands[0].sizes(), operands[1].sizes());
                let k: DimFactors = smallvec![s.factor(a[a.len() - 1], Role::Reduced(Reduction::Sum))];
                let batch = |sizes: &[Size]| s.broadcast(&sizes[..sizes.len() - 2], &out[..last - 1]);
                let (m, n) = (out[last - 1].clone(), out[last].clone());
                let right = if *transposed { vec![n, k.clone()] } else { vec![k.clone(), n] };
                let sides = [[batch(a), vec![m, k]].concat(), [batch(b), right].concat()];
                let addend = operands.get(2).map(|addend| s.broadcast(addend.sizes(), &out));
                s.addend = addend.is_some().then_some(2);
                sides.into_iter().chain(addend).chain([out]).collect()
            }
            Self::Reduce { reduction, dims, keep, .. } => {
                let role = |dim| if dims.contains(&dim) { reduced(*reduction) } else { Role::Free };
                let x = s.fresh(operands[0].sizes(), role);
                let kept = |(dim, factors): (usize, &DimFactors)| {
                    if dims.contains(&dim) { keep.then(DimFactors::new) } else { Some(factors.clone()) }
                };
                let out = x.iter().enumerate().filter_map(kept).collect();
                vec![x, out]
            }
            Self::Reshape => s.reshape(operands[0].sizes(), result.sizes()),
            Self::Transpose { order } => {
                let x = s.fresh(operands[0].sizes(), free);
                let out = order.iter().map(|&dim| x[dim].clone()).collect();
                vec![x, out]
            }
            Self::Slice { dim, .. } | Self::Concat { dim } | Self::Product { dim } | Self::ArgExtreme { dim, .. } => {
                let out = s.fresh(result.sizes(), whole_at(*dim));
                let part = |operand: &&TensorType| {
                    let mut part = out.clone();
                    part[*dim] = smallvec![s.factor(operand.sizes()[*dim], Role::Whole)];
                    part
                };
                operands.iter().map(part).chain([out.clone()]).collect()
            }
            Self::Embedding | Self::Select => {
                let out = s.fresh(result.sizes(), free);
                let (looked_up, rest, indices) = match self {
                    Self::Embedding => (0, &out[last..], &out[..last]),
                    _ => (1, &out[..], &out[..1]),
                };
                // A rank answers for the rows that it holds and gives zeros for the others.
                let row = s.factor(operands[0].sizes()[looked_up], Role::Reduced(Reduction::Sum));
                s.factors[row].positional = true;
                let mut source = rest.to_vec();
                source.insert(looked_up, smallvec![row]);
                vec![source, indices.to_vec(), out]
            }
            Self::Rotary { .. } => {
                let x = s.fresh(result.sizes(), whole_at(3));
                vec![x.clone(), x[..2].to_vec(), x]
            }
            Self::Dropout { .. } => {
                let x = s.fresh(result.sizes(), free);
                for (dim, factor) in s.factors.iter_mut().enumerate() {
                    factor.positional = true;
                    // Dim 0 counts on through the micro-batches of a step.
                    factor.follows_zigzag = dim > 0;
                }
                vec![x.clone(), x]
            }
            Self::LogitMax | Self::LogitSum | Self::CrossEntropy => {
                let rows = s.fresh(result.sizes(), free);
                let reduction = if *self == Self::LogitMax { Reduction::Max } else { Reduction::Sum };
                let class = s.factor(operands[0].sizes()[rows.len()], Role::Reduced(reduction));
                s.factors[class].positional = *self == Self::CrossEntropy;
                let logits = rows.iter().cloned().chain([smallvec![class]]).collect();
                [logits].into_iter().chain(vec![rows; operands.len()]).collect()
            }
            Self::Attention { .. } | Self::WindowAttention { .. } => {
                let key = s.fresh(operands[1].sizes(), |dim| if dim % 2 == 0 { Role::Free } else { Role::Whole });
                let &[_, tokens, heads, _] = result.sizes() else { unreachable!("the type rule requires four dims") };
                let token = s.factor(tokens, Role::Free);
                s.factors[token].positional = true;
                if let (&Self::Attention { causal, window, .. }, [_, _, _]) = (self, operands) {
                    s.factors[token].follows_zigzag = true;
                    let favours_zigzag = causal && window.is_none_or(|window| window > tokens.bound() / 2);
                    s.ring = Some(RingFactors { queries: token, keys: key[1][0], favours_zigzag });
                }
                // A mask is drawn by global index, so a rank's sequences and heads must then each be one range.
                let drops = matches!(self, Self::Attention { dropout, .. } if dropout.get() > 0.0);
                [key[0][0], key[2][0]].into_iter().for_each(|factor| s.factors[factor].positional = drops);
                let group = (heads.bound() / operands[1].sizes()[2].bound()).into();
                let member = s.factor(group, if drops { Role::Whole } else { Role::Free });
                let query = vec![key[0].clone(), smallvec![token], smallvec![key[2][0], member], key[3].clone()];
                let (operands, sinks) = self.split_sinks(operands);
                let positions = operands.get(3).map(|_| query[..2].to_vec());
                let rings = operands.get(4).map_or_else(Vec::new, |ring| {
                    let mut dims = key.clone();
                    dims[1] = smallvec![s.factor(ring.sizes()[1], Role::Whole)];
                    vec![dims; 2]
                });
                let sinks = sinks.map(|_| vec![query[2].clone()]);
                let mut value = key.clone();
                if operands[2].sizes() != operands[1].sizes() {
                    value[3] = smallvec![s.factor(operands[2].sizes()[3], Role::Whole)];
                }
                let out = [&query[..3], &value[3..]].concat();
                [query, key, value].into_iter().chain(positions).chain(rings).chain(sinks).chain([out]).collect()
            }
            Self::CacheWrite | Self::RingWrite => {
                let cache = s.fresh(result.sizes(), whole_at(1));
                let mut update = cache.clone();
                update[1] = smallvec![s.factor(operands[1].sizes()[1], Role::Whole)];
                let positions = update[..2].to_vec();
                let last = operands.get(3).map(|_| update[..1].to_vec());
                [cache.clone(), update, positions].into_iter().chain(last).chain([cache]).collect()
            }
            Self::Gather { dim } => {
                let (out, after) = (s.fresh(result.sizes(), free), dim + operands[1].dims());
                let row = s.factor(operands[0].sizes()[*dim], reduced(Reduction::Sum));
                s.factors[row].positional = true;
                vec![[&out[..*dim], &[smallvec![row]], &out[after..]].concat(), out[*dim..after].to_vec(), out]
            }
            Self::GatherNd { batch_dims } => {
                let (out, leading) = (s.fresh(result.sizes(), free), operands[1].dims() - 1);
                let depth = operands[1].sizes()[leading];
                let looked_up = s.fresh(&operands[0].sizes()[*batch_dims..][..depth.bound()], |_| Role::Whole);
                let indices = [&out[..leading], &s.fresh(&[depth], |_| Role::Whole)].concat();
                vec![[&out[..*batch_dims], &looked_up, &out[leading..]].concat(), indices, out]
            }
            Self::Foreign(op) => s.foreign(op, &[operands, &[result]].concat()),
            Self::Experts(experts) => s.mixture(*experts, operands),
            Self::Conv { groups, .. } => s.conv(operands, result, *groups),
            Self::Pool { .. } => {
                let out = s.fresh(result.sizes(), |dim| if dim < 2 { Role::Free } else { Role::Whole });
                vec![[&out[..2], &s.fresh(&operands[0].sizes()[2..], |_| Role::Whole)].concat(), out]
            }
            Self::BatchNorm { .. } => {
                let x = s.fresh(result.sizes(), free);
                [vec![x.clone()], vec![x[1..2].to_vec(); 4], vec![x]].concat()
            }
        };
        if result.dtype().is_float() {
            s.linear = self.linear_operands(operands.len());
        }
        s
    }

    fn linear_operands(&self, operands: usize) -> Vec<Vec<usize>> {
        match self {
            Self::Unary(Unary::Neg | Unary::Scale(_))
            | Self::Binary(Binary::Div)
            | Self::Reduce { reduction: Reduction::Sum, .. }
            | Self::Reshape
            | Self::Transpose { .. }
            | Self::Slice { .. }
            | Self::Dropout { .. }
            | Self::Expand
            | Self::CumSum { .. }
            | Self::Select => vec![vec![0]],
            Self::Binary(Binary::Add | Binary::Sub) | Self::Concat { .. } => vec![(0..operands).collect()],
            Self::Foreign(op) if op.is_linear => vec![(0..operands).collect()],
            Self::Binary(Binary::Mul) | Self::MatMul { .. } => {
                (0..2).map(|side| [side].into_iter().chain(2..operands).collect()).collect()
            }
            _ => Vec::new(),
        }
    }
}
