//! Rank 2 of 4 fails before its second collective, in each way that it can.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwright::ir::{Builder, Collective, DType, Layout, Mesh, NodePlan, Plan, Route, Tensor};
use shardwright::{Cluster, Program, Session};

use crate::route;

/// Gathers a table, looks up each rank's own id in it, and gathers the rows.
fn lookup(ranks: usize, rows: usize) -> Result<Session, String> {
    let mut b = Builder::new();
    let (table, ids) = (b.parameter("table", DType::F32, [rows, 1]).unwrap(), b.input("ids", DType::I32, [4]).unwrap());
    let found = b.embedding(table, ids, DType::F32).unwrap();
    b.output("found", found).unwrap();
    let (graph, mesh) = (b.finish().unwrap(), Mesh::new([("dp", ranks)]).unwrap());
    let split = |value| Route::new(Layout::parse("S0", graph.ty(value), &mesh).unwrap(), vec![]);
    let gathered = |value| route(graph.ty(value), &mesh, &split(value).from, &Layout::replicated());
    let nodes = [(vec![], table), (vec![], ids), (vec![gathered(table), split(ids)], found)];
    let nodes = nodes.map(|(operands, value)| Arc::new(NodePlan::new(operands, split(value))));
    let plan = Plan::new(mesh.clone(), nodes.into(), vec![gathered(found)]);
    let program = Program::new(&graph, &plan, &Cluster::cpu(ranks, 1 << 30).unwrap()).unwrap();
    assert_eq!(program.count(Collective::AllGather), 2);
    let table = Tensor::from_f32(&[rows, 1], &Vec::from_iter((0..rows).map(|row| row as f32))).unwrap();
    Session::new(&program, &BTreeMap::from([("table".to_owned(), table)])).map_err(|error| error.to_string())
}

fn find(session: &mut Session, ids: [i32; 4]) -> Result<Vec<f32>, String> {
    let found = session.run(&[("ids", &Tensor::from_i32(&[4], &ids).unwrap())]);
    found.map(|found| found[0].to_f32()).map_err(|error| error.to_string())
}

/// Only rank 2's id is outside the table.
const ASTRAY: [i32; 4] = [0, 1, 99, 3];

#[test]
fn a_thread_that_fails_between_collectives_is_named() {
    let mut session = lookup(4, 8).unwrap();
    let error = find(&mut session, ASTRAY).unwrap_err();
    assert!(error.starts_with("rank 2 failed: "), "{error}");
    assert_eq!(find(&mut session, [7, 0, 5, 2]).unwrap(), [7.0, 0.0, 5.0, 2.0]);
}

#[cfg(feature = "mpi")]
mod processes {
    use std::process::{self, Command};
    use std::thread::sleep;
    use std::time::{Duration, Instant};

    use shardwright::Job;

    use super::{ASTRAY, find, lookup};
    use crate::{Folder, Ran};

    const TIMEOUT: &str = "SHARDWRIGHT_TIMEOUT=2";
    const FOR_EVER: Duration = Duration::from_secs(600);

    /// In the test, launches four ranks and returns how they ended. In those, rank 2 does `fault` between two runs.
    fn with_fault(test: &str, variables: &str, fault: impl FnOnce(&Job)) -> Option<Ran> {
        let Some(job) = Job::current().unwrap() else {
            return Some(Folder::new().as_job(variables, 4, &format!("faults::processes::{test}")));
        };
        let mut session = lookup(4, 8).unwrap();
        assert_eq!(find(&mut session, [7, 0, 5, 2]).unwrap(), [7.0, 0.0, 5.0, 2.0]);
        if job.rank() == 2 {
            fault(job);
        }
        match find(&mut session, [1, 2, 3, 4]) {
            Ok(found) => assert_eq!(found, [1.0, 2.0, 3.0, 4.0]),
            Err(error) => job.abort(1, &error),
        }
        None
    }

    /// The job ended with this status, and no rank but 2 was blamed.
    #[track_caller]
    fn blames(ran: Option<Ran>, status: i32, says: &str) {
        let Some(ran) = ran else { return };
        ran.check(status, says);
        assert!([0, 1, 3].iter().all(|rank| !ran.stderr.contains(&format!("error: rank {rank}"))), "{}", ran.stderr);
    }

    fn signal_self(signal: &str) {
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", process::id())]).status().unwrap();
        sleep(FOR_EVER);
    }

