//! Flags that conflict, sizes, meshes and clusters.

use crate::Folder;

#[test]
fn on_flags_that_conflict() {
    Folder::new().follow_flags(
        "plan llama3 --mesh dp=2 --batch 4 --seq 8",
        &[
            ["--zero 1", "add --train", "--zero 1 --train"],
            ["--ranks 3", "drop --ranks", ""],
            ["--train --zero 4", "use 0, 1, 2 or 3", "--train --zero 3"],
            ["--train --accumulate 3", "use an --accumulate that divides it", "--train --accumulate 2"],
            ["--train --recipe fsdp --zero 1", "drop --zero", "--train --recipe fsdp"],
            ["--train --recipe fsdp --zero 1", "use --recipe ddp", "--train --recipe ddp --zero 1"],
            ["--max-new-tokens 400", "lower --seq or --max-new-tokens", "--max-new-tokens 4"],
            ["--dim seq=4", "drop this --dim", ""],
            ["--memory 1.5", "as in `1.5 GiB`", "--memory 1.5GiB"],
            ["--memory 1Gigs", "use B, KiB, MiB, GiB", "--memory 1GiB"],
        ],
    );
}

#[test]
fn on_meshes_and_recipes() {
    Folder::new().follow_flags(
        "plan llama3 --batch 4 --seq 8",
        &[
            ["--mesh dp2", "dp=2,tp=4", "--mesh dp=2,tp=4"],
            ["--mesh a=2,b=2,c=2,d=2,e=2", "merge axes", "--mesh a=8,b=4"],
            ["--mesh dp=2 --recipe tp", "use a mesh such as tp=2", "--mesh tp=2 --recipe tp"],
            ["--ranks 3 --recipe fsdp+tp", "use --recipe tp or fsdp", "--ranks 3 --recipe tp"],
            ["--ranks 3 --recipe fsdp+tp", "give a --mesh", "--mesh dp=1,tp=3 --recipe fsdp+tp"],
            ["--target torch --train --mesh dp=3", "name the axis `tp`", "--target torch --train --mesh tp=3"],
            [
                "--target torch --train --ranks 2 --recompute selective",
                "use none or auto",
                "--target torch --train --ranks 2 --recompute auto",
            ],
            ["--target torch --mesh tp=3,dp=2", "put `tp` last", "--target torch --mesh dp=2,tp=3"],
            [
                "--target torch --mesh a=2,b=2,c=2",
                "one axis that replicates and one that shards",
                "--target torch --mesh a=2,b=4",
            ],
            [
                "--target torch --train --mesh rep=2,fsdp=2 --zero 3@rep",
                "as in --zero 3@fsdp",
                "--target torch --train --mesh rep=2,fsdp=2 --zero 3@fsdp",
            ],
        ],
    );
}

#[test]
fn on_clusters() {
    let folder = Folder::new();
    folder.follow_flags(
        "plan llama3 --seq 8",
        &[
            ["--cluster h100 --ranks 16", "as in --cluster h100:16", "--cluster h100:16"],
            ["--cluster h100:8 --mesh tp=2", "use --cluster h100:2", "--cluster h100:2 --mesh tp=2"],
            ["--cluster h10:2", "did you mean `h100`", "--cluster h100:2"],
            ["--cluster h100:0", "give a whole number from 1", "--cluster h100:1"],
        ],
    );
    folder.follow_flags(
        "generate llama3 --prompt a --max-new-tokens 1",
        &[["--cluster h100:2", "plan for CPU ranks with --ranks", "--ranks 2"]],
    );
    let h100 = |rest: &str| format!("preset = \"h100\"\ndevices = 2\n{rest}");
    let right = h100("[device]\nmemory = \"80 GiB\"");
    folder.follow_texts(
        "plan llama3 --seq 8 --cluster cluster.toml",
        "cluster.toml",
        &[
            ["devices = 2", "start it with a line such as `preset = \"h100\"`", &h100("")],
            [&h100("[device]\nmemory = 80 GiB"), "memory = \"80 GiB\"", &right],
            [&h100("[device]\nmemroy = \"80 GiB\""), "did you mean `memory`", &right],
            [&h100("[device]\nmemory = [80]"), "put both in quotes, as in \"80 GiB\"", &right],
            [&h100("device = \"h100\""), "start it with a line `[device]`", &right],
            [&h100("version = \"one\""), "write `version = 1`", &h100("version = 1")],
            [&h100("nodes = 2"), "give the size of the cluster once", &h100("")],
        ],
    );
}

#[test]
fn on_prompts() {
    let folder = Folder::new();
    folder.follow_flags(
        "generate llama3 --ranks 1 --max-new-tokens 1",
        &[
            ["--prompt a b --batch 1", "a larger --batch", "--prompt a b --batch 2"],
            ["--prompt 7#7#7#7# --seq 4", "shorten the prompt", "--prompt 7# --seq 4"],
            ["--prompt a --train", "plan without --train", "--prompt a"],
        ],
    );
}

#[test]
fn on_the_flags_of_training() {
    let folder = Folder::new();
    folder.write("a.jsonl", r#"{"input_ids": [3, 4, 5, 6, 7, 8]}"#);
    folder.follow_flags(
        "train llama3 --ranks 1 --steps 1 --data a.jsonl",
        &[
            ["--save run --export run", "give each its own", "--save run --export tuned"],
            ["--save qwen3", "give --save a new or empty folder", "--save new"],
            ["--export qwen3", "give --export a new or empty folder", "--export other"],
            ["--seq 2", "raise --seq", "--seq 5"],
            ["--seq 2", "drop it so that the data sets it", ""],
        ],
    );
}
