//! A tiny model of each family with experts, latent attention or other variants, against transformers.

use shardwright::ir::{Optimizer, Recompute, Tensor};
use shardwright::{Held, Hyperparameters, Options, PipelineDegree, Planned, TrainOptions, Trainer, ZeroStage, plan};
use shardwright_fixtures::{fixture, list, on_cpus, open};
use shardwright_models::PADDING_LABEL;

use super::families::{expected_of, generates_like_transformers};

/// The degrees of a plan.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    pub(super) dp: usize,
    pub(super) cp: usize,
    pub(super) tp: usize,
    pub(super) pp: usize,
    pub(super) ep: Option<usize>,
}

pub(super) const ONE: Split = Split { dp: 1, cp: 1, tp: 1, pp: 1, ep: None };
const DENSE: [Split; 5] =
    [ONE, Split { dp: 2, ..ONE }, Split { tp: 2, ..ONE }, Split { cp: 2, ..ONE }, Split { pp: 2, ..ONE }];
/// Few of the fixtures' experts divide by 3 or 4, and in a decode step some rank gets no token.
const ROUTED: [Split; 6] = [
    Split { tp: 2, ep: Some(1), ..ONE },
    Split { tp: 3, ep: Some(3), ..ONE },
    Split { dp: 2, ep: Some(2), ..ONE },
    Split { dp: 4, ep: Some(2), ..ONE },
    Split { dp: 2, tp: 2, ep: Some(2), ..ONE },
    Split { dp: 2, pp: 2, ep: Some(2), ..ONE },
];

impl Split {
    pub(super) fn options(self, sizes: [usize; 3]) -> Options {
        let mut options = on_cpus(&(self.dp * self.cp * self.tp * self.pp).to_string(), sizes);
        (options.dp, options.cp, options.tp, options.ep) = (Some(self.dp), Some(self.cp), Some(self.tp), self.ep);
        options.pp = Some(PipelineDegree::Exactly(self.pp));
        options
    }

    pub(super) fn training(self, [batch, tokens]: [usize; 2], micro_batches: usize) -> Options {
        let (mut options, mut train) = (self.options([batch, tokens, 0]), TrainOptions::default());
        (train.optimizer, train.accumulate) = (Optimizer::Sgd, Some(micro_batches));
        if self.dp == 4 {
            (train.zero, train.recompute) = (Some(ZeroStage::new(3)), Some(Recompute::Full));
        }
        (options.max_new_tokens, options.train) = (None, Some(train));
        options
    }
}

/// The mean loss of these sequences, which are padded to the longest.
pub(super) fn step(planned: &Planned, trainer: &mut Trainer, rows: &[Vec<i32>]) -> f32 {
    let tokens = rows.iter().map(Vec::len).max().unwrap();
    let label =
        |row: &[i32], at: usize| row.get(at + 1).copied().unwrap_or(if at < row.len() { -100 } else { PADDING_LABEL });
    let inputs = |rows: &[Vec<i32>]| {
        let input = |element: &dyn Fn(&[i32], usize) -> i32| {
            let elements: Vec<i32> = rows.iter().flat_map(|row| (0..tokens).map(|at| element(row, at))).collect();
            Tensor::from_i32(&[rows.len(), tokens], &elements).unwrap()
        };
        let ids = input(&|row, at| row.get(at).copied().unwrap_or(0));
        [("input_ids", ids), ("positions", input(&|_, at| at as i32)), ("labels", input(&label))]
    };
    let micro_batches = planned.plan().training.as_ref().unwrap().accumulation;
    let batches: Vec<_> = rows.chunks(rows.len() / micro_batches).map(inputs).collect();
    let named: Vec<_> = batches.iter().map(|batch| batch.each_ref().map(|(name, tensor)| (*name, tensor))).collect();
    let named: Vec<&[(&str, &Tensor)]> = named.iter().map(|batch| &batch[..]).collect();
    let targets: usize = rows.iter().map(|row| row.len() - 1).sum();
    trainer.step(&named, targets as f32, &Hyperparameters::new(Optimizer::Sgd)).unwrap().loss
}

