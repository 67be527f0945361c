//! Plans for a graph of the user's own.

use shardwright_base::Error;
use shardwright_ir::{Graph, Phase, Pin};

use crate::round::Round;
use crate::workload::{Workload, micro_batches, one_run};
use crate::{Planned, Request, Task, rounds};

/// Plans a step of `phases`, or of one run at the bounds if there are none. In training the graph is one micro-batch.
pub fn plan_graph(graph: &Graph, phases: &[Phase], pins: &[Pin], request: &Request) -> Result<Planned, Error> {
    let count = request.train.as_ref().and_then(|train| train.accumulate).unwrap_or(1);
    let phases = match (&request.train, phases) {
        (Some(_), []) => micro_batches(count),
        (Some(_), _) => {
            return Err(Error::bad("training conflicts with phases").help("give none, and set `accumulate`"));
        }
        (None, []) => one_run(),
        (None, _) => phases.to_vec(),
    };
    let task = Task::new("graph", Workload::Graph, phases, request);
    rounds::plan(request, &[count], |_| Ok(Round::of_graph(graph.clone(), pins.to_vec(), task.clone())))
}
