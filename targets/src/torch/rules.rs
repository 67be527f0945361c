//! What PyTorch can do at each place in a graph, and why not.

use shardwright_ir::{Binary, Error, GradientPlan, Layout, Mesh, Op, Placement, Plan, Recompute, ValueId};
use shardwright_passes::Memory;
use shardwright_search::{ExtraBytes, Passage, Restriction};

use super::{Axes, Site, Sites, families};

/// Why PyTorch cannot do something.
pub(super) type Allowed = Result<(), &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Allowed {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// What may happen to a value along `tp` as it passes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    /// Nothing: it is in the model's own code.
    Fixed,
    /// Nothing, as it is returned.
    Returned,
    /// A module's hook converts it.
    Hook,
    /// A hook may slice it. A gather would be priced again for the backward pass, where PyTorch keeps its result.
    Slice,
    /// It is a weight, which only `fully_shard` gathers. A bias may join a pending sum.
    Weight,
}

const RULES: [Rule; 5] = [Rule::Fixed, Rule::Returned, Rule::Hook, Rule::Slice, Rule::Weight];

impl Axes {
    pub(crate) fn along(&self, layout: &Layout) -> Placement {
        self.tensor.map_or(Placement::Replicate, |axis| layout.placement(axis))
    }

    fn is_plain(&self, layout: &Layout) -> Allowed {
        let plain = layout.splits().iter().all(|split| split.axis.is_whole() && (split.outer, split.unit) == (1, 1));
        require(plain, "DTensor cuts a dim into plain chunks, which here would not be whole heads")
    }

    pub(super) fn converts(&self, rule: Rule, from: &Layout, to: &Layout) -> Allowed {
        let finishes = self.data.iter().any(|&axis| from.is_pending_on(axis) && !to.is_pending_on(axis));
        require(
            !finishes || rule == Rule::Returned,
            "ranks with different samples exchange only weights and gradients",
        )?;
        match (rule, self.along(from), self.along(to)) {
            (_, from, to) if from == to => Ok(()),
            (Rule::Weight, Placement::Replicate, Placement::Pending(_)) => Ok(()),
            (Rule::Weight, ..) => Err("a weight must be read as it is stored along `tp`"),
            (Rule::Fixed | Rule::Returned, ..) => {
                Err("a value can be converted only as it enters or leaves a Linear, or leaves an Embedding or a norm")
            }
            (_, _, Placement::Pending(_)) => Err("a sum cannot be left pending"),
            (_, Placement::Split(_), Placement::Split(_)) => Err("there is no all-to-all between modules"),
            (Rule::Slice, from, _) => require(from == Placement::Replicate, "the backward pass cannot gather again"),
            (Rule::Hook, ..) => Ok(()),
        }
    }

    pub(super) fn converts_gradient(&self, rule: Rule, from: &Layout, to: &Layout) -> Allowed {
        let has_hook = matches!(rule, Rule::Hook | Rule::Slice) && !matches!(self.along(to), Placement::Pending(_));
        let possible = has_hook || rule == Rule::Weight || self.along(from) == self.along(to);
        require(possible, "a gradient is converted only where its value is")
    }
}

