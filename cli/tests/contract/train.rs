//! `shardwright train`, through the binary.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder to run in, with `text.txt`, and three lines of 32 tokens in `ids.jsonl`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let line = |row: u32| format!("{}\n", json!({ "input_ids": Vec::from_iter((0..32).map(|at| row + 3 * at)) }));
        folder.write("ids.jsonl", &(0..3).map(line).collect::<String>());
        folder.write("text.txt", &"Each rank holds a shard, and the shards make the whole.\n".repeat(4));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// `MODEL` in a word stands for the folder of a tiny Llama.
    fn command(&self, line: &str) -> Command {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/llama3");
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
        command.args(line.split_whitespace().map(|word| word.replace("MODEL", model))).current_dir(&self.0);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// The stdout and stderr of a command that must end with this status.
    fn run(&self, line: &str, status: i32) -> [String; 2] {
        let output = self.command(line).output().unwrap();
        let printed = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}\n{}", printed[1]);
        printed
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"), 0)[0]).unwrap()
    }

    fn losses(&self, line: &str) -> Vec<f64> {
        self.json(line)["steps"].as_array().unwrap().iter().map(|step| step["loss"].as_f64().unwrap()).collect()
    }
}

#[test]
fn text_is_learnt_with_progress_on_stderr_and_the_export_generates() {
    let folder = Folder::new();
    let line = "train MODEL --data text.txt --steps 12 --lr 0.01 --ranks 2 --batch 2 --seq 24";
    let [stdout, stderr] = folder.run(&format!("{line} --save saved --save-every 5 --export tuned"), 0);
    assert!(stdout.starts_with("steps 1 to 12: loss ") && stdout.lines().count() == 1, "{stdout}");
    let lines = |start: &'static str| stderr.lines().filter(move |line| line.starts_with(start));
    assert_eq!(lines("step ").filter(|line| line.contains("/12  loss ") && line.ends_with(" tokens/s")).count(), 12);
    assert_eq!([lines("saved saved").count(), lines("exported tuned").count()], [3, 1]);
    folder.run("generate tuned --prompt Each --max-new-tokens 2 --ranks 2", 0);

    let trained = folder.json(line);
    let figure = |step: usize, field: &str| trained["steps"][step][field].as_f64().unwrap();
    assert!(figure(11, "loss") < 0.6 * figure(0, "loss") && figure(0, "grad_norm") > 0.0, "{}", trained["steps"]);
    assert!(trained["plan"]["state_bytes"].as_u64() > trained["plan"]["parameter_bytes"].as_u64());
}

#[test]
fn a_line_of_32_tokens_fits_31_positions_or_more_and_a_saved_plan() {
    let folder = Folder::new();
    let line = "train MODEL --data ids.jsonl --steps 2";
    folder.run("plan MODEL --train --ranks 2 --seq 40 -o plan.json", 0);
    let expected = folder.losses(&format!("{line} --ranks 1"));
    for flags in ["--seq 31", "--seq 32", "--plan plan.json"] {
        let losses = folder.losses(&format!("{line} {flags}"));
        assert!((losses[1] - expected[1]).abs() < 1e-4, "{flags}: {losses:?}, not {expected:?}");
    }
}

#[test]
fn a_bare_config_trains_from_its_seed_and_says_so() {
    let folder = Folder::new();
    let line = "train MODEL/config.json --data ids.jsonl --steps 1 --ranks 2";
    assert!(folder.run(line, 0)[1].contains("has no weights, so it trains from seeded ones"));
    let [first, again, other] = [1, 1, 2].map(|seed| folder.losses(&format!("{line} --seed {seed}")));
    assert!(first == again && first != other);
    assert_eq!(folder.json(line)["seeded_weights"], true);
}

