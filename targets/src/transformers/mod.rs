//! A plan as a transformers `tp_plan`.

use serde_json::{Map, Value};
use shardwright_base::Error;
use shardwright_ir::layer_of;

use crate::torch::{Applied, Lies, Site, Split, Styled};
use crate::{PlanView, Target};

pub(crate) fn tp_plan(planned: &PlanView<'_>) -> Result<String, Error> {
    let (mesh, applied) = (planned.program.mesh(), Applied::new(planned.clone()));
    let cannot = |why: &str| Error::bad(format!("a `tp_plan` cannot express this plan: {why}"));
    if planned.graph.sizes().is_empty() || planned.sizes.is_none() {
        let help = if planned.target == Target::Native { "export it to jax" } else { "export it to torch" };
        return Err(cannot("it is not for a transformers language model").help(help));
    }
    // Whatever is in the way, the one piece of advice removes all that could be.
    let trains = planned.plan.training.is_some();
    let help = format!(
        "plan again with `--target torch --mesh tp={} --recipe tp`{}; or plan with --target torch, and export to torch",
        mesh.ranks().max(2),
        if trains { " and no flags of training" } else { "" }
    );
    let refuse = |why: String| Err(cannot(&why).help(&help));
    if trains {
        return refuse("it trains, and a `tp_plan` says nothing of gradients, optimizer state or recompute".into());
    }
    if mesh.ranks() == 1 || !mesh.axis("tp").is_ok_and(|axis| axis.size() == mesh.ranks()) {
        return refuse(format!("the mesh is {mesh}, and all its ranks must be on the axis `tp`"));
    }
    let applied = applied.map_err(|error| error.help(&help))?;
    // The model's own plan fills in any module that is left out, so those that stay whole are listed too.
    let mut entries = Map::new();
    for (path, style) in applied.styles() {
        let name = match name(style) {
            Some("") => continue,
            Some(name) => name,
            None => return refuse(format!("it has no style for what `{path}` does")),
        };
        let pattern = layer_of(path).map_or(path.to_owned(), |(before, _, after)| format!("{before}*{after}"));
        if let Some(other) = entries.insert(pattern.clone(), name.into()).filter(|other| other != name) {
            let why =
                format!("`{pattern}` is {other} in one layer and \"{name}\" in another, and all layers must agree");
            return refuse(why);
        }
    }
    Ok(format!("{:#}\n", Value::Object(entries)))
}

/// Empty for a norm that needs no style.
fn name(Styled { site, split, input, output, .. }: Styled) -> Option<&'static str> {
    const LAST: Lies = Lies::Cut(-1);
    Some(match (site, split, input, output) {
        (Site::Norm, ..) if input == output => "",
        (_, Split::None, Lies::Whole, Lies::Whole) => "replicate",
        (Site::Linear, Split::Columns, Lies::Whole, LAST) => "colwise",
        (Site::Linear, Split::Columns, Lies::Whole, Lies::Whole) => "colwise_gather_output",
        (Site::Linear, Split::Rows, LAST, Lies::Whole) => "rowwise",
        (Site::Linear, Split::Rows, Lies::Whole, Lies::Whole) => "rowwise_split_input",
        (Site::Embedding, Split::Rows, _, Lies::Whole) => "embedding_rowwise",
        (Site::Embedding, Split::Columns, _, Lies::Whole) => "embedding_colwise",
        _ => return None,
    })
}
