//! ResNet-18 and MiniLM on 2 CPU ranks, against onnxruntime and PyTorch on 2 threads.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright::ir::Tensor;
use shardwright::{Model, Options, Progress, Runner, Tensors, load_tensors, save_tensors};

use crate::run::json;
use crate::shell::{python, root};
use crate::targets::{Targets, median};

const RESNET: &str = "timm/resnet18.a1_in1k";
const MINILM: &str = "Xenova/all-MiniLM-L6-v2/onnx/model.onnx";
/// Each case's network, as the driver names it, and its batch.
const CASES: [(&str, usize); 4] = [("ResNet-18", 1), ("ResNet-18", 32), ("MiniLM", 1), ("MiniLM", 16)];
const TOKENS: usize = 128;
const ROUNDS: usize = 3;
/// After one pass to warm up, a round has at least so many passes and lasts at least so long.
const PASSES: usize = 3;
const SECONDS: f64 = 1.0;
const PEERS: [&str; 2] = ["onnxruntime", "PyTorch"];

struct Case {
    name: String,
    /// What the driver calls its files.
    stem: String,
    model: Model,
    inputs: Tensors,
    /// The best round's milliseconds: ours, and then the peers'.
    times: [f64; 3],
}

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    let packages = ["numpy", "onnx", "onnxruntime", "safetensors", "timm", "torch", "transformers"];
    let (python, folder) = (peers.then(|| python(&packages)).transpose()?, tempfile::tempdir()?);
    let mut cases = CASES.iter().map(|&case| Case::new(case, folder.path())).collect::<Result<Vec<_>>>()?;

    // The machine's speed drifts, so the contenders take turns.
    for _ in 0..ROUNDS {
        let outputs = cases.iter_mut().map(Case::measure).collect::<Result<Vec<_>>>()?;
        let Some(python) = &python else { continue };
        for (index, peer) in PEERS.into_iter().enumerate() {
            let mut driver = Command::new(python);
            driver.arg(root().join("xtask/src/bin/bench/networks_peers.py")).arg(peer).arg(folder.path());
            let times = json(driver.args(["--passes", &PASSES.to_string(), "--seconds", &SECONDS.to_string()]))?;
            for (case, ours) in cases.iter_mut().zip(&outputs) {
                let time = times[&case.stem].as_f64().with_context(|| format!("{peer} did not time {}", case.name))?;
                case.times[1 + index] = case.times[1 + index].min(time);
                let theirs = load_tensors(&folder.path().join(format!("{}.{peer}", case.stem)))?["output"].to_f32();
                let agree = ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= 1e-3);
                ensure!(agree, "{peer} differs from us by more than 1e-3 on {}", case.name);
            }
        }
    }

    let heading = format!("ms, best of {ROUNDS} rounds' medians");
    println!("\n{heading:36} {:>12} {:>12} {:>12}", "Shardwright", PEERS[0], PEERS[1]);
    for Case { name, times: times @ [ours, onnxruntime, torch], .. } in &cases {
        let shown: String = times.iter().filter(|time| time.is_finite()).map(|time| format!(" {time:12.1}")).collect();
        println!("{name:36}{shown}");
        if peers {
            targets.at_most(&format!("{name}: time over onnxruntime's"), ours / onnxruntime, 1.25);
            targets.at_least(&format!("{name}: times faster than PyTorch at its best"), torch / ours, 1.0);
        }
    }
    Ok(())
}

impl Case {
    /// Draws the inputs, and leaves them in the folder for the peers.
    fn new((network, batch): (&str, usize), folder: &Path) -> Result<Self> {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let (spec, inputs) = if network == "MiniLM" {
            let ids: Vec<i64> = (0..batch * TOKENS).map(|_| random.random_range(1000..30_000)).collect();
            let (mask, types) = (vec![1; ids.len()], vec![0; ids.len()]);
            let named = [("input_ids", ids), ("attention_mask", mask), ("token_type_ids", types)];
            let tensor =
                |(name, ids): (&str, Vec<i64>)| Ok((name.to_owned(), Tensor::from_i64(&[batch, TOKENS], &ids)?));
            (MINILM, named.into_iter().map(tensor).collect::<Result<_>>()?)
        } else {
            let pixels: Vec<f32> = (0..batch * 3 * 224 * 224).map(|_| random.random_range(-2.0..2.0)).collect();
            (RESNET, Tensors::from([("input".to_owned(), Tensor::from_f32(&[batch, 3, 224, 224], &pixels)?)]))
        };
        let (name, stem) = (format!("{network}, batch {batch}"), format!("{network}_{batch}"));
        save_tensors(&inputs, &folder.join(format!("{stem}.safetensors")))?;
        Ok(Self { name, stem, model: Model::open(spec, Progress::default())?, inputs, times: [f64::INFINITY; 3] })
    }

    /// Times one round, and gives the network's one output.
    fn measure(&mut self) -> Result<Vec<f32>> {
        let mut options = Options::default();
        (options.ranks, options.inputs) = (Some(2), Some(self.inputs.clone()));
        let mut runner = Runner::new(&shardwright::plan(&self.model, &options)?, &self.model.checkpoint()?)?;
        let (outputs, mut seconds) = (runner.run(&self.inputs)?, Vec::new());
        while seconds.len() < PASSES || seconds.iter().sum::<f64>() < SECONDS {
            let start = Instant::now();
            runner.run(&self.inputs)?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        self.times[0] = self.times[0].min(1e3 * median(seconds));
        Ok(outputs.values().next().context("the network has no output")?.to_f32())
    }
}
