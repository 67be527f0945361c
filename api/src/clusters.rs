//! Clusters by name, and as files.

use std::path::Path;

use shardwright_base::Error;
use shardwright_base::files::{read_text, write_whole};
use shardwright_comm::Cluster;

const MAX_CLUSTER_BYTES: u64 = 1 << 20;

/// A cluster by a preset's name, such as `h100:64`, or by the path of its TOML file.
pub fn open_cluster(spec: &str) -> Result<Cluster, Error> {
    let path = Path::new(spec);
    let named_like_a_file =
        spec.contains(['/', '\\']) || path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
    if !named_like_a_file && !path.is_file() {
        return Ok(Cluster::preset(spec)?);
    }
    Ok(Cluster::from_toml(&read_text(path, MAX_CLUSTER_BYTES)?).map_err(|error| error.within(spec))?)
}

/// Writes a cluster's TOML file, whole or not at all.
pub fn save_cluster(cluster: &Cluster, path: &Path) -> Result<(), Error> {
    write_whole(path, &cluster.to_toml())
}
