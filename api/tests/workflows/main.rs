//! Whole workflows on whole models, against what transformers and timm compute.

mod eager;
mod experts;
mod families;
mod gpt2;
mod newer_families;
mod quantized;
mod resnet;
mod smollm2;
mod train;
mod windows;
