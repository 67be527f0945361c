//! The meshes worth trying on a cluster.

use shardwright_comm::Cluster;
use shardwright_ir::Mesh;

/// The meshes of one or two axes that use every device and suit the topology, likeliest first.
///
/// The minor axis is `tp` and the major one `dp`, though the search is free to use either for anything. Across nodes,
/// `tp` divides a node or spans whole nodes, unless the device count allows neither.
pub fn meshes(cluster: &Cluster) -> Vec<Mesh> {
    let (devices, node) = (cluster.devices(), cluster.devices_per_node());
    let mut minors: Vec<usize> = (2..devices).filter(|&minor| devices.is_multiple_of(minor)).collect();
    let aligned = |minor: &usize| node.is_multiple_of(*minor) || minor.is_multiple_of(node);
    if devices <= node {
        // All links are alike, so a mesh and its mirror image are one.
        minors.retain(|minor| minor * minor >= devices);
    } else if devices.is_multiple_of(node) {
        minors.retain(aligned);
    }
    minors.sort_by_key(|&minor| (minor != node, minor));
    let pairs = minors.into_iter().map(|minor| Mesh::new([("dp", devices / minor), ("tp", minor)]));
    [Mesh::new([("tp", devices)])].into_iter().chain(pairs).filter_map(Result::ok).collect()
}
