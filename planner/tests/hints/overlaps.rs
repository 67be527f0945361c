//! Hints beside each other, beside a recipe, and on a searched mesh.

use shardwright::{Planned, Recipe};

use crate::{held, notes, options, plan, read, tiny};

fn with_recipe(recipe: Recipe, mesh: &str, hints: &[&str]) -> Planned {
    let mut options = options(mesh, hints);
    options.recipe = Some(recipe);
    shardwright::plan(&tiny("llama3"), &options).unwrap()
}

#[test]
fn the_later_hint_wins_and_the_plan_says_so() {
    let (all, one) = ("...up_proj=colwise", "model.layers.1.mlp.up_proj=rowwise");
    let weights = |planned: &Planned| [0, 1].map(|n| held(planned, &format!("model.layers.{n}.mlp.up_proj.weight")));
    let planned = plan("tp=2", &[all, one]).unwrap();
    assert_eq!(weights(&planned), ["(tp, None)", "(None, tp)"]);
    let said = "hint 1 is overridden by hint 2 at model.layers.1.mlp.up_proj\n";
    assert!(planned.report().unwrap().to_string().contains(said));

    let planned = plan("tp=2", &[one, all]).unwrap();
    assert_eq!(weights(&planned), ["(tp, None)"; 2]);
    assert_eq!(notes(&planned), ["1 is overridden by hint 2 at model.layers.1.mlp.up_proj"]);
}

#[test]
fn hints_that_agree_or_use_other_axes_both_hold() {
    let hints = ["...up_proj=colwise", "...up_proj=colwise", "...up_proj=rowwise@dp", "...up_proj.weight=(tp, dp)"];
    let planned = plan("dp=2,tp=2", &hints).unwrap();
    assert_eq!(held(&planned, "model.layers.0.mlp.up_proj"), "(None, None, tp)");
    assert_eq!(notes(&planned), [""; 0]);
}

#[test]
fn a_mark_on_an_output_leaves_the_style_its_weight_and_one_on_the_weight_ends_the_style() {
    let down = "model.layers.0.mlp.down_proj";
    let planned = plan("tp=2", &["...down_proj=rowwise", "...mlp=(None, tp, None)"]).unwrap();
    assert_eq!([held(&planned, &format!("{down}.weight")), held(&planned, down)], ["(None, tp)", "(None, tp, None)"]);
    assert_eq!(notes(&planned), ["1 is overridden by hint 2 at model.layers.*.mlp.down_proj"]);

    // Nothing is left of the style to make the op read a slice, or to split the output.
    let planned = plan("tp=2", &["...down_proj=colwise", "...down_proj.weight=(None, tp)"]).unwrap();
    assert!(planned.plan() == plan("tp=2", &["...down_proj.weight=(None, tp)"]).unwrap().plan());
}

#[test]
fn a_hint_overrides_the_recipe_only_where_they_overlap() {
    let planned = with_recipe(Recipe::Tp, "2", &["model.layers.1.mlp=replicate", "...0.mlp.up_proj.weight=(None, tp)"]);
    let weight = |name| held(&planned, &format!("model.layers.{name}_proj.weight"));
    assert_eq!(["0.mlp.gate", "0.mlp.up", "1.mlp.up"].map(weight), ["(tp, None)", "(None, tp)", "(None, None)"]);
    // Were the recipe still to say how that weight is read, its input would have to be whole.
    assert_ne!(read(&planned, "model.layers.0.mlp.up_proj"), "(None, None, None)");
    let said =
        ["1 overrides the recipe at model.layers.1.mlp", "2 overrides the recipe at model.layers.0.mlp.up_proj.weight"];
    assert_eq!(notes(&planned), said);

    let planned = with_recipe(Recipe::Ddp, "2", &["lm_head=colwise"]);
    assert_eq!(
        [held(&planned, "lm_head"), held(&planned, "model.layers.0.mlp.up_proj")],
        ["(None, dp)", "(dp, None, None)"]
    );
}

#[test]
fn a_faster_recipe_does_not_replace_a_hinted_plan() {
    let planned = plan("2", &["...*_proj=rowwise"]).unwrap();
    let report = planned.report().unwrap();
    assert!(report.recipes.iter().any(|recipe| recipe.fits && recipe.objective < 0.99 * report.objective));
    assert_eq!(report.placements["model.layers.0.mlp.up_proj.weight"], ["S1"]);
}

#[test]
fn a_searched_mesh_has_the_axes_that_the_hints_name() {
    for ranks in ["1", "2", "3", "4", "6"] {
        for (spec, names) in [("(dp, None)", &["dp"][..]), ("(None, tp)", &["tp"]), ("(dp, tp)", &["dp", "tp"])] {
            let report = plan(ranks, &[&format!("lm_head={spec}")]).unwrap().report().unwrap();
            assert!(names.iter().all(|name| report.mesh.iter().any(|axis| axis.name == *name)), "{ranks} {spec}");
            assert_eq!(report.mesh.iter().map(|axis| axis.size).product::<usize>().to_string(), ranks);
        }
    }
    let planned = with_recipe(Recipe::Fsdp, "4", &["...up_proj=colwise@tp"]);
    assert_eq!(held(&planned, "model.layers.0.mlp.up_proj.weight"), "((tp, dp), None)");
}
