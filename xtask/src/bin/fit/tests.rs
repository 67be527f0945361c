//! The fit on made-up measurements: the library's own predictions, scaled.

use std::fs;

use shardwright_comm::{Cluster, Kernel};
use shardwright_ir::{Collective, DType};
use tempfile::TempDir;

use crate::constants::Constants;
use crate::rows::{self, Class};
use crate::{Arguments, run, score};

/// A folder in which every collective and every matmul takes this many times what the presets predict.
fn measurements(collectives: f64, matmuls: f64) -> TempDir {
    measurements_with("", collectives, matmuls)
}

/// The same, with more lines in the clusters' `[network]` sections.
fn measurements_with(overrides: &str, collectives: f64, matmuls: f64) -> TempDir {
    let gpus = [("A100-SXM-80GB", "a100-80g"), ("H100-SXM", "h100"), ("B200-SXM", "b200"), ("RTX-PRO-6000", "pcie")];
    let single = gpus.into_iter().flat_map(|(gpu, preset)| [2, 8].map(|used| (gpu, preset, 1, used, "infiniband")));
    let several = ["infiniband", "efa"].map(|network| ("H100-SXM", "h100", 4, 2, network));
    let mut table = String::from("gpu,nodes,gpus_per_node,inter_link,collective,bytes,time_us,inter_GBps_per_node\n");
    for (gpu, preset, nodes, used, network) in single.chain(several) {
        let file =
            format!("preset = '{preset}'\n[network]\nkind = '{network}'\nbandwidth_per_node = '200 GB/s'\n{overrides}");
        let cluster = Cluster::from_toml(&file).unwrap();
        let span = cluster.span((0..8 * nodes).filter(|rank| rank % 8 < used));
        for kind in [Collective::AllReduce, Collective::AllGather] {
            for bytes in (10..32).step_by(2).map(|power| 1u64 << power) {
                let time = collectives * 1e6 * cluster.collective_seconds(kind, bytes, span);
                table +=
                    &format!("{gpu},{nodes},{used},{},{kind},{bytes},{time},{}\n", network.to_uppercase(), 25 * used);
            }
        }
    }
    let mut gemm = String::from("gpu,dtype,m,n,k,time_us\n");
    for (gpu, preset) in &gpus[..2] {
        for (m, n) in (0..14).flat_map(|power| [256u64, 8192].map(|n| (1u64 << power, n))) {
            let mut kernel = Kernel::new(DType::Bf16, (2 * m * n * n) as f64, (2 * (2 * m * n + n * n)) as f64);
            kernel.matmul = Some([1, m, n, n]);
            let time = matmuls * 1e6 * Cluster::preset(preset).unwrap().kernel_seconds(&kernel);
            gemm += &format!("{gpu},bf16,{m},{n},{n},{time}\n");
        }
    }
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("collectives.csv"), table).unwrap();
    fs::write(folder.path().join("gemm.csv"), gemm).unwrap();
    folder
}

fn check(folder: &TempDir) -> Result<(), String> {
    run(Arguments {
        measured: Some(folder.path().into()),
        check: true,
        seed: None,
        training: false,
        kinds: false,
        serving: false,
        programs: false,
    })
    .map_err(|error| format!("{error:#}"))
}

#[test]
fn the_check_names_the_classes_that_miss() {
    assert_eq!(check(&measurements(1.05, 0.95)), Ok(()));
    assert!(check(&measurements(1.0, 1.2)).unwrap_err().ends_with("targets on: Matmuls"));
    assert!(check(&measurements(1.2, 1.0)).unwrap_err().ends_with("targets on: Collectives on NVSwitch"));
    assert!(check(&measurements(1.5, 1.0)).unwrap_err().ends_with("NVSwitch; Collectives across nodes"));
}

#[test]
fn an_absent_folder_is_skipped_but_a_broken_one_is_an_error() {
    let folder = measurements(1.0, 1.0);
    assert!(
        run(Arguments {
            measured: Some(folder.path().join("absent")),
            check: true,
            seed: None,
            training: false,
            kinds: false,
            serving: false,
            programs: false
        })
        .is_ok()
    );
    fs::write(folder.path().join("gemm.csv"), "gpu,dtype,m,n,k,time_us\nH100-SXM,bf16,1,1,1,0\n").unwrap();
    assert!(check(&folder).unwrap_err().ends_with("gemm.csv, line 2: `time_us` is 0; it must be positive"));
    fs::write(folder.path().join("gemm.csv"), "gpu,dtype,m,n,k,time_us\n").unwrap();
    assert_eq!(check(&folder).unwrap_err(), "the measurements have no rows for: Matmuls");
}

#[test]
fn the_fit_recovers_slower_hardware_without_seeing_the_held_out_rows() {
    // The committed latency is on its bound, so a slower one would be out of the fit's reach.
    let folder = measurements_with("hop_latency = '6 us'", 1.25, 1.25);
    let mut rows = rows::load(folder.path(), 7).unwrap().rows;
    for class in Class::ALL {
        let (held, fitted): (Vec<_>, Vec<_>) =
            rows.iter().filter(|row| row.class == class).map(|row| row.held_out).partition(|&held| held);
        assert_eq!(held.len(), (held.len() + fitted.len()).div_ceil(3));
    }
    let constants = Constants::fit(&rows).unwrap();
    for score in score::score(&score::predict(&rows, &constants).unwrap()).unwrap() {
        assert!(score.median < 1.0, "{}: {}%", score.class.name(), score.median);
    }
    rows.iter_mut().filter(|row| row.held_out).for_each(|row| row.seconds *= 3.0);
    assert_eq!(Constants::fit(&rows).unwrap().to_toml(), constants.to_toml());
}
