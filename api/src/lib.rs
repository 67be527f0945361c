//! Plans how to split a model across devices, and runs the plan.