#[test]
fn an_overflow_in_f16_is_a_skipped_step_in_valid_json() {
    let folder = Folder::new();
    folder.write("short.jsonl", r#"{"input_ids": [1, 2]}"#);
    let line = "train MODEL --data short.jsonl --steps 12 --dtype f16 --ranks 2";
    let steps = &folder.json(line)["steps"];
    assert!(steps[0]["skipped"] == true && steps[0]["grad_norm"].is_null() && steps[11]["skipped"] == false, "{steps}");
    assert!(folder.run(line, 0)[1].contains("skipped: f16 overflowed"));
}

#[test]
fn a_checkpoint_alone_gives_its_optimizer_and_an_export() {
    let folder = Folder::new();
    let line = "train MODEL --data ids.jsonl --ranks 1";
    let unbroken = folder.losses(&format!("{line} --optimizer sgd --lr 0.1 --steps 4"));
    folder.run(&format!("{line} --optimizer sgd --lr 0.1 --steps 2 --save saved"), 0);
    assert_eq!(folder.losses(&format!("{line} --steps 4 --resume saved")), unbroken[2..]);
    assert!(folder.run(&format!("{line} --steps 4 --resume saved --optimizer adamw"), 2)[1].contains("with sgd"));
    assert_eq!(
        folder.run("train MODEL --resume saved --steps 2 --export tuned", 0)[0],
        "all 2 steps were done already\n"
    );
    assert!(folder.path("tuned/model.safetensors").exists());
}

#[test]
fn what_cannot_work_is_refused_before_a_step_and_leaves_nothing() {
    let folder = Folder::new();
    folder.write("empty.txt", "");
    folder.write("broken.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 2\n");
    folder.write("outside.jsonl", "{\"input_ids\": [1, 2]}\n\n{\"input_ids\": [1, 307]}");
    folder.write("long.jsonl", &json!({ "input_ids": vec![1; 386] }).to_string());
    folder.run("plan MODEL --ranks 2 --seq 40 -o inference.json", 0);
    folder.run("plan MODEL --train --ranks 2 --seq 8 -o short.json", 0);
    let cases = [
        ("MODEL --data empty.txt", "empty.txt, line 1: the data is empty"),
        ("MODEL --data broken.jsonl", "broken.jsonl, line 2: this is not valid JSON"),
        ("MODEL --data outside.jsonl", "outside.jsonl, line 3: the token 307"),
        ("MODEL --data long.jsonl", "long.jsonl, line 1: its 386 tokens need 385 positions"),
        ("MODEL --data absent.txt", "cannot read absent.txt"),
        ("MODEL --data .", "cannot read ."),
        ("MODEL", "--data <FILE>"),
        ("MODEL/config.json --data text.txt", "give token ids as JSON Lines"),
        ("MODEL --data ids.jsonl --seq 30", "line 1: its 32 tokens need 31 positions, and --seq is 30"),
        ("MODEL --data ids.jsonl --plan short.json", "the plan takes 8"),
        ("MODEL --data ids.jsonl --plan inference.json", "for inference"),
        ("MODEL --data ids.jsonl --cluster h100:8", "use --device cuda"),
        ("MODEL --data ids.jsonl --batch 3 --accumulate 2", "--accumulate"),
        ("MODEL --data ids.jsonl --lr -1e-3", "--lr is -0.001"),
        ("MODEL --data ids.jsonl --clip nan", "--clip is NaN"),
        ("MODEL --data ids.jsonl --resume absent", "absent is not a checkpoint: it does not exist"),
        ("MODEL --data ids.jsonl --resume .", "it has no checkpoint.json"),
        ("MODEL --data ids.jsonl --export new/saved", "the same folder"),
        ("MODEL --data ids.jsonl --export .", "give --export a new or empty folder"),
        ("MODEL --data ids.jsonl --export text.txt", "it is not a folder"),
        ("MODEL --data ids.jsonl --export text.txt/under", "cannot write to text.txt/under"),
    ];
    for (words, says) in cases {
        let [stdout, stderr] = folder.run(&format!("train {words} --steps 1 --save new/saved --json"), 2);
        let error = serde_json::from_str::<Value>(&stdout).unwrap()["error"].as_str().unwrap().to_owned();
        assert!(error.contains(says) && stderr.starts_with("error: "), "{words}\n{stderr}");
        assert!(!folder.path("new").exists(), "{words}");
    }
}

#[test]
fn a_kill_during_a_save_leaves_the_checkpoint_before_it() {
    let folder = Folder::new();
    let line = "train MODEL --data ids.jsonl --mesh dp=2 --zero 3";
    folder.run(&format!("{line} --steps 1 --save saved"), 0);
    let shards = || fs::read_dir(folder.path("saved")).unwrap().count() - 1;
    let (deadline, mut cut_short, mut done) = (Instant::now() + Duration::from_secs(120), 0, 1);
    for attempt in 0.. {
        let endless = format!("{line} --steps 1000000 --resume saved --save saved --save-every 1");
        let mut child = folder.command(&endless).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // Two folders of shards mean that a save is under way. The delay moves the kill through it.
        while shards() < 2 && Instant::now() < deadline {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_micros(attempt % 8 * 500));
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(Instant::now() < deadline, "only {cut_short} kills came during a save");
        cut_short += usize::from(shards() == 2);

        let manifest: Value = serde_json::from_slice(&fs::read(folder.path("saved/checkpoint.json")).unwrap()).unwrap();
        done = manifest["steps"].as_u64().unwrap() + 1;
        folder.run(&format!("{line} --steps {done} --resume saved --save saved"), 0);
        assert_eq!(shards(), 1);
        if cut_short == 6 {
            break;
        }
    }
    let last = |flags: &str| folder.losses(&format!("{line} --steps {} {flags}", done + 1)).pop();
    assert_eq!(last("--resume saved"), last(""));
}