impl Sites<'_> {
    pub(super) fn rule_at(&self, value: ValueId, passage: Passage) -> Rule {
        match passage {
            _ if *self.op(value) == Op::Parameter => Rule::Weight,
            Passage::Result if self.is_transposed_norm(value) => Rule::Fixed,
            Passage::Result if self.site(value) != Site::Inner => Rule::Hook,
            Passage::Operand(user, 0) if self.site(user) == Site::Linear => {
                let again = self.flow.as_ref().is_some_and(|flow| flow.converts_again(user, 0));
                if again { Rule::Slice } else { Rule::Hook }
            }
            Passage::Output => Rule::Returned,
            _ => Rule::Fixed,
        }
    }

    fn is_transposed_norm(&self, value: ValueId) -> bool {
        let is_of_heads = self.site(value) == Site::Norm && self.graph.ty(value).dims() == 4;
        is_of_heads && families::transposes_before_head_norms(self.graph)
    }

    /// Whether the data axes split the batch. Otherwise each of their positions does the same work.
    pub(crate) fn splits_batch(&self, axes: &Axes) -> bool {
        self.mixer.is_none() && self.batch.is_some_and(|batch| batch.is_multiple_of(axes.replicas()))
    }

    /// Whether the layout cuts the tokens along `tp`. Such a value stays a DTensor, so that the model sees its length.
    pub(super) fn cuts_tokens(&self, value: ValueId, layout: &Layout, axes: &Axes) -> bool {
        matches!(axes.along(layout), Placement::Split(dim) if self.graph.ty(value).sizes()[dim].symbol().is_some())
    }

    /// What holds for any activation, wherever it is.
    fn lies(&self, value: ValueId, layout: &Layout, axes: &Axes) -> Allowed {
        axes.is_plain(layout)?;
        let batch = self.batch_dims[value.index()];
        let wanted = batch.filter(|_| self.splits_batch(axes));
        let cuts = layout.splits().iter().filter(|split| Some(split.axis) != axes.tensor);
        let by_batch = axes.data.iter().filter_map(|&axis| Some((wanted?, axis)));
        let is_term = axes.data.iter().any(|&axis| layout.is_pending_on(axis));
        let as_data =
            cuts.map(|split| (split.dim, split.axis)).eq(by_batch) && (!is_term || self.graph.ty(value).dims() == 0);
        require(as_data, "the axes other than `tp` must split the batch evenly, and nothing else")?;
        require(batch.is_none_or(|dim| axes.along(layout) != Placement::Split(dim)), "`tp` cannot split the batch")?;
        require(self.flow.is_some() || !self.cuts_tokens(value, layout, axes), "tokens are split only in training")
    }

    /// A plain tensor does not know its whole shape, so a hook takes all shards to be of one size.
    fn is_even(&self, value: ValueId, layout: &Layout, axes: &Axes) -> Allowed {
        let mut cuts = layout.splits().iter().filter(|split| Some(split.axis) == axes.tensor);
        let divides =
            cuts.all(|split| self.graph.ty(value).sizes()[split.dim].bound().is_multiple_of(split.axis.size()));
        require(divides, "between modules, all shards must be of one size")
    }

    /// A trace has its example's lengths, but may be run on others, which need not split evenly. Only the features of a
    /// module's output are sure to stay as they are. Stored plans may cut other dims, so this binds only the search.
    fn suits_any_length(&self, value: ValueId, layout: &Layout, axes: &Axes) -> bool {
        let Placement::Split(dim) = axes.along(layout) else { return true };
        !self.is_traced() || self.site(value) == Site::Inner || dim + 1 == self.graph.ty(value).dims()
    }

    pub(super) fn may_hold(&self, value: ValueId, layout: &Layout, axes: &Axes) -> Allowed {
        if *self.op(value) == Op::Parameter {
            axes.is_plain(layout)?;
            let last =
                layout.splits().iter().rfind(|split| split.dim == 0).filter(|cut| Some(cut.axis) == axes.shard());
            let as_fsdp = layout.splits().iter().all(|split| Some(split.axis) == axes.tensor || Some(split) == last);
            return require(as_fsdp, "`fully_shard` cuts a weight's first dim, along the last axis that is not `tp`");
        }
        self.lies(value, layout, axes)?;
        require(!matches!(axes.along(layout), Placement::Pending(_)), "a sum cannot be left pending between modules")?;
        let is_whole = axes.along(layout) == Placement::Replicate;
        require(is_whole || *self.op(value) != Op::Input, "inputs must be whole along `tp`")?;
        self.is_even(value, layout, axes)
    }

    pub(super) fn may_run(&self, value: ValueId, layouts: &[Layout], axes: &Axes) -> Allowed {
        let (node, site) = (self.graph.node(value), self.site(value));
        let tensors = || node.operands().iter().copied().chain([value]).zip(layouts);
        let is_weight = |tensor: ValueId| *self.op(tensor) == Op::Parameter;
        let is_cut = |layout: &Layout| axes.along(layout) != Placement::Replicate;
        for (tensor, layout) in tensors() {
            if is_weight(tensor) {
                axes.is_plain(layout)?;
                let is_whole = axes.data.iter().all(|&axis| layout.placement(axis) == Placement::Replicate);
                require(is_whole, "a weight can be read split only along `tp`")?;
            } else {
                self.lies(tensor, layout, axes)?;
            }
        }
        if !layouts.iter().any(is_cut) {
            return Ok(());
        }
        if site.splits_weights() {
            let weight = &layouts[usize::from(site == Site::Linear)];
            let is_split = matches!(axes.along(weight), Placement::Split(_));
            require(is_split, "a Linear or an Embedding can be split only by its weight")?;
            return if site == Site::Linear { self.is_even(node.operands()[0], &layouts[0], axes) } else { Ok(()) };
        }
        let cuts_tokens = tensors().any(|(tensor, layout)| self.cuts_tokens(tensor, layout, axes));
        let is_blind = match node.op() {
            Op::Norm { .. } => site == Site::Norm,
            _ if node.operands().iter().any(|&operand| is_weight(operand)) => false,
            Op::Binary(Binary::Add) if cuts_tokens => layouts.iter().all(is_cut),
            _ if cuts_tokens => false,
            // The model repeats its KV heads a fixed number of times.
            Op::Attention { .. } | Op::WindowAttention { .. } => layouts[..3].iter().all(is_cut),
            Op::Unary(_) | Op::Binary(_) | Op::Dropout { .. } | Op::Foreign(_) => true,
            op => matches!(op, Op::Reshape | Op::Rotary { .. } | Op::CacheWrite | Op::RingWrite),
        };
        require(is_blind, "the model's own code cannot run on such shards")?;
        tensors().try_for_each(|(tensor, layout)| self.may_hold(tensor, layout, axes))
    }

    pub(super) fn may_sum(&self, value: ValueId, gradient: &Layout, axes: &Axes) -> Allowed {
        let is_shared = matches!(axes.along(gradient), Placement::Pending(_));
        require(!is_shared || self.may_share(value), "only Linears that read one module's output can share a reduction")
    }
}

