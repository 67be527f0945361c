//! timm's ResNets, with its module paths and weight names.

mod config;

use std::collections::BTreeMap;

use shardwright_base::ensure;
use shardwright_ir::{Binary, Builder, DType, Graph, Pooling, Unary, ValueId, Window};

use crate::error::{Error, Result};
use crate::{Checkpoint, Dim, InputSpec};

/// What comes before the first pooling.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stem {
    /// One 7 x 7 convolution.
    Single,
    /// Three of 3 x 3.
    Deep,
    /// The same, with the first narrower.
    Tiered,
}

/// A ResNet of four stages.
#[derive(Clone, Debug)]
pub(crate) struct ResNet {
    /// The channels of an image, and the height and width that it was trained at.
    input: [usize; 3],
    stem: Stem,
    stem_width: usize,
    bottleneck: bool,
    blocks: [usize; 4],
    widths: [usize; 4],
    groups: usize,
    /// The channels of a group in a stage that is 64 wide.
    group_width: usize,
    /// Whether a shortcut shrinks by a mean, rather than by the stride of its convolution.
    pools_shortcut: bool,
    /// With none, the network gives its pooled features.
    classes: usize,
}

impl ResNet {
    /// The graph's name for a stored tensor. Batch norms' counts of training steps have no part in it.
    pub(crate) fn weight_name(stored: &str) -> Option<String> {
        // Transformers wraps a timm model under this name.
        let name = stored.strip_prefix("timm_model.").unwrap_or(stored);
        (!name.ends_with(".num_batches_tracked")).then(|| name.to_owned())
    }

    pub(crate) fn inputs(&self) -> Vec<InputSpec> {
        let named = |name: &str, default| Dim::Named { name: name.to_owned(), default: Some(default) };
        let [channels, height, width] = self.input;
        let dims = vec![named("batch", 1), Dim::Fixed(channels), named("height", height), named("width", width)];
        vec![InputSpec { name: "input".to_owned(), dtype: DType::F32, dims, is_static: false }]
    }

    /// The forward pass in f32. Any checkpoint is checked against it.
    pub(crate) fn graph(&self, dims: &BTreeMap<String, usize>, checkpoint: Option<&Checkpoint>) -> Result<Graph> {
        let dim = |name: &str, default: usize| -> Result<usize> {
            let length = dims.get(name).copied().unwrap_or(default);
            ensure!(length > 0, "the input's {name} must be at least 1");
            Ok(length)
        };
        let shape = [dim("batch", 1)?, self.input[0], dim("height", self.input[1])?, dim("width", self.input[2])?];
        let mut builder = Builder::new();
        let b = &mut builder;
        let input = b.input("input", DType::F32, shape)?;
        let mut x = self.stem(b, input)?;
        for (stage, (blocks, width)) in self.blocks.into_iter().zip(self.widths).enumerate() {
            for block in 0..blocks {
                let stride = if stage > 0 && block == 0 { 2 } else { 1 };
                x = b.module(&format!("layer{}.{block}", stage + 1), |b| self.block(b, x, width, stride))?;
            }
        }
        x = b.module("global_pool", |b| b.mean(x, &[2, 3], false))?;
        if self.classes > 0 {
            x = b.module("fc", |b| {
                let weight = b.parameter("weight", DType::F32, [self.classes, channels(b, x)])?;
                let bias = b.parameter("bias", DType::F32, [self.classes])?;
                b.linear(x, weight, Some(bias))
            })?;
        }
        b.batched_output("logits", x)?;
        let graph = builder.finish()?;
        if let Some(checkpoint) = checkpoint {
            checkpoint.check(&graph, |name| self.classes == 0 && name.starts_with("fc."))?;
        }
        Ok(graph)
    }

