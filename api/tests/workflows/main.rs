//! Whole workflows on whole models, against what transformers and timm compute.

mod eager;
mod families;
mod gpt2;
mod resnet;
mod smollm2;
mod train;
mod windows;
