//! Reads timm's `config.json`, which names an architecture and may change its arguments.

use shardwright_base::ensure;

use super::{ResNet, Stem};
use crate::config::size;
use crate::error::{Error, Result};
use crate::json::{Fields, brief};

// Several times the largest in timm.
const MAX_BLOCKS: usize = 256;
const MAX_CHANNELS: usize = 1 << 14;
const MAX_CLASSES: usize = 1 << 24;
const MAX_SIDE: usize = 1 << 16;

/// Each depth: whether its blocks are bottlenecks, how many each stage has, and the letters of timm's variants.
const DEPTHS: [(&str, bool, [usize; 4], &[&str]); 9] = [
    ("10", false, [1, 1, 1, 1], &["t"]),
    ("14", true, [1, 1, 1, 1], &["t"]),
    ("18", false, [2, 2, 2, 2], &["", "d"]),
    ("26", true, [2, 2, 2, 2], &["", "d", "t"]),
    ("34", false, [3, 4, 6, 3], &["", "d"]),
    ("50", true, [3, 4, 6, 3], &["", "c", "d", "s", "t"]),
    ("101", true, [3, 4, 23, 3], &["", "c", "d", "s"]),
    ("152", true, [3, 8, 36, 3], &["", "c", "d", "s"]),
    ("200", true, [3, 24, 36, 3], &["", "d"]),
];

/// The wide and the grouped networks: the ResNet that each changes, its groups, and the width of one.
const WIDENED: [(&str, &str, usize, usize); 9] = [
    ("wide_resnet50_2", "resnet50", 1, 128),
    ("wide_resnet101_2", "resnet101", 1, 128),
    ("resnext50_32x4d", "resnet50", 32, 4),
    ("resnext50d_32x4d", "resnet50d", 32, 4),
    ("resnext101_32x4d", "resnet101", 32, 4),
    ("resnext101_32x8d", "resnet101", 32, 8),
    ("resnext101_32x16d", "resnet101", 32, 16),
    ("resnext101_32x32d", "resnet101", 32, 32),
    ("resnext101_64x4d", "resnet101", 64, 4),
];

/// The arguments that the graph follows, and those that act only in training.
const ARGUMENTS: [&str; 10] = [
    "avg_down",
    "base_width",
    "cardinality",
    "channels",
    "global_pool",
    "in_chans",
    "layers",
    "num_classes",
    "stem_type",
    "stem_width",
];
const TRAINING: [&str; 4] = ["drop_block_rate", "drop_path_rate", "drop_rate", "zero_init_last"];

impl ResNet {
    /// Whether timm wrote the config. [`new`](Self::new) then refuses any architecture but a ResNet by name.
    pub(crate) fn recognises(config: &Fields) -> bool {
        config.get("architecture").is_some() && config.get("model_type").is_none_or(|kind| kind == "timm_wrapper")
    }

    pub(crate) fn new(config: &Fields) -> Result<Self> {
        let name = config.text("architecture")?.unwrap_or_default();
        let mut net = Self::named(name).ok_or_else(|| {
            Error::bad(format!("timm's architecture `{name}` is not supported")).help(
                "export the model to ONNX; timm's resnet18 to resnet200, their c, d, s and t variants, wide_resnet and \
                 resnext load as they are",
            )
        })?;
        // Older files have the pretrained settings at the top.
        let pretrained = config.object("pretrained_cfg")?.unwrap_or_else(|| config.clone());
        net.input = list(&pretrained, "input_size", MAX_SIDE)?.unwrap_or(net.input);
        net.read_head(&pretrained)?;
        net.read_head(config)?;
        let arguments = config.object("model_args")?.unwrap_or_default();
        net.read_arguments(&arguments).map_err(|error| error.within("`model_args`"))?;
        Ok(net)
    }

