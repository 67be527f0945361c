//! Llama inference on a (4, 1, 2) mesh with every attention output marked `(0, 1, 2)`, as torch_xla's Llama marks it,
//! beside the plan that the search finds on its own.
//!
//! It runs SmolLM2, which it downloads once (270 MB), or the model that its argument names.

use std::error::Error;

use shardwright::{Generation, Model, Options, Progress, format_bytes, format_seconds, generate};

const PROMPTS: [&str; 4] =
    ["Hello", "The capital of France is", "def fibonacci(n):", "Water boils at 100 degrees, and it freezes at"];

#[expect(clippy::print_stdout, reason = "an example shows its result")]
fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".to_owned());
    let model = Model::open(&name, Progress::default())?;

    let mut searched = Options::default();
    (searched.mesh, searched.max_new_tokens) = (Some("dp=4,sp=1,tp=2".parse()?), Some(24));
    // An attention output is [batch, tokens, hidden]: the batch goes over dp, and the hidden dim over tp.
    let mut marked = searched.clone();
    marked.hints.mark_sharding("model.layers.*.self_attn", "(0, 1, 2)");

    let generation = Generation::new(PROMPTS);
    let marked = generate(&model, &marked, &generation, |_, _| {})?;
    let searched = generate(&model, &searched, &generation, |_, _| {})?;

    println!("{}\n\nplan      predicted step  per rank  collectives in a run", marked.plan);
    for (name, plan) in [("marked", &marked.plan), ("searched", &searched.plan)] {
        let (step, peak) = (format_seconds(plan.step_seconds), format_bytes(plan.peak_bytes));
        println!("{name:8}  {step:14}  {peak:8}  {}", plan.collectives.values().sum::<usize>());
    }
    println!();
    for (prompt, sequence) in PROMPTS.iter().zip(&marked.sequences) {
        println!("{prompt:?} -> {:?}", sequence.text);
    }
    println!(
        "\nthe two plans give {} tokens",
        if marked.sequences == searched.sequences { "the same" } else { "different" }
    );
    Ok(())
}
