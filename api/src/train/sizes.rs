//! What to plan for: the options, with what they leave open taken from the checkpoint and the data.

use shardwright_data::Data;
use shardwright_ir::Optimizer;
use shardwright_models::Model;
use shardwright_planner::TrainingSizes;
use shardwright_store::checkpoint::Stored;

use super::TrainSettings;
use crate::{Error, ErrorKind, Options, format_bytes, machine};

/// The most positions that a sequence of text gets unless asked.
const DEFAULT_SEQ: usize = 2048;

/// `same_data` says that the checkpoint was trained on this data.
pub(super) fn options(
    model: &Model,
    options: &Options,
    settings: &TrainSettings,
    data: Option<&Data>,
    stored: Option<&Stored>,
    same_data: bool,
) -> Result<Options, Error> {
    if let Some(data) = data {
        data.check_fits(
            model.max_positions(),
            &format!("{} has", model.name()),
            "shorten the record, or give it as `text`, which is cut to fit",
        )?;
    }
    let mut sized = options.clone();
    let (train, run) = (sized.train.get_or_insert_default(), stored.map(Stored::run));
    if let Some(file) = &options.plan {
        sized.check_beside(&file.0)?;
        if let Some((asked, planned)) = settings.optimizer.zip(file.0.optimizer()?).filter(|(a, b)| a != b) {
            let cause = format!("the plan is for {planned}, which conflicts with --optimizer {asked}");
            return Err(Error::bad(cause).help("drop it, or plan anew without --plan"));
        }
        return Ok(sized);
    }
    if let Some((data, seq)) = data.zip(options.seq) {
        data.check_fits(seq, "--seq is", "raise --seq, or drop it so that the data sets it")?;
    }
    match (settings.optimizer, run) {
        (Some(optimizer), _) => train.optimizer = optimizer,
        (None, Some(run)) if train.optimizer == Optimizer::default() => train.optimizer = run.optimizer.parse()?,
        (None, _) => {}
    }
    let cap = run.map_or(DEFAULT_SEQ, |run| run.seq).min(model.max_positions());
    sized.seq = options.seq.or(run.filter(|_| same_data).map(|run| run.seq)).or(data.map(|data| data.seq(cap)));
    sized.batch = options.batch.or(run.map(|run| run.batch));
    sized.dtype = options.dtype.or(run.map(|run| run.dtype.parse()).transpose()?);
    Ok(sized)
}

/// Fails unless the plan takes the data's lines, and a step's inputs fit this machine: no rank's budget counts them.
pub(super) fn check_planned(data: &Data, TrainingSizes { batch, seq, .. }: TrainingSizes) -> Result<(), Error> {
    data.check_fits(seq, "the plan takes", "plan with a larger --seq, or without one")?;
    // An id, a position and a label for each token.
    let bytes = (batch as u64).saturating_mul(data.seq(seq) as u64).saturating_mul(3 * size_of::<i32>() as u64);
    if bytes <= machine::memory() / 2 {
        return Ok(());
    }
    let cause =
        format!("the tokens of one step take {}, which is over half this machine's memory", format_bytes(bytes));
    Err(Error::new(ErrorKind::NoFit, cause).help("lower --batch"))
}