    fn named(name: &str) -> Option<Self> {
        let widened = WIDENED.into_iter().find(|row| row.0 == name);
        let (_, name, groups, group_width) = widened.unwrap_or((name, name, 1, 64));
        let name = name.strip_prefix("resnet")?;
        let (depth, letter) = name.split_at(name.find(|c: char| !c.is_ascii_digit()).unwrap_or(name.len()));
        let (_, bottleneck, blocks, _) = DEPTHS.into_iter().find(|row| row.0 == depth && row.3.contains(&letter))?;
        Some(Self {
            input: [3, 224, 224],
            stem: match letter {
                "" => Stem::Single,
                "t" => Stem::Tiered,
                _ => Stem::Deep,
            },
            stem_width: if matches!(letter, "" | "s") { 64 } else { 32 },
            bottleneck,
            blocks,
            widths: [64, 128, 256, 512],
            groups,
            group_width,
            pools_shortcut: matches!(letter, "d" | "t"),
            classes: 1000,
        })
    }

    fn read_head(&mut self, fields: &Fields) -> Result<()> {
        let pool = fields.text("global_pool")?.unwrap_or("avg");
        ensure!(pool == "avg", "`global_pool` is `{pool}`, but only `avg` is supported"; "export the model to ONNX");
        self.classes = fields.count("num_classes", 0, MAX_CLASSES)?.unwrap_or(self.classes);
        Ok(())
    }

    fn read_arguments(&mut self, arguments: &Fields) -> Result<()> {
        let unknown = arguments.iter().filter(|(key, _)| !ARGUMENTS.contains(key) && !TRAINING.contains(key));
        let (unknown, known): (Vec<_>, _) = (unknown.map(|(key, _)| key).collect(), ARGUMENTS.join(", "));
        ensure!(
            unknown.is_empty(),
            "there is no support for `{}`", unknown.join("`, `");
            "export the model to ONNX; the supported arguments are {known}"
        );
        self.read_head(arguments)?;
        self.input[0] = size(arguments, "in_chans", MAX_CHANNELS)?.unwrap_or(self.input[0]);
        self.stem = match arguments.text("stem_type")? {
            None => self.stem,
            Some("") => Stem::Single,
            Some("deep") => Stem::Deep,
            Some("deep_tiered") => Stem::Tiered,
            Some(other) => {
                return Err(Error::bad(format!("`stem_type` is `{other}`, but must be deep, deep_tiered or empty")));
            }
        };
        self.stem_width = arguments.count("stem_width", 4, MAX_CHANNELS)?.unwrap_or(self.stem_width);
        self.blocks = list(arguments, "layers", MAX_BLOCKS)?.unwrap_or(self.blocks);
        self.widths = list(arguments, "channels", MAX_CHANNELS)?.unwrap_or(self.widths);
        self.groups = size(arguments, "cardinality", MAX_CHANNELS)?.unwrap_or(self.groups);
        self.group_width = size(arguments, "base_width", MAX_CHANNELS)?.unwrap_or(self.group_width);
        self.pools_shortcut = arguments.flag("avg_down")?.unwrap_or(self.pools_shortcut);
        ensure!(
            self.bottleneck || (self.groups, self.group_width) == (1, 64),
            "`cardinality` and `base_width` apply only to networks of bottlenecks, such as resnet50"
        );
        ensure!(
            self.widths.iter().all(|&width| (1..=4 * MAX_CHANNELS).contains(&self.inner(width))),
            "`channels`, `cardinality` and `base_width` must make each block from 1 to {} wide",
            4 * MAX_CHANNELS
        );
        Ok(())
    }
}

fn list<const N: usize>(fields: &Fields, key: &str, most: usize) -> Result<Option<[usize; N]>> {
    let Some(value) = fields.get(key) else { return Ok(None) };
    let item = |item: &serde_json::Value| Fields::default().with(key, item.clone()).count(key, 1, most).ok()?;
    let items = value.as_array().and_then(|items| items.iter().map(item).collect::<Option<Vec<_>>>()?.try_into().ok());
    ensure!(items.is_some(), "`{key}` is {}, but must be {N} whole numbers from 1 to {most}", brief(value));
    Ok(items)
}
