//! A deployment as a shell script. Names from the user reach it only as quoted words.

use std::fmt::Display;

use super::Server;
use crate::{Answer, Pool, Pricer, Role, Service};

/// A command goes on in a new line past this column.
const WIDTH: usize = 100;
const ARGUMENTS: &str = "\"$@\"";
/// The most requests that a `dp` group of a prefill pool holds. It is vLLM's default on smaller GPUs.
const MOST_PREFILLED: usize = 256;

/// The weights that a server is to load.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// A Hugging Face name or a folder. Without one, the script takes it from `$MODEL`.
    pub name: Option<String>,
    pub revision: Option<String>,
    /// Whether the server is to round 16-bit weights to FP8 as it loads them.
    pub is_rounded_to_fp8: bool,
}

/// One replica, with the most requests that it is to run at once.
pub struct Launch<'a> {
    pub(super) pricer: Pricer<'a>,
    pub(super) batch: usize,
}

/// A program with its flags, each as the shell is to read it.
pub struct Command(Vec<String>);

impl Launch<'_> {
    pub(super) fn nodes(&self) -> usize {
        self.pricer.replica.gpus().div_ceil(self.pricer.service.cluster.host_devices())
    }

    /// The longest request that it takes. The lengths that were given are means, so this leaves room for twice as much.
    pub(super) fn context_len(&self) -> usize {
        let service = self.pricer.service;
        let room = if self.pricer.memory.sequences() >= 2 { 2 } else { 1 };
        (room * service.total_len()).min(service.model.details.max_positions)
    }

    /// So many bytes as a share of a GPU, rounded down.
    pub(super) fn share_of_memory(&self, bytes: u64) -> String {
        let thousandths = (1e3 * bytes as f64 / self.pricer.service.cluster.reported_memory() as f64 + 1e-6).floor();
        (thousandths.min(1e3) / 1e3).to_string()
    }
}

fn quoted(text: &str) -> String {
    // Only a NUL cannot be quoted, and no name of a model has one.
    shlex::try_quote(text).unwrap_or_default().into_owned()
}

impl Command {
    /// `start` ends where the model's name belongs.
    pub(super) fn new(start: &str, checkpoint: &Checkpoint) -> Self {
        let name = match checkpoint.name.as_deref() {
            Some(name) if name.starts_with('-') => quoted(&format!("./{name}")),
            Some(name) => quoted(name),
            None => "\"${MODEL:?}\"".to_owned(),
        };
        let mut command = Self(vec![format!("{start} {name}")]);
        if let Some(revision) = &checkpoint.revision {
            command.raw(&quoted(&format!("--revision={revision}")));
        }
        command
    }

    pub(super) fn set(&mut self, flag: &str, value: impl Display) {
        self.0.push(format!("--{flag} {}", quoted(&value.to_string())));
    }

    /// Sets a variable of its environment.
    pub(super) fn variable(&mut self, name: &str, value: usize) {
        self.0.insert(0, format!("{name}={value}"));
    }

    /// Leaves out a degree of 1.
    pub(super) fn degree(&mut self, flag: &str, degree: usize) {
        if degree > 1 {
            self.set(flag, degree);
        }
    }

    /// Text of our own, which the shell may expand.
    pub(super) fn raw(&mut self, text: &str) {
        self.0.push(text.to_owned());
    }

    /// Its lines, which pass the script's own arguments on.
    fn lines(&self, indent: &str) -> String {
        let mut text = format!("{indent}{}", self.0[0]);
        for part in self.0[1..].iter().map(String::as_str).chain([ARGUMENTS]) {
            let column = text.len() - text.rfind('\n').unwrap_or(0);
            text += &if column + part.len() > WIDTH && part != ARGUMENTS {
                format!(" \\\n{indent}  {part}")
            } else {
                format!(" {part}")
            };
        }
        text + "\n"
    }
}

/// The commands that start an answer's replicas, with comments on how many to start.
pub fn script(server: &dyn Server, service: &Service, answer: &Answer, checkpoint: &Checkpoint) -> String {
    let start = |pool: &Pool, indent: &str| {
        let pricer = Pricer::new(server, service, pool.replica, pool.role);
        // A prefilled request still counts until its cache has crossed, so there the tokens of a step are the limit.
        let batch = match pool.role {
            Role::Prefill => pool.replica.dp * pricer.memory.sequences().min(MOST_PREFILLED),
            _ => pool.batch.min(pricer.most_running()),
        };
        let launch = Launch { pricer, batch };
        let count = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let gpus = count(pool.replica.gpus(), "GPU");
        let mut text = match pool.replicas {
            1 => format!("{indent}# Start one server, on {gpus}.\n"),
            servers => {
                format!("{indent}# Start {servers} servers, on {gpus} each, and share the requests out evenly.\n")
            }
        };
        if launch.nodes() > 1 {
            text += &format!(
                "{indent}# Run this on each of a server's {} nodes, with NODE_RANK from 0, and the address of node 0 in HEAD.\n",
                launch.nodes()
            );
        }
        text + &server.command(&launch, checkpoint).lines(indent)
    };
    let mut text = String::new();
    if checkpoint.name.is_none() {
        text += "# Put the name or the folder of a checkpoint that is stored as planned in MODEL.\n";
    }
    let Some(prefill) = &answer.prefill else { return text + &start(&answer.pool, "") };
    text += &format!("# Set POOL to prefill or decode. {}\ncase \"${{POOL:?}}\" in\n", server.router());
    for pool in [prefill, &answer.pool] {
        let name = if pool.role == Role::Prefill { "prefill" } else { "decode" };
        text += &format!("{name})\n{}  ;;\n", start(pool, "  "));
    }
    text + "*) echo 'POOL must be prefill or decode' >&2; exit 2 ;;\nesac\n"
}
