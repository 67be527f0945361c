//! The passes that make a training step: what each adds, what it refuses, and the schedule that comes out.

use std::ops::Range;
use std::sync::Arc;

use shardwright_exec::Trainer;
use shardwright_ir::{Binary, Collective, DType, Error, NodePlan, Optimizer, Plan, Recompute, Unary, Zero};
use shardwright_passes::{Action, Instruction, Pass, Pipeline, Program, When};

use super::case::{Case, filled};
use super::lower;
use super::plans::Regime;
use crate::plans::cpus;

/// Layers of a norm, a linear and an activation, on a split batch.
pub(super) fn layers(count: usize, dtype: DType) -> Case {
    Case::new("dp=2", |draft| {
        let mut x = draft.input("x", dtype, &[2, 4], "S0");
        for layer in (0..count).map(|layer| format!("layers.{layer}")) {
            let [norm, up] = [("norm", &[4][..]), ("up", &[4, 4])].map(|(name, shape)| {
                draft.weight(&format!("{layer}.{name}"), filled(shape, 0.5).cast(dtype).unwrap(), "R")
            });
            x = draft.b.module(&layer, |b| {
                let x = b.rms_norm(x, norm, 0.01)?;
                b.linear(x, up, None).and_then(|x| b.unary(Unary::Silu, x))
            })?;
        }
        Ok(x)
    })
}

fn everything() -> Regime<'static> {
    Regime { optimizer: Optimizer::AdamW, accumulation: 2, stage: 3, recompute: Recompute::Full, dice: None }
}

#[test]
fn each_pass_adds_its_own_part() {
    let case = Case::new("dp=2", |draft| {
        let (x, w) = (draft.input("x", DType::F32, &[2, 4], "S0"), filled(&[4, 4], 0.5).cast(DType::Bf16)?);
        let w = draft.weight("w", w, "R");
        draft.b.module("layers.0", |b| b.linear(x, w, None).and_then(|x| b.unary(Unary::Silu, x)))
    });
    let plan = case.plan(everything());
    for &pass in Pass::ALL {
        let program = Pipeline::through(pass, &case.graph, &plan, &cpus(&case.mesh)).unwrap().finish().unwrap();
        insta::assert_snapshot!(format!("after_{pass}"), program);
        // Until it has a master, the 16-bit weight cannot be updated.
        assert_eq!(Trainer::new(&program, &case.weights).is_ok(), pass >= Pass::Amp);
    }
}

#[test]
fn each_pass_refuses_its_conflicts_by_name() {
    let case = layers(2, DType::Bf16);
    let (graph, cluster, plan) = (&case.graph, cpus(&case.mesh), case.plan(everything()));
    let (up, loss) = (graph.find("layers.0.up").unwrap().index(), graph.outputs()[0].value.index());
    let spoilt = |spoil: &dyn Fn(&mut Plan)| {
        let mut plan = plan.clone();
        spoil(&mut plan);
        Program::new(graph, &plan, &cluster).unwrap_err()
    };
    fn node(plan: &mut Plan, index: usize) -> &mut NodePlan {
        Arc::make_mut(&mut plan.stages[0].nodes[index])
    }
    let mixed = Case::new("dp=2", |draft| {
        let [a, b] = [DType::F16, DType::Bf16]
            .map(|t| draft.weight(&format!("in_{t}"), filled(&[2], 1.0).cast(t).unwrap(), "R"));
        draft.b.binary(Binary::Mul, a, b)
    });
    let (mut unsplit, mut inference) = (case.plan(Regime::default()), plan.clone());
    let whole = node(&mut unsplit, up).result.clone();
    node(&mut unsplit, up).gradient.as_mut().unwrap().zero = Some(Zero::new(1, whole));
    inference.training = None;
    let after = |pass| Pipeline::through(pass, graph, &plan, &cluster).unwrap();
    let errors: [Error; 11] = [
        Program::new(&mixed.graph, &mixed.plan(Regime::default()), &cluster).unwrap_err(),
        spoilt(&|plan| node(plan, up + 2).recompute = Recompute::Selective),
        spoilt(&|plan| (loss - 1..=loss).for_each(|index| node(plan, index).recompute = Recompute::Full)),
        spoilt(&|plan| node(plan, up).gradient.as_mut().unwrap().zero.as_mut().unwrap().stage = 4),
        Program::new(graph, &unsplit, &cluster).unwrap_err(),
        after(Pass::Partition).apply(Pass::Zero).unwrap_err(),
        spoilt(&|plan| plan.training.as_mut().unwrap().accumulation = 0),
        after(Pass::Zero).apply(Pass::Recompute).unwrap_err(),
        after(Pass::Amp).apply(Pass::Amp).unwrap_err(),
        after(Pass::Partition).apply(Pass::Partition).unwrap_err(),
        Pipeline::new(graph, &inference, &cluster).unwrap_err(),
    ];
    insta::assert_snapshot!(errors.map(|error| format!("{error}\n")).concat());
}

