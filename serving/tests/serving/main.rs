//! The servers' rules and memory, the closed form against a simulation of the scheduler, and the search's properties.

mod limits;
mod scheduler;
mod search;

use shardwright_comm::Cluster;
use shardwright_ir::DType;
use shardwright_models::{Model, Progress};
use shardwright_serving::{Replica, Server, Service, Sglang, Vllm};

const SERVERS: [&dyn Server; 2] = [&Vllm, &Sglang];

fn service(model: &str, cluster: &str, input_len: usize, output_len: usize) -> Service {
    let model = Model::open(model, Progress::default()).unwrap();
    Service {
        model: model.architecture().unwrap(),
        stored: model.stored_parts(DType::Bf16).unwrap(),
        cluster: Cluster::preset(cluster).unwrap(),
        dtype: DType::Bf16,
        input_len,
        output_len,
        imbalance: 1.2,
        memory: None,
    }
}

fn tp(tp: usize) -> Replica {
    Replica { dp: 1, tp, pp: 1, ep: 1 }
}