impl Restriction for Sites<'_> {
    fn admits(&self, mesh: &Mesh) -> Result<(), Error> {
        let axes = Axes::of(mesh);
        let refuse = |why: String, help: &str| {
            Err(Error::new(format!("PyTorch cannot use the mesh {mesh}: {why}")).with_help(help))
        };
        if (0..mesh.ranks()).any(|rank| mesh.device(rank) != rank) {
            return refuse("its groups keep their ranks in order".into(), "drop the device order");
        }
        if axes.data.len() > 2 {
            return refuse(
                "`fully_shard` takes two axes at most".into(),
                "keep `tp`, one axis that replicates and one that shards",
            );
        }
        if axes.tensor.is_some_and(|tensor| axes.data.iter().any(|axis| axis.index() > tensor.index())) {
            return refuse("`fully_shard` needs its axes before `tp`".into(), "put `tp` last");
        }
        if axes.data.is_empty() || self.flow.is_none() || self.splits_batch(&axes) {
            return Ok(());
        }
        match (self.mixer, self.batch) {
            (Some(mixer), _) => refuse(
                format!(
                    "{} mixes the samples of a batch, so splitting them would change the result",
                    self.graph.describe(mixer)
                ),
                "use only the axis `tp`; or if that is a batch norm, make it a SyncBatchNorm or put it in eval mode; \
                 or if it is a loss that sums, take the mean, and mask with `ignore_index`",
            ),
            (None, Some(_)) if mesh.axis("cp").is_ok_and(|axis| axis.size() > 1) => refuse(
                "PyTorch's plans have no context parallelism, and `cp` cannot split this micro-batch".into(),
                "plan again with --target torch, and with no axis `cp`",
            ),
            (None, Some(batch)) => refuse(
                format!("{} ranks cannot share a micro-batch of {batch} equally", axes.replicas()),
                "use a --batch that they divide, or name the axis `tp` for tensor parallelism",
            ),
            (None, None) => refuse("the module takes only one size of batch".into(), "use only the axis `tp`"),
        }
    }

    fn recomputes(&self, mode: Recompute) -> bool {
        mode == Recompute::None || (mode == Recompute::Full && !self.has_other_layers)
    }

    fn class(&self, value: ValueId) -> usize {
        self.classes[value.index()]
    }

    fn runs(&self, value: ValueId, layouts: &[Layout], mesh: &Mesh) -> bool {
        self.may_run(value, layouts, &Axes::of(mesh)).is_ok()
    }

    fn is_held(&self, value: ValueId) -> bool {
        self.site(value) != Site::Inner
    }

    fn holds(&self, value: ValueId, layout: &Layout, mesh: &Mesh) -> bool {
        let axes = Axes::of(mesh);
        self.may_hold(value, layout, &axes).is_ok() && self.suits_any_length(value, layout, &axes)
    }

    fn sums(&self, value: ValueId, gradient: &Layout, mesh: &Mesh) -> bool {
        self.may_sum(value, gradient, &Axes::of(mesh)).is_ok()
    }

    fn shards(&self, read: &Layout, shard: &Layout, mesh: &Mesh) -> bool {
        let axes = Axes::of(mesh);
        axes.along(read) == axes.along(shard)
    }

    fn rule(&self, value: ValueId, passage: Passage) -> u8 {
        self.rule_at(value, passage) as u8
    }

    fn converts(&self, rule: u8, from: &Layout, to: &Layout, mesh: &Mesh) -> bool {
        Axes::of(mesh).converts(RULES[usize::from(rule)], from, to).is_ok()
    }

    fn converts_gradient(&self, rule: u8, from: &Layout, to: &Layout, mesh: &Mesh) -> bool {
        Axes::of(mesh).converts_gradient(RULES[usize::from(rule)], from, to).is_ok()
    }

    fn extra_bytes(&self, value: ValueId, layouts: &[&Layout]) -> ExtraBytes {
        self.eager_bytes(value, layouts)
    }

    fn lasting_bytes(&self, weight: ValueId, plan: &GradientPlan, micro_batches: usize) -> u64 {
        self.state(weight, plan, micro_batches).lasting()
    }

    fn memory(&self, plan: &Plan) -> Option<Memory> {
        self.footprint(plan).map(|footprint| footprint.memory())
    }
}