/// A CPU runs background work at once, so only this shows that a second stream could run it any time before its wait.
pub(super) fn assert_background_work_is_undisturbed(program: &Program) {
    let bytes = |&buffer: &usize| {
        let buffer = &program.buffers()[buffer];
        buffer.offset..buffer.offset + buffer.layout.local_bytes(&buffer.ty, &[]) as usize
    };
    let written = |one: &Instruction| {
        let staging = if let Action::Convert { pack, unpack, .. } = one.action { [pack, unpack] } else { [None; 2] };
        one.outputs.iter().chain(staging.iter().flatten()).map(bytes).collect::<Vec<_>>()
    };
    let read = |one: &Instruction| one.inputs.iter().map(bytes).collect::<Vec<_>>();
    let meet = |a: &[Range<usize>], b: &[Range<usize>]| {
        a.iter().any(|a| b.iter().any(|b| a.start.max(b.start) < a.end.min(b.end)))
    };
    for (index, sent) in program.instructions().iter().enumerate().filter(|(_, one)| one.background) {
        let later = &program.instructions()[index + 1..];
        let waits = |one: &Instruction| matches!(one.action, Action::Wait) && one.inputs.contains(&sent.outputs[0]);
        let wait = later.iter().position(waits).unwrap_or_else(|| panic!("nothing waits for {index} of\n{program}"));
        assert!(
            [When::Always, sent.when].contains(&later[wait].when),
            "{index} is waited for only once a step\n{program}"
        );
        for other in later[..wait].iter().filter(|other| !other.background && !matches!(other.action, Action::Wait)) {
            let clash =
                meet(&written(other), &[read(sent), written(sent)].concat()) || meet(&read(other), &written(sent));
            assert!(!clash, "{other:?} disturbs {sent:?}\n{program}");
        }
    }
}

#[test]
fn background_work_keeps_its_bytes_until_its_wait() {
    let case = layers(4, DType::Bf16);
    for (stage, accumulation) in (0..=3).flat_map(|stage| [(stage, 1), (stage, 2)]) {
        let program = lower(&case.graph, &case.plan(Regime { stage, accumulation, ..everything() }));
        let overlaps =
            |pair: &[Instruction]| pair[0].background && !pair[1].background && !matches!(pair[1].action, Action::Wait);
        assert!(program.instructions().windows(2).any(overlaps), "{program}");
        assert_background_work_is_undisturbed(&program);
    }
}

#[test]
fn small_gradients_share_one_all_reduce() {
    let case = layers(4, DType::F32);
    let program = lower(&case.graph, &case.plan(Regime::default()));
    let reductions =
        program.instructions().iter().filter(|one| one.background && one.collective() == Some(Collective::AllReduce));
    let dims: Vec<usize> = reductions.map(|one| program.buffers()[one.inputs[0]].ty.dims()).collect();
    // Each matrix has its own, and the four norms' weights go last and together.
    assert_eq!(dims, [2, 2, 2, 2, 1], "{program}");
}
