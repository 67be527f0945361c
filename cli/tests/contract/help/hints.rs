//! Styles, marks and files of hints.

use crate::Folder;

const PLAN: &str = "plan llama3 --mesh dp=2,tp=3 --batch 2 --seq 8";

#[test]
fn on_styles() {
    Folder::new().follow_flags(
        &format!("{PLAN} --style"),
        &[
            [
                "model.layers.*.self_attn.q_prj=colwise",
                "did you mean `model.layers.*.self_attn.q_proj`",
                "model.layers.*.self_attn.q_proj=colwise",
            ],
            ["...q_prj=colwise", "self_attn.q_proj`", "...q_proj=colwise"],
            ["...q_proj=columns", "use colwise", "...q_proj=colwise"],
            ["...mlp=colwise", "as in model.layers.*.mlp.up_proj", "model.layers.*.mlp.up_proj=colwise"],
            ["...q_proj.weight=colwise", "A style goes on a module", "...q_proj=colwise"],
            ["...o_proj=rowwise(output=S1", "as in rowwise(output=S1)@tp", "...o_proj=rowwise(output=S1)@tp"],
            ["...o_proj=rowwise(S1)", "as in rowwise(input=R, output=S1)", "...o_proj=rowwise(input=R,output=S1)"],
            ["...o_proj=rowwise(output=R,output=S1)", "drop one", "...o_proj=rowwise(output=R)"],
            ["...o_proj=rowwise(output=S7)", "or back from -1", "...o_proj=rowwise(output=S-1)"],
            ["...mlp=prepare_input", "write prepare_input(R)", "...mlp=prepare_input(R)"],
            ["...q_proj=colwise@dq", "dp", "...q_proj=colwise@dp"],
            [
                "...q_proj=colwise --target torch --style ...gate_proj=colwise",
                "--target native has no such limits",
                "...q_proj=colwise --target native --style ...gate_proj=colwise",
            ],
        ],
    );
}

#[test]
fn on_marks() {
    let folder = Folder::new();
    folder.follow_flags(
        &format!("{PLAN} --mark"),
        &[
            ["...q_proj.weight=", "write (None, None)", "...q_proj.weight=(None,None)"],
            ["...q_proj.weight=(tp", "give each tensor dim an axis, None", "...q_proj.weight=(tp,None)"],
            ["...q_proj.weight=(tp,tp)", "write None for the other", "...q_proj.weight=(tp,None)"],
            ["...q_proj.weight=(tp,None,None)", "give one entry for each dim", "...q_proj.weight=(tp,None)"],
            ["...q_proj.weight=(2,None)", "its axes count from 0 to 1", "...q_proj.weight=(1,None)"],
        ],
    );
    folder.follow_flags(
        "plan llama3 --seq 8 --mark ...q_proj.weight=(x,None)",
        &[["--ranks 2", "fix the axes with --mesh", "--mesh x=2"]],
    );
}

#[test]
fn on_files_of_hints() {
    let folder = Folder::new();
    let hint = |rest: &str| format!("[[hint]]\npattern = \"...o_proj\"\n{rest}\n");
    let style = hint("style = \"rowwise\"");
    let mark = hint("mark = \"(None, None, None)\"");
    folder.follow_texts(
        &format!("{PLAN} --hints hints.toml"),
        "hints.toml",
        &[
            [&hint(""), "either a `style` or a `mark`", &style],
            [&hint("stlye = \"rowwise\""), "either mark, or style", &style],
            [&format!("{mark}style = \"rowwise\""), "give each a [[hint]] of its own", &format!("{mark}{style}")],
            [&format!("version = 9\n{style}"), "correct the version", &format!("version = 1\n{style}")],
        ],
    );
    let tp_plan = r#"{"layers.*.mlp.up_proj": "colwise"}"#;
    folder.follow_texts(&format!("{PLAN} --hints hints.json"), "hints.json", &[["[1]", tp_plan, tp_plan]]);
}
