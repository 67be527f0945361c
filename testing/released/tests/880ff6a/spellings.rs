//! Each way to spell an enum's value that the release read, in a flag or through `FromStr`.

use std::str::FromStr;

use shardwright::{Device, Framework, Pass, Recipe, Target};
use shardwright_ir::{Collective, DType, Optimizer, Recompute, Reduction};

/// Each value comes with its spellings, between commas.
fn reads<T: FromStr + PartialEq>(values: &[(T, &str)]) {
    for (value, spellings) in values {
        for spelling in spellings.split(',') {
            assert!(spelling.parse::<T>().is_ok_and(|read| read == *value), "`{spelling}` no longer means the same");
        }
    }
}

#[test]
fn every_spelling_keeps_its_meaning() {
    reads(&[(DType::F32, "f32,fp32,float32,float,torch.float32, F32 "), (DType::Bf16, "bf16,bfloat16")]);
    reads(&[(DType::F16, "f16,fp16,float16,half"), (DType::I32, "i32,int32"), (DType::I64, "i64,int64,long")]);
    reads(&[(DType::U8, "u8,uint8"), (DType::Bool, "bool")]);
    reads(&[(Collective::AllReduce, "all-reduce,all_reduce,AllReduce"), (Collective::AllGather, "all-gather")]);
    reads(&[(Collective::ReduceScatter, "reduce-scatter"), (Collective::AllToAll, "all-to-all,alltoall")]);
    reads(&[(Collective::Permute, "permute")]);
    reads(&[(Reduction::Sum, "sum"), (Reduction::Max, "max"), (Reduction::Min, "min")]);
    reads(&[(Optimizer::AdamW, "adamw,AdamW"), (Optimizer::Sgd, "sgd,SGD")]);
    reads(&[(Recompute::None, "none,None"), (Recompute::Selective, "selective"), (Recompute::Full, "full")]);
    reads(&[(Recipe::Ddp, "ddp,DDP"), (Recipe::Fsdp, "fsdp"), (Recipe::Tp, "tp"), (Recipe::FsdpTp, "fsdp+tp")]);
    reads(&[(Pass::Partition, "partition"), (Pass::Amp, "amp,AMP"), (Pass::Recompute, "recompute")]);
    reads(&[(Pass::Zero, "zero,ZeRO"), (Pass::GradientMerge, "gradient-merge,gradient_merge,gradient merge")]);
    reads(&[(Device::Cpu, "cpu"), (Device::Cuda, "cuda,CUDA")]);
    reads(&[(Target::Native, "native"), (Target::Torch, "torch,pytorch,PyTorch")]);
    reads(&[(Framework::Torch, "torch,pytorch"), (Framework::Transformers, "transformers"), (Framework::Jax, "jax")]);
    #[cfg(unix)]
    reads(&[(shardwright::Backend::Mpi, "mpi,MPI"), (shardwright::Backend::Nccl, "nccl")]);
}
