//! A plan for any target, as the command and the Python package handle it.

use std::path::Path;

use shardwright_base::files::write_whole;
use shardwright_store::framework_plan::{FORMAT, File};
use shardwright_store::header::read_plan_text;

use crate::{Error, Explanation, Framework, FrameworkPlan, Model, Options, PlanFile, Planned, Progress, Report};

/// A plan of either kind.
#[derive(Clone, Debug)]
pub enum AnyPlan {
    /// One with a graph and a program.
    Program(Box<Planned>),
    /// A setup of Megatron or torchtitan.
    Setup(Box<FrameworkPlan>),
}

impl AnyPlan {
    /// Plans for the target of the options.
    pub fn search(model: &Model, options: &Options) -> Result<Self, Error> {
        Ok(match options.target.engine() {
            Some(_) => Self::Setup(crate::plan_for_framework(model, options)?.into()),
            None => Self::Program(crate::plan(model, options)?.into()),
        })
    }

    /// Opens a saved plan of either format. `model` takes the place of the model that it names.
    pub fn open(path: &Path, model: Option<&str>, progress: Progress) -> Result<Self, Error> {
        Ok(if Self::is_a_setup(path) {
            Self::Setup(FrameworkPlan::open(path, model, progress)?.into())
        } else {
            Self::Program(PlanFile::open(path)?.load(model, progress)?.into())
        })
    }

    /// Whether a file says that it holds a setup.
    pub fn is_a_setup(path: &Path) -> bool {
        read_plan_text(path).is_ok_and(|text| FORMAT.is_that_of(&text))
    }

    /// A saved setup, as `plan --plan` takes it: for this model, and with the tokens and the price of the options.
    pub fn saved_setup(path: &Path, model: &Model, options: &Options) -> Result<Self, Error> {
        let file: File = FORMAT.parse(&read_plan_text(path)?).map_err(|error| error.within(path.display()))?;
        let mut plan = file.for_model(model)?;
        options.check_has_no_planning_flags(Some(plan.job.optimizer))?;
        plan.campaign = options.campaign(true)?;
        Ok(Self::Setup(FrameworkPlan(plan).into()))
    }

    /// Reads the text of a saved plan.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        Ok(if FORMAT.is_that_of(text) {
            Self::Setup(FrameworkPlan::load(&FORMAT.parse(text)?, None, Progress::default())?.into())
        } else {
            Self::Program(PlanFile::from_json(text)?.load(None, Progress::default())?.into())
        })
    }

    /// The plan with its program, which the work of this name needs.
    pub fn with_its_program(&self, work: &str) -> Result<&Planned, Error> {
        match self {
            Self::Program(planned) => Ok(planned),
            Self::Setup(plan) => {
                let cause = format!("{work} does not apply to a plan for {}, which runs its own code", plan.0.target);
                Err(Error::bad(cause).help("plan again with the target native or torch"))
            }
        }
    }

    /// The text of its file.
    pub fn to_json(&self) -> String {
        match self {
            Self::Program(planned) => planned.to_file().to_json(),
            Self::Setup(plan) => File::new(&plan.0).to_json(),
        }
    }

    /// What `plan` prints.
    pub fn report(&self) -> Result<Report, Error> {
        match self {
            Self::Program(planned) => planned.report(),
            Self::Setup(plan) => Ok(plan.report()),
        }
    }

    /// What `explain` prints.
    pub fn explain(&self) -> Result<Explanation, Error> {
        match self {
            Self::Program(planned) => planned.explain(),
            Self::Setup(plan) => Ok(plan.explain()),
        }
    }

    /// What `export` writes.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        match self {
            Self::Program(planned) => planned.export(to),
            Self::Setup(plan) => plan.export(to),
        }
    }

    /// Writes its file.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.to_json())
    }

    /// Writes its page.
    pub fn save_html(&self, path: &Path) -> Result<(), Error> {
        match self {
            Self::Program(planned) => planned.save_html(path),
            Self::Setup(plan) => write_whole(path, &plan.html()),
        }
    }
}