/// A weight's gradient by transformers' name, for which Phi's fused projections are joined again.
fn gradient(trainer: &Trainer, name: &str) -> Vec<f32> {
    let parts: &[&str] = match name.rsplit('.').nth(1) {
        Some("qkv_proj") => &["q.weight", "k.weight", "v.weight"],
        Some("gate_up_proj") => &["gate.weight", "up.weight"],
        _ => &["weight"],
    };
    let gather = |part| trainer.gather(&name.replace("weight", part), Held::Gradient).unwrap().to_f32();
    parts.iter().copied().flat_map(gather).collect()
}

fn trains_like_transformers(name: &str, split: Split, micro_batches: usize) {
    let (expected, model) = (&expected_of(name)["training"], open(&fixture(name)));
    let rows: Vec<Vec<i32>> = list(&expected["rows"]);
    let options = split.training([rows.len(), rows[0].len()], micro_batches);
    let planned = plan(&model, &options).unwrap_or_else(|error| panic!("{name} under {split:?}: {error}"));
    let mut trainer = planned.trainer(&model.checkpoint().unwrap()).unwrap();
    let loss = step(&planned, &mut trainer, &rows);
    assert!((f64::from(loss) - expected["loss"].as_f64().unwrap()).abs() < 1e-4, "{name} under {split:?}: {loss}");
    for (weight, figures) in expected["gradients"].as_object().unwrap() {
        let ours = gradient(&trainer, weight).into_iter().map(f64::from);
        let norm = ours.clone().map(|element| element * element).sum::<f64>().sqrt();
        let probe: f64 = ours.enumerate().map(|(index, element)| element * (index as f64).cos()).sum();
        let wanted: Vec<f64> = list(figures);
        let is_close = (norm - wanted[0]).abs().max((probe - wanted[1]).abs()) <= 1e-3 * wanted[0] + 1e-6;
        assert!(is_close, "{weight} of {name} under {split:?}: {norm} and {probe}, not {wanted:?}");
    }
}

fn matches_transformers(family: &str, more: &[Split]) {
    let name = format!("families/{family}");
    let config = std::fs::read_to_string(fixture(&name) + "/config.json").unwrap();
    let has_balance_loss = config.contains(r#""output_router_logits": true"#);
    for &split in DENSE.iter().chain(more) {
        trains_like_transformers(&name, split, if has_balance_loss { 1 } else { split.pp });
        if split.cp == 1 {
            generates_like_transformers(&name, &format!("{name} under {split:?}"), |_, sizes| split.options(sizes));
        }
    }
}

macro_rules! families {
    ($($family:ident: $more:expr),* $(,)?) => {$(
        #[test]
        fn $family() {
            matches_transformers(stringify!($family), $more);
        }
    )*};
}

families! {
    mixtral: &ROUTED,
    mixtral_fused: &ROUTED,
    qwen3_moe: &ROUTED,
    olmoe: &ROUTED,
    deepseek_v2: &ROUTED,
    deepseek_v3: &ROUTED,
    glm4_moe: &ROUTED,
    gpt_oss: &ROUTED,
    gemma2: &[],
    gemma3: &[],
    phi3: &[],
    olmo2: &[],
}

#[test]
fn a_plan_with_long_rope_for_long_texts_refuses_a_short_one() {
    let model = open(&fixture("families/phi3"));
    let planned = plan(&model, &ONE.options([1, 20, 4])).unwrap();
    let mut generator = shardwright::Generator::new(&planned, &model.checkpoint().unwrap()).unwrap();
    assert!(generator.prefill(&[vec![5; 14]]).unwrap_err().to_string().contains("frequencies for over 14"));
    assert!(generator.prefill(&[vec![5; 15]]).is_ok());
}
