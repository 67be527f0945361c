//! A plan, with all that it was made for.

use std::collections::BTreeMap;
use std::path::Path;

use shardwright_base::files::write_whole;
use shardwright_exec::{Session, Trainer};
use shardwright_ir::{Graph, Pattern, Plan, Weights};
use shardwright_passes::{Pass, Program};

use crate::job::{check_room, start};
use crate::{Comparison, Error, Explanation, Framework, Report, Why};

/// A checked plan that fits its budgets, with its graph and its program.
#[derive(Clone, Debug)]
pub struct Planned(pub(crate) shardwright_planner::Planned);

impl Planned {
    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// The program that every rank runs. It prints as text.
    pub fn program(&self) -> &Program {
        &self.0.program
    }

    /// The program as it stands after one pass. A plan that does not train has only [`Pass::Partition`].
    pub fn program_after(&self, pass: Pass) -> Result<Program, Error> {
        if self.0.plan.training.is_none() && pass == Pass::Partition {
            return Ok(self.0.program.clone());
        }
        if self.0.plan.training.is_none() {
            return Err(Error::bad("the plan does not train, so it has no passes after partition"));
        }
        Ok(Program::after(pass, &self.0.graph, &self.0.plan, &self.0.task.cluster)?)
    }

    /// Starts the plan's ranks on this machine, each with its own slices of the weights.
    pub fn session(&self, weights: &dyn Weights) -> Result<Session, Error> {
        start(&self.0.program, weights)
    }

    /// Starts the ranks of a plan that trains, from these weights.
    pub fn trainer(&self, weights: &dyn Weights) -> Result<Trainer, Error> {
        check_room(&self.0.program)?;
        Ok(Trainer::new(&self.0.program, weights)?)
    }

    /// The plan in figures.
    pub fn report(&self) -> Result<Report, Error> {
        shardwright_report::report(&self.0)
    }

    /// Breaks the plan's time and memory down by module and by kind, and gives the cause of each collective.
    ///
    /// ```
    /// use shardwright::{Cluster, Model, Options, Progress};
    ///
    /// let mut options = Options::default();
    /// options.cluster = Some(Cluster::preset("h100:2")?);
    /// let planned = shardwright::plan(&Model::open("llama-3.1-8b", Progress::default())?, &options)?;
    /// assert_eq!(planned.explain()?.time_by_kind[0].kind, "linear");
    /// println!("{}", planned.why(&"model.layers.*.mlp.down_proj".parse()?)?);
    /// # Ok::<(), shardwright::Error>(())
    /// ```
    pub fn explain(&self) -> Result<Explanation, Error> {
        shardwright_report::explain(&self.0)
    }

    /// Tries other placements for the weights and caches that a pattern matches, or that lie in a module that it
    /// matches; a module with neither stands for its output.
    ///
    /// Each alternative is a search on the plan's mesh, within its budgets and under its pins. In training it keeps
    /// the number of micro-batches, and chooses ZeRO stages and recompute anew.
    pub fn why(&self, pattern: &Pattern) -> Result<Why, Error> {
        shardwright_report::why(&self.0, pattern)
    }

    /// Compares this plan with another, which may be for another mesh, cluster or workload.
    pub fn against(&self, other: &Self) -> Result<Comparison, Error> {
        shardwright_report::against(&self.0, &other.0)
    }

    /// The plan as one self-contained HTML page. Its curve of time against memory takes up to a dozen searches.
    pub fn html(&self) -> Result<String, Error> {
        shardwright_report::html(&self.0)
    }

    /// Writes [`html`](Self::html) to a file, whole or not at all.
    pub fn save_html(&self, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.html()?)
    }

    /// The plan as the text of a file for another framework, or the reason that it cannot be expressed there.
    ///
    /// A plan made for [`Target::Torch`](crate::Target::Torch) can always be exported to PyTorch.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        shardwright_targets::export(&self.0.view(), to)
    }

    /// The shape of each weight, by its name in PyTorch.
    #[doc(hidden)]
    pub fn torch_weights(&self) -> BTreeMap<String, Vec<usize>> {
        let graph = self.graph();
        let mut shapes: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for weight in graph.parameters() {
            let shape = graph.ty(weight).shape(&[]);
            // The parts of a fused weight are its rows.
            let known = shapes.entry(shardwright_targets::torch::weight_name(graph, weight));
            known.and_modify(|whole| whole[0] += shape[0]).or_insert(shape.to_vec());
        }
        shapes
    }

    /// Writes [`export`](Self::export) to a file, whole or not at all.
    pub fn save_export(&self, to: Framework, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.export(to)?)
    }
}
