//! What one command saves for another: plans, exports, partitions and checkpoints.

use crate::Folder;

const PROMPT: &str = "--prompt a --max-new-tokens 1";

#[test]
fn on_plan_files() {
    let folder = Folder::new();
    let plan = "plan llama3 --ranks 2 --seq 8 --max-new-tokens 1 -o plan.json";
    folder.works(plan);
    folder.follow_flags("verify llama3", &[["--plan plan.json --ranks 3", "drop them", "--plan plan.json"]]);
    folder.follow_flags(
        "explain plan.json",
        &[
            ["--html plan.json", "as in report.html", "--html report.html"],
            ["--why model.layers.*.mpl", "give a whole path", "--why model.layers.*.mlp"],
        ],
    );
    folder.write("a.txt", "one two three");
    let generate = format!("generate llama3 --plan plan.json {PROMPT}");
    let train = "train llama3 --plan plan.json --steps 1 --data a.txt";
    for (line, advice, again) in [
        ("verify qwen3 --plan plan.json", "plan again for this model", plan.replace("llama3", "qwen3")),
        (train, "plan again with --train", "plan llama3 --ranks 2 --seq 8 --train -o plan.json".to_owned()),
        (&generate, "plan without --train", plan.to_owned()),
        (&format!("{generate} --prompt b"), "a larger --batch", format!("{plan} --batch 2")),
    ] {
        folder.follow(line, advice, || folder.works(&again));
    }
    for (spoilt, advice) in
        [("{", "shardwright plan"), (r#"{"format": "shardwright-plan", "version": 999}"#, "plan again")]
    {
        folder.write("plan.json", spoilt);
        folder.follow(&generate, advice, || folder.works(plan));
    }
    folder.rename("llama3", "moved");
    folder.follow_flags("explain plan.json", &[["", "say where it is with --model", "--model moved"]]);
}

#[test]
fn on_exports() {
    let folder = Folder::with_onnx();
    let plan = "plan llama3 --mesh tp=2 --recipe tp --seq 8 -o plan.json";
    folder.works(plan);
    folder.follow("export plan.json --to torch", "plan again with --target torch", || {
        folder.works(&format!("{plan} --target torch"));
    });
    folder.follow_flags(
        "export plan.json",
        &[
            ["--to tensorflow", "torch", "--to torch"],
            ["--to torch -o plan.json", "name a new file", "--to torch -o plan.py"],
        ],
    );
    let whole = "--style ...embed_tokens=replicate --style ...mlp=replicate --style lm_head=replicate";
    for (wrong, advice, right) in [
        (
            "llama-3.2-1b --mesh tp=3 --recipe tp",
            "use a --mesh whose axes divide that dim",
            "llama-3.2-1b --mesh tp=2 --recipe tp",
        ),
        ("gpt2 --ranks 2 --recipe tp", "--recipe ddp keeps every weight whole", "gpt2 --ranks 2 --recipe ddp"),
        (
            "llama3 --mesh tp=3 --recipe tp",
            "keep it whole with --style",
            &format!("llama3 --mesh tp=3 --recipe tp {whole}"),
        ),
    ] {
        let plan = |flags| folder.works(&format!("plan {flags} --seq 8 -o plan.json"));
        plan(wrong);
        folder.follow("export plan.json --to jax", advice, || plan(right));
    }
    folder.works("plan bert.onnx --ranks 2 -o plan.json");
    folder.follow_flags("export plan.json --to", &[["transformers", "export it to jax", "jax"]]);
}

#[test]
fn on_partitions() {
    let folder = Folder::new();
    let partition = "partition llama3 --seq 8 --max-new-tokens 1";
    folder.follow_flags(&format!("{partition} --ranks 2 -o"), &[["qwen3", "give -o a new or empty folder", "parts"]]);
    let generate = format!("generate parts {PROMPT}");
    folder.follow_flags(&generate, &[["--ranks 3", "drop --ranks", ""], ["--recipe tp", "drop them", ""]]);
    folder.follow_flags("verify --ranks 2 --seq 8", &[["parts", "name the model that it was made from", "llama3"]]);
    let again = || folder.works(&format!("{partition} --ranks 3 -o parts"));
    folder.follow(&format!("{generate} --ranks 3"), "partition again with --ranks 3", again);
    folder.advises("explain parts", "`shardwright plan MODEL -o FILE`");
    folder.works("plan llama3 -o plan.json");
    folder.works("explain plan.json");
    for (index, file) in ["rank-0.safetensors", "program.json", "manifest.json"].iter().enumerate() {
        folder.write(&format!("parts/{file}"), "{");
        folder.follow(&generate, "partition the model again, into a new folder", || {
            folder.rename("parts", &format!("damaged-{index}"));
            again();
        });
    }
}

#[test]
fn on_checkpoints() {
    let folder = Folder::new();
    folder.write("a.jsonl", r#"{"input_ids": [3, 4, 5]}"#);
    let train = "train --ranks 1 --data a.jsonl";
    folder.works(&format!("{train} llama3 --steps 2 --save run"));
    folder.follow_flags(
        &format!("{train} --resume run"),
        &[
            ["llama3 --steps 1", "give 3 for 1 more", "llama3 --steps 3"],
            ["llama3 --steps 3 --optimizer sgd", "use --optimizer adamw", "llama3 --steps 3 --optimizer adamw"],
            ["qwen3 --steps 3", "name the model that it was trained from", "llama3 --steps 3"],
        ],
    );
    folder.follow_flags("train llama3 --ranks 1 --steps 3 --resume run", &[["", "add --data FILE", "--data a.jsonl"]]);
    let train = format!("{train} llama3 --steps 3");
    folder.follow_flags(&train, &[["--resume qwen3", "give --resume a folder that --save wrote", "--resume run"]]);
    folder.write("run/checkpoint.json", "{");
    folder.follow_flags(
        &train,
        &[["--resume run --save run", "without --resume, and --save to another folder", "--save anew"]],
    );
}
