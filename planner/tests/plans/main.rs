//! Plans of whole models, for inference on clusters and for training.

mod clusters;
mod training;
