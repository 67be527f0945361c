//! `--style`, `--mark` and `--hints`.

use std::process::Command;

use serde_json::Value;

const WEIGHT: &str = "model.layers.0.mlp.up_proj.weight";

fn plan(flags: &[&str]) -> (Option<i32>, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
    let output = command.args(["plan", "llama-3.1-8b", "--cluster", "h100:2", "--json"]).args(flags).output().unwrap();
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn the_last_on_the_command_line_wins_whichever_flag_it_is() {
    let style = (["--style", "...up_proj=rowwise(output=S1)@tp"], "S1");
    let mark = (["--mark", "...up_proj.weight=(None, None)"], "R");
    let file = (["--hints", "../planner/tests/fixtures/tp_plan.json"], "S0");
    for order in [[style, mark, file], [file, style, mark], [mark, file, style]] {
        let (_, plan) = plan(order.map(|flag| flag.0).as_flattened());
        assert_eq!(plan["placements"][WEIGHT][0], order[2].1, "{order:?}");
        assert!(plan["hints"].to_string().contains("is overridden by hint"));
    }
}

#[test]
fn bad_hints_exit_with_2_and_hints_that_do_not_fit_with_1() {
    let cases: [(&[&str], _, _); 4] = [
        (&["--style", "model.layers.*.mlp.up_prj=colwise"], 2, "did you mean `model.layers.*.mlp.up_proj`?"),
        (&["--mark", "lm_head"], 2, "it needs a pattern and `=`"),
        (&["--hints", "missing.toml"], 2, "cannot read missing.toml"),
        (&["--style", "model=replicate", "--memory", "10GiB"], 1, "the hint `model=replicate` does not fit"),
    ];
    for (flags, status, message) in cases {
        let (found, output) = plan(flags);
        assert_eq!(found, Some(status), "{output}");
        assert!(output["error"].as_str().unwrap().contains(message), "{output}");
    }
}