    fn stem(&self, b: &mut Builder, mut x: ValueId) -> Result<ValueId> {
        let width = self.stem_width;
        if self.stem == Stem::Single {
            x = conv(b, "conv1", x, 64, [7, 2, 1])?;
        } else {
            x = conv(b, "conv1.0", x, if self.stem == Stem::Tiered { 3 * (width / 4) } else { width }, [3, 2, 1])?;
            x = activated(b, ["conv1.1", "conv1.2"], x)?;
            x = conv(b, "conv1.3", x, width, [3, 1, 1])?;
            x = activated(b, ["conv1.4", "conv1.5"], x)?;
            x = conv(b, "conv1.6", x, 2 * width, [3, 1, 1])?;
        }
        x = activated(b, ["bn1", "act1"], x)?;
        Ok(b.module("maxpool", |b| b.pool(Pooling::Max, x, window(3, 2, 1)))?)
    }

    /// The width inside a bottleneck of a stage.
    fn inner(&self, width: usize) -> usize {
        width * self.group_width / 64 * self.groups
    }

    fn block(&self, b: &mut Builder, input: ValueId, width: usize, stride: usize) -> Result<ValueId> {
        // Each convolution's width, and its kernel, stride and groups.
        let inner = self.inner(width);
        let layers: &[_] = if self.bottleneck {
            &[(inner, [1, 1, 1]), (inner, [3, stride, self.groups]), (4 * width, [1, 1, 1])]
        } else {
            &[(width, [3, stride, 1]), (width, [3, 1, 1])]
        };
        let mut x = input;
        for (number, &(width, shape)) in (1..).zip(layers) {
            x = conv(b, &format!("conv{number}"), x, width, shape)?;
            x = norm(b, &format!("bn{number}"), x)?;
            if number == layers.len() {
                let shortcut = self.shortcut(b, input, width, stride)?;
                x = b.binary(Binary::Add, x, shortcut)?;
            }
            x = relu(b, &format!("act{number}"), x)?;
        }
        Ok(x)
    }

    fn shortcut(&self, b: &mut Builder, mut x: ValueId, width: usize, stride: usize) -> Result<ValueId> {
        if stride == 1 && channels(b, x) == width {
            return Ok(x);
        }
        if !self.pools_shortcut {
            x = conv(b, "downsample.0", x, width, [1, stride, 1])?;
            return norm(b, "downsample.1", x);
        }
        if stride > 1 {
            let mut window = window(2, stride, 0);
            window.ceil = true;
            x = b.module("downsample.0", |b| b.pool(Pooling::Mean, x, window))?;
        }
        x = conv(b, "downsample.1", x, width, [1, 1, 1])?;
        norm(b, "downsample.2", x)
    }
}

fn channels(b: &Builder, x: ValueId) -> usize {
    b.ty(x).sizes()[1].bound()
}

fn window(kernel: usize, stride: usize, pad: usize) -> Window {
    let mut window = Window::new(&[kernel; 2]);
    (window.strides, window.pads) = (vec![stride; 2], vec![[pad; 2]; 2]);
    window
}

fn conv(
    b: &mut Builder,
    name: &str,
    x: ValueId,
    width: usize,
    [kernel, stride, groups]: [usize; 3],
) -> Result<ValueId> {
    b.module(name, |b| {
        let weight = b.parameter("weight", DType::F32, [width, channels(b, x) / groups, kernel, kernel])?;
        b.conv(x, weight, None, window(kernel, stride, kernel / 2), groups)
    })
    .map_err(Error::from)
}

fn norm(b: &mut Builder, name: &str, x: ValueId) -> Result<ValueId> {
    let width = channels(b, x);
    b.module(name, |b| {
        let [weight, bias, mean, variance] =
            ["weight", "bias", "running_mean", "running_var"].map(|name| b.parameter(name, DType::F32, [width]));
        Ok(b.batch_norm(x, [weight?, bias?, mean?, variance?], 1e-5)?)
    })
}

fn relu(b: &mut Builder, name: &str, x: ValueId) -> Result<ValueId> {
    Ok(b.module(name, |b| b.unary(Unary::Relu, x))?)
}

/// A batch norm and a ReLU, under these names.
fn activated(b: &mut Builder, names: [&str; 2], x: ValueId) -> Result<ValueId> {
    let x = norm(b, names[0], x)?;
    relu(b, names[1], x)
}
