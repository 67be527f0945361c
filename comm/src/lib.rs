//! Clusters, the time of collectives and kernels, and routes between layouts.
