//! Random convolutions, poolings and batch norms.

use shardwright_ir::{Error, Pooling, Size, ValueId, Window};

use super::RandomGraph;

impl RandomGraph<'_> {
    /// Adds a convolution (kinds 0 to 2), a pooling (3) or a batch norm (4).
    pub(super) fn spatial(&mut self, kind: usize) -> Result<ValueId, Error> {
        let (dice, batch) = (self.dice, self.size());
        let dims = dice.pick(&[2, 1, 2, 3]);
        let draw = |options: &[usize]| (0..dims).map(|_| dice.pick(options)).collect::<Vec<_>>();
        let mut window = Window::new(&draw(&[2, 1, 3][..if dims < 3 { 3 } else { 2 }]));
        (window.strides, window.dilations, window.ceil) =
            (draw(&[1, 2]), draw(&[1, 1, 2]), kind == 3 && dice.one_in(2));
        // With these, every window holds an element of the input.
        window.pads = window.kernel.iter().map(|&kernel| [0; 2].map(|_| dice.below(kernel.min(2)))).collect();
        let space = (0..dims).map(|dim| (window.kernel[dim] - 1) * window.dilations[dim] + 2 + dice.below(2));
        let groups = [1, dice.pick(&[2, 3, 5]), dice.pick(&[1, 4]), 1, 1][kind];
        let [inputs, outputs] = [0; 2].map(|_| dice.pick(if groups == 1 { &[3, 1, 2, 5][..] } else { &[1, 2, 3] }));
        let fixed = |lengths: &[usize]| lengths.iter().map(|&length| length.into()).collect::<Vec<Size>>();
        let x = self.operand(&[vec![batch, (groups * inputs).into()], space.map(Size::from).collect()].concat(), None);
        match kind {
            0..3 => {
                let weight = self.operand(&fixed(&[&[groups * outputs, inputs], &window.kernel[..]].concat()), None);
                let bias = (!dice.one_in(3)).then(|| self.operand(&fixed(&[groups * outputs]), None));
                self.b.conv(x, weight, bias, window, groups)
            }
            3 => self.b.pool(dice.pick(&[Pooling::Max, Pooling::Mean, Pooling::MeanWithPadding]), x, window),
            _ => {
                let [weight, bias, mean] = [0; 3].map(|_| self.operand(&fixed(&[inputs]), None));
                let variance = self.source(self.dtype, &fixed(&[inputs]), 1..9);
                self.b.batch_norm(x, [weight, bias, mean, variance], 0.01)
            }
        }
    }
}
