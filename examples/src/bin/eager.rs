//! Distributed tensors whose ops run at once, and what choosing op by op costs on a Llama layer.
//!
//!     cargo xtask run-example eager
#![expect(clippy::print_stdout, reason = "an example reports on a terminal")]

use shardwright::eager::World;
use shardwright::ir::{Builder, Collective, Phase, Tensor, ValueId};
use shardwright::{Cluster, Model, Options, Program, Progress, Recipe, format_seconds};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn ramp(shape: &[usize]) -> Result<Tensor> {
    let elements: Vec<f32> = (0..shape.iter().product()).map(|index: usize| (index % 7) as f32 - 3.0).collect();
    Ok(Tensor::from_f32(shape, &elements)?)
}

fn main() -> Result {
    baddbmm()?;
    llama()
}

fn baddbmm() -> Result {
    let op = |b: &mut Builder, v: &[ValueId]| b.add_matmul(v[0], v[1], v[2], 1.0, 1.0);
    let tensors = [ramp(&[4, 64, 32])?, ramp(&[4, 64, 256])?, ramp(&[4, 256, 32])?];
    let run = |world: &World, layouts: [&str; 3]| -> Result<_> {
        let [addend, a, b] = [0, 1, 2].map(|index| world.distribute(&tensors[index], layouts[index]));
        let operands = [&addend?, &a?, &b?];
        Ok((world.strategies(&operands, op)?, world.apply(&operands, op)?))
    };
    let (strategies, y) = run(&World::new("tp=2".parse()?)?, ["[Replicate()]", "[Shard(2)]", "[Shard(1)]"])?;
    println!("baddbmm on tp=2, with the inner dim split. Operands are a, b and the addend; times are predictions.\n");
    println!("{strategies}\n\nresult     {y}\nthen       {}", y.redistribute("[Shard(0)]")?);
    if y.full_tensor()? != run(&World::new("tp=1".parse()?)?, ["R"; 3])?.1.full_tensor()? {
        return Err("the result differs from one rank's".into());
    }
    println!("check      the same as on one rank\n");
    Ok(())
}

/// Both start from Megatron's placement of the weights, so all that differs is who chooses the rest.
fn llama() -> Result {
    let (model, cluster) = (Model::open("llama-3.1-8b", Progress::default())?, Cluster::preset("h100:8")?);
    let mut options = Options::default();
    (options.cluster, options.recipe, options.max_new_tokens) = (Some(cluster.clone()), Some(Recipe::Tp), Some(0));
    let planned = shardwright::plan(&model, &options)?;
    let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
    let world = World::priced_for(stage.mesh.clone(), cluster.clone())?;
    let prefill = [Phase::new("prefill", Vec::new(), 1)];
    let eager = world.greedy_plan(graph, &prefill, |value| stage.nodes[value.index()].result.from.clone())?;

    println!("One layer of llama-3.1-8b on {cluster}, 2048 tokens, predicted:");
    for (name, plan) in [("eager", &eager), ("planned", planned.plan())] {
        let program = Program::new(graph, plan, &cluster)?;
        let timed = program.instructions().iter().zip(program.seconds(&cluster, &[])?);
        let in_layer = |path: &str| path.split('.').take(3).eq(["model", "layers", "5"]);
        let layer: Vec<_> = timed.filter(|(instruction, _)| in_layer(graph.node(instruction.value).path())).collect();
        let count = |&kind: &Collective| (layer.iter().filter(|pair| pair.0.collective() == Some(kind)).count(), kind);
        let counts = Collective::ALL.iter().map(count).filter(|pair| pair.0 > 0);
        let counts: Vec<String> = counts.map(|(count, kind)| format!("{count} {kind}")).collect();
        println!("{name:10} {}, with {}", format_seconds(layer.iter().map(|pair| pair.1).sum()), counts.join(", "));
    }
    Ok(())
}
