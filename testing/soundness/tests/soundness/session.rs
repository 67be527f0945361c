//! What a session does with bad inputs, and with a rank that fails.

use std::collections::BTreeMap;

use shardwright_exec::{Error, Session};
use shardwright_ir::{self as ir, Builder, DType, Layout, Mesh, Tensor, Weights};
use shardwright_passes::Program;

use crate::plans::{Placed, Planner, cpus};

/// Each of four ranks looks up one id in its own columns or all of them, and a gather follows.
fn lookup(table: &str, ids: &str, rows: &str) -> Program {
    let mut b = Builder::new();
    let count = b.size("count", 4).unwrap();
    let values = [b.parameter("table", DType::F32, [2, 4]).unwrap(), b.input("ids", DType::I32, [count]).unwrap()];
    let y = b.embedding(values[0], values[1], DType::F32).unwrap();
    b.output("y", y).unwrap();
    let (graph, mesh) = (b.finish().unwrap(), "tp=4".parse::<Mesh>().unwrap());
    let layout = |text, value| Layout::parse(text, graph.ty(value), &mesh).unwrap();
    let planner = Planner::new(&graph, &mesh, |_| 1.0);
    let mut placed = planner.replicated();
    placed[0].held = layout(table, values[0]);
    placed[2] = Placed::new(vec![layout(table, values[0]), layout(ids, values[1])], layout(rows, y));
    Program::new(&graph, &planner.plan(&placed), &cpus(&mesh)).unwrap()
}

fn table(shape: &[usize]) -> BTreeMap<String, Tensor> {
    [("table".to_owned(), Tensor::from_f32(shape, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]).unwrap())].into()
}

fn ids(ids: &[i32]) -> Tensor {
    Tensor::from_i32(&[ids.len()], ids).unwrap()
}

#[test]
fn a_rank_that_fails_stops_the_others_and_the_session_runs_again() {
    let mut session = Session::new(&lookup("R", "S0", "S0"), &table(&[2, 4])).unwrap();
    for failing in (0..4).cycle().take(40) {
        let spoilt = ids(&[0, 1, 2, 3].map(|rank| if rank == failing { 9 } else { 0 }));
        let error = session.run(&[("ids", &spoilt)]).unwrap_err();
        assert!(matches!(error, Error::Rank { rank, .. } if rank == failing), "{error}");
        assert!(error.to_string().contains("id 9 is out of range"), "{error}");
        assert_eq!(
            session.run(&[("ids", &ids(&[1, 0]))]).unwrap()[0].to_f32(),
            [4.0, 5.0, 6.0, 7.0, 0.0, 1.0, 2.0, 3.0]
        );
    }
    assert_eq!(session.run(&[("ids", &ids(&[]))]).unwrap()[0].shape(), [0, 4]);
}

/// Weights of which the third column cannot be read.
struct Damaged(fn() -> Result<(), ir::Error>);

impl Weights for Damaged {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), ir::Error> {
        table(&[2, 4]).describe(name)
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), ir::Error> {
        assert_eq!(out.len(), 4, "a rank reads only its own column");
        if start % 4 == 2 { self.0() } else { table(&[2, 4]).read(name, start, out) }
    }
}

#[test]
fn errors_name_the_rank_or_the_input() {
    let program = lookup("S1", "R", "S1");
    let mut session = Session::new(&program, &table(&[2, 4])).unwrap();
    let errors = [
        Session::new(&program, &Damaged(|| Err(ir::Error::new("the disk is gone")))).unwrap_err(),
        Session::new(&program, &Damaged(|| panic!("the reader broke"))).unwrap_err(),
        Session::new(&program, &table(&[4, 2])).unwrap_err(),
        Session::new(&program, &BTreeMap::new()).unwrap_err(),
        session.run(&[]).unwrap_err(),
        session.run(&[("id", &ids(&[0]))]).unwrap_err(),
        session.run(&[("ids", &ids(&[0; 5]))]).unwrap_err(),
        session.run(&[("ids", &Tensor::from_f32(&[1], &[0.0]).unwrap())]).unwrap_err(),
    ];
    insta::assert_snapshot!(errors.map(|error| error.to_string()).join("\n"));
}
