//! Real models as jobs. These download them unless they are cached.

use serde_json::Value;
use shardwright::ir::Tensor;
use shardwright::{Job, Model, Options, Tensors, TrainEvent, TrainOptions, TrainSettings, load_tensors, save_tensors};

use crate::Folder;

#[test]
#[ignore = "needs SmolLM2"]
fn smollm2_generates_the_reference_tokens_over_tcp() {
    let reference: Value = serde_json::from_str(include_str!("../../../api/tests/fixtures/smollm2.json")).unwrap();
    let (folder, cases) = (Folder::new(), &reference["cases"].as_array().unwrap()[..2]);
    for ranks in [2, 3] {
        // With no other transport, ranks that could not use TCP could not talk at all.
        let launch = format!("OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp SELF launch -n {ranks} --");
        let generate = "SELF generate HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 24 --ignore-eos --json";
        let mut command = folder.command(&format!("{launch} {generate} --recipe tp --prompt"));
        let ran = folder.finish(command.args(cases.iter().map(|case| case["prompt"].as_str().unwrap())));
        ran.check(0, "");
        let generated: Value = serde_json::from_str(&ran.stdout).unwrap();
        assert_eq!(generated["plan"]["mesh"][0]["size"], ranks);
        for (index, case) in cases.iter().enumerate() {
            assert_eq!(generated["sequences"][index]["ids"], case["greedy_ids"], "on {ranks} ranks");
        }
    }
}

/// The bytes of this process that are resident and in no file.
fn anonymous_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    1024.0 * line.trim().trim_end_matches(" kB").parse::<f64>().unwrap()
}

#[test]
#[ignore = "needs SmolLM2"]
fn each_stage_grows_by_its_own_peak_bytes() {
    let Some(job) = Job::current().unwrap() else {
        let folder = Folder::new();
        std::fs::write(folder.path("data.jsonl"), "{\"input_ids\": [1, 2, 3, 4, 5, 6, 7, 8]}\n".repeat(3)).unwrap();
        return folder.as_job("", 3, "real_models::each_stage_grows_by_its_own_peak_bytes").check(0, "");
    };
    let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct", Default::default()).unwrap();
    let mut options = Options::default();
    options.pp = Some("3".parse().unwrap());
    options.batch = Some(3);
    options.train = Some(TrainOptions::default());
    let mut settings = TrainSettings::new(1);
    settings.data = Some("data.jsonl".into());
    let mut resident = Vec::new();
    let trained = shardwright::train(&model, &options, &settings, |event| {
        if matches!(event, TrainEvent::Planned(_) | TrainEvent::Step(_)) {
            resident.push(anonymous_bytes());
        }
    });
    let peaks: Vec<f64> = trained.unwrap().plan.stages.iter().map(|stage| stage.peak_bytes as f64).collect();
    let is_near = |peak: f64| (peak / (resident[1] - resident[0]) - 1.0).abs() <= 0.05;
    assert!(is_near(peaks[job.rank()]), "rank {} had {resident:?} bytes, and the peaks are {peaks:?}", job.rank());
    assert!(!peaks.iter().all(|&peak| is_near(peak)), "the stages are too alike to tell apart: {peaks:?}");
}

#[test]
#[ignore = "needs ResNet-18"]
fn resnet18_matches_timm_from_a_partition_with_less_than_its_weights_on_each_rank() {
    let reference: Value = serde_json::from_str(include_str!("../../../api/tests/fixtures/resnet18.json")).unwrap();
    let pixel = |at: i32| {
        let (n, c, h, w) = (at / 224 / 224 / 3, at / 224 / 224 % 3, at / 224 % 224, at % 224);
        (((n + 1) * h + (2 * n + c + 1) * w + (h * w) / (16 * (n + 1)) + 37 * c) % 256 - 128) as f32 / 64.0
    };
    let input = Tensor::from_f32(&[4, 3, 224, 224], &Vec::from_iter((0..4 * 3 * 224 * 224).map(pixel))).unwrap();
    let folder = Folder::new();
    save_tensors(&Tensors::from([("input".to_owned(), input)]), &folder.path("in")).unwrap();
    for ranks in [2, 4] {
        folder.json(&format!(
            "SELF partition timm/resnet18.a1_in1k -o parts --input in --ranks {ranks} --param-memory 24MiB"
        ));
        let ran = folder.json(&format!("SELF launch -n {ranks} -- SELF run parts --input in --output out{ranks}"));
        assert!(ran["plan"]["parameter_bytes"].as_u64().unwrap() <= 24 << 20);
        let logits = load_tensors(&folder.path(&format!("out{ranks}"))).unwrap()["logits"].to_f32();
        assert_eq!(logits.len(), 4 * 1000);
        for (image, logits) in reference["images"].as_array().unwrap().iter().zip(logits.chunks(1000)) {
            let list = |name: &str| image[name].as_array().unwrap().iter().map(|number| number.as_f64().unwrap());
            let top = list("top5_ids").map(|class| class as usize).zip(list("top5_logits"));
            for (class, logit) in top.chain(list("first16").enumerate()) {
                let ours = f64::from(logits[class]);
                assert!((ours - logit).abs() <= 1e-3, "on {ranks} ranks, class {class} has {ours} and not {logit}");
            }
        }
    }
}