    fn compute(time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            let burst = Instant::now();
            while burst.elapsed() < Duration::from_millis(5) {}
            sleep(Duration::from_millis(50));
        }
    }

    #[test]
    fn killed() {
        blames(with_fault("killed", "", |_| signal_self("KILL")), 137, "rank 2 was killed by SIGKILL");
    }

    #[test]
    fn a_stage_that_is_killed() {
        let Some(job) = Job::current().unwrap() else {
            let ran = Folder::new().as_job("", 4, "faults::processes::a_stage_that_is_killed");
            return blames(Some(ran), 137, "rank 2 was killed by SIGKILL");
        };
        let model = shardwright::Model::open(
            concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/llama3"),
            Default::default(),
        );
        let model = model.unwrap();
        let mut options = shardwright::Options::default();
        (options.pp, options.seq) = (Some("4".parse().unwrap()), Some(4));
        let planned = shardwright::plan(&model, &options).unwrap();
        let mut generator = shardwright::Generator::new(&planned, &model.checkpoint().unwrap()).unwrap();
        // The signal comes while the others wait for this stage, or it for them.
        let script = format!("sleep 0.1; kill -KILL {}", process::id());
        let _signaller = (job.rank() == 2).then(|| Command::new("sh").args(["-c", &script]).spawn().unwrap());
        loop {
            generator.prefill(&[vec![1, 2]]).unwrap();
        }
    }

    #[test]
    fn stopped() {
        blames(with_fault("stopped", TIMEOUT, |_| signal_self("STOP")), 1, "rank 2 failed: it is stopped");
    }

    #[test]
    fn stuck() {
        let variables = format!("{TIMEOUT} OMPI_MCA_btl=self,tcp");
        blames(with_fault("stuck", &variables, |_| sleep(FOR_EVER)), 1, "rank 2 failed: it is stalled");
    }

    #[test]
    fn spinning() {
        let ran = with_fault("spinning", "SHARDWRIGHT_BUSY_TIMEOUT=3", |_| compute(FOR_EVER));
        blames(ran, 1, "rank 2 failed: it is too slow");
    }

    #[test]
    fn panicking() {
        blames(with_fault("panicking", "", |_| panic!("no luck")), 1, "rank 2 failed: it panicked: no luck");
    }

    #[test]
    fn exiting_with_a_status() {
        blames(
            with_fault("exiting_with_a_status", "", |_| process::exit(7)),
            7,
            "rank 2 failed: it exited with status 7",
        );
    }

    #[test]
    fn exiting_early() {
        with_fault("exiting_early", "", |_| process::exit(0)).inspect(|ran| ran.check(1, "rank 2 "));
    }

    #[test]
    fn slow_is_not_a_fault() {
        let ran = with_fault("slow_is_not_a_fault", TIMEOUT, |job| {
            compute(Duration::from_secs(3));
            for _ in 0..6 {
                sleep(Duration::from_millis(500));
                job.keep_alive();
            }
        });
        ran.inspect(|ran| ran.check(0, ""));
    }

    #[test]
    fn failing_between_collectives() {
        if Job::current().unwrap().is_some() {
            panic!("the run returned {:?}", find(&mut lookup(4, 8).unwrap(), ASTRAY));
        }
        let ran = Folder::new().as_job("", 4, "faults::processes::failing_between_collectives");
        ran.check(1, "rank 2 failed: ");
        assert!(ran.stderr.contains("99") && !ran.stderr.contains("the run returned"), "{}", ran.stderr);
    }

    #[test]
    fn stuck_before_the_start() {
        match Job::launched_rank() {
            Some(2) => sleep(FOR_EVER),
            Some(_) => panic!("the start returned {:?}", Job::current()),
            None => {
                let ran = Folder::new().as_job("SHARDWRIGHT_TIMEOUT=2", 4, "faults::processes::stuck_before_the_start");
                ran.check(1, "error: rank 2 did not join the job within 10 s");
            }
        }
    }

    #[test]
    fn every_rank_learns_who_differs_and_the_job_goes_on() {
        let Some(job) = Job::current().unwrap() else {
            let test = "faults::processes::every_rank_learns_who_differs_and_the_job_goes_on";
            return Folder::new().as_job("", 3, test).check(0, "");
        };
        let is_odd = job.rank() == 0;
        let says = |error: String, text: &str| assert!(error.starts_with(text), "{error}");
        says(lookup(3, 8 + usize::from(is_odd)).unwrap_err(), "the plan of rank 0 differs from that of ranks 1 and 2");
        says(lookup(4, 8).unwrap_err(), "the job has 3 ranks, but the plan is for 4");
        let mut session = lookup(3, 8).unwrap();
        says(find(&mut session, [i32::from(is_odd), 1, 2, 3]).unwrap_err(), "the input of rank 0 differs");
        let error = if is_odd {
            job.agree("seed", b"1").unwrap_err().to_string()
        } else {
            find(&mut session, [0; 4]).unwrap_err()
        };
        says(error, "rank 0 is out of step: it came for the seed, and ranks 1 and 2 for the input");
        assert_eq!(find(&mut session, [7, 0, 5, 2]).unwrap(), [7.0, 0.0, 5.0, 2.0]);
        assert_eq!(job.local_ranks(), [0, 1, 2]);
    }
}
