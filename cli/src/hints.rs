//! `--style`, `--mark` and `--hints`. The later hint wins, so the three flags keep their order on the command line.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use shardwright::{Error, Hints};

#[derive(Args)]
struct Flags {
    /// Split the matching modules: colwise, rowwise, sequence_parallel, replicate, prepare_input(R) or
    /// prepare_output(R), each with an optional @AXIS. Where hints overlap, the later wins
    #[arg(long, value_name = "PATTERN=STYLE", value_parser = pair)]
    style: Vec<(String, String)>,
    /// Fix the layout of the matching module outputs and tensors, as in 'model.layers.*.mlp=(dp,None,tp)'
    #[arg(long, value_name = "PATTERN=SPEC", value_parser = pair)]
    mark: Vec<(String, String)>,
    /// Read hints from a TOML file, or from a transformers tp_plan as JSON
    #[arg(long, value_name = "FILE")]
    hints: Vec<PathBuf>,
}

enum Flag {
    Style((String, String)),
    Mark((String, String)),
    File(PathBuf),
}

/// The flags, each with its place among the arguments.
pub(crate) struct HintFlags(Vec<(usize, Flag)>);

impl HintFlags {
    pub(crate) fn hints(&self) -> Result<Hints, Error> {
        let mut hints = Hints::default();
        for (_, flag) in &self.0 {
            match flag {
                Flag::Style((pattern, style)) => hints.parallelize_module(pattern, style),
                Flag::Mark((pattern, spec)) => hints.mark_sharding(pattern, spec),
                Flag::File(path) => hints.add_file(path)?,
            };
        }
        Ok(hints)
    }
}

impl FromArgMatches for HintFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Flags { style, mark, hints } = Flags::from_arg_matches(matches)?;
        let places = |name| matches.indices_of(name).into_iter().flatten();
        let mut flags: Vec<_> = places("style").zip(style.into_iter().map(Flag::Style)).collect();
        flags.extend(places("mark").zip(mark.into_iter().map(Flag::Mark)));
        flags.extend(places("hints").zip(hints.into_iter().map(Flag::File)));
        flags.sort_by_key(|flag| flag.0);
        Ok(Self(flags))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Args for HintFlags {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').map(|(pattern, rest)| (pattern.to_owned(), rest.to_owned()));
    pair.ok_or("it needs a pattern and `=`, as in --style 'lm_head=colwise' or --mark 'lm_head=(dp,tp)'")
}
