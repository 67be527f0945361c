//! Kernels that need a whole row at once: softmax, norms and rotary embedding.

use shardwright_ir::{Error, Op, RotaryPart, Scalar};

use super::abi::structs;
use super::common::{Data, Divisor, Teams};
use super::dispatch::Backward;
use super::fusion::Fusable;
use super::modules::entry;
use super::reduce::Reduce;
use super::{Address, ENOUGH_BLOCKS, Operand, Script, THREADS, no_kernel};

structs! {
    Softmax { teams: Teams, length: usize, inner: Divisor, x: Data, incoming: Data, out: Data }

    /// `added` goes to each weight.
    Norm { teams: Teams, width: usize, centred: bool, epsilon: f32, added: f32, x: Data, weight: Data, bias: Data, out: Data }

    /// Each team has a row of each of the sums.
    NormGradients { norm: Norm, incoming: Data, weight_sums: Data, bias_sums: Data }

    /// So many `pairs` of each head, `step` columns apart from the `first` on. The two of a pair lie `apart`.
    Rotary {
        items: usize, pairs: Divisor, heads: Divisor, width: usize, first: usize, step: usize, apart: usize,
        sine_scale: f32, cosine_scale: f32, positions: Address, x: Data, out: Data, frequencies: [f32; THREADS],
    }
}

impl Norm {
    fn new([x, weight]: [&Operand; 2], op: &Op, out: Data) -> Result<Self, Error> {
        let &Op::Norm { centred, epsilon, adds_one, .. } = op else { return Err(no_kernel(op)) };
        let width = x.width();
        let teams = Teams::new(x.elements() / width, width.div_ceil(4), 1);
        let added = f32::from(adds_one);
        Ok(Self {
            teams,
            width,
            centred,
            epsilon: epsilon.get(),
            added,
            x: x.data(),
            weight: weight.data(),
            bias: Data::NONE,
            out,
        })
    }
}

impl Script {
    /// The softmax of `x`. With an `incoming` gradient it is the backward, and `x` is the forward's result.
    pub(super) fn softmax(&mut self, x: &Operand, incoming: Option<&Operand>, dim: usize, out: &Operand) {
        let (length, inner) = (x.shape[dim], x.elements_from(dim + 1));
        let teams = Teams::new(x.elements() / length, length.div_ceil(4), inner);
        let kernel = if incoming.is_some() { entry::softmax_backward } else { entry::softmax };
        let (inner, incoming) = (inner.into(), Data::optional(incoming));
        self.launch(kernel, teams.blocks(), Softmax { teams, length, inner, x: x.data(), incoming, out: out.data() });
    }

    pub(super) fn norm(&mut self, op: &Op, inputs: &[Operand], out: &Operand) -> Result<(), Error> {
        let norm = Norm::new([&inputs[0], &inputs[1]], op, out.data())?;
        let norm = Norm { bias: Data::optional(inputs.get(2)), ..norm };
        self.latest = Some(Fusable::Norm(norm));
        self.launch(entry::normalise, norm.teams.blocks(), norm);
        Ok(())
    }

    pub(super) fn norm_backward(&mut self, call: &Backward<'_>) -> Result<(), Error> {
        let norm = Norm::new([call.tensor(0)?, call.tensor(1)?], call.op, Data::optional(call.gradient(0)))?;
        let ((room, bytes), Norm { teams, width, .. }) = (self.room(), norm);
        let blocks = teams.blocks().min(ENOUGH_BLOCKS).min(bytes / 2 / (4 * width * teams.in_block()));
        if blocks == 0 {
            return Err(Error::new(format!("a GPU takes the gradient of norms up to {} wide, not {width}", bytes / 8)));
        }
        let sums = |operand: usize| {
            call.gradient(operand).map(|out| (Data::floats(room + ((operand - 1) * bytes / 2) as Address), out))
        };
        let [weight_sums, bias_sums] = [1, 2].map(|operand| sums(operand).map_or(Data::NONE, |sums| sums.0));
        let gradients = NormGradients { norm, incoming: call.incoming.data(), weight_sums, bias_sums };
        self.launch(entry::normalise_backward, blocks, gradients);
        let dims = [(teams.lines.min(blocks * teams.in_block()), [width, 0, 0, 0]), (width, [1, 0, 0, 0])];
        for (sums, out) in [1, 2].into_iter().filter_map(sums) {
            self.fold(Reduce::sum(&dims, |dim| dim == 0, [sums, Data::NONE, Data::NONE], out.data()), true);
        }
        Ok(())
    }

    /// A negative scale for the sines turns the other way.
    pub(super) fn rotary(
        &mut self,
        x: &Operand,
        positions: &Operand,
        frequencies: &[Scalar],
        part: RotaryPart,
        [sine_scale, cosine_scale]: [f32; 2],
        out: &Operand,
    ) {
        if x.width() > 2 * frequencies.len() {
            self.expand(x, out);
        }
        let [step, apart] = if part.is_interleaved { [2, 1] } else { [1, frequencies.len()] };
        for (index, some) in frequencies.chunks(THREADS).enumerate() {
            let rotary = Rotary {
                items: x.elements() / x.width() * some.len(),
                pairs: some.len().into(),
                heads: x.shape[2].into(),
                width: x.width(),
                first: part.start + index * THREADS * step,
                step,
                apart,
                sine_scale,
                cosine_scale,
                positions: positions.address,
                x: x.data(),
                out: out.data(),
                frequencies: std::array::from_fn(|pair| some.get(pair).map_or(0.0, |frequency| frequency.get())),
            };
            self.each(entry::rotary, rotary.items, rotary);
        }
    }
}
