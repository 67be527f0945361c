//! Recovers PyTorch's module paths and weight names from what its two exporters leave in a file.

use std::collections::{HashMap, HashSet};

use super::node::Node;
use super::proto::{self, entry};

const SCOPES: &str = "pkg.torch.onnx.name_scopes";
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";
/// A longer or deeper path is no module's.
const MAX_PATH_BYTES: usize = 512;
const MAX_DEPTH: usize = 32;

/// The path of a node's module, which is empty if the file does not tell.
pub(super) fn module_path(node: &proto::Node) -> String {
    let path = match entry(&node.metadata, SCOPES) {
        // Every module from the root down, and last the node's own name.
        Some(scopes) => quoted(scopes).iter().rev().nth(1).map(|&path| path.to_owned()).unwrap_or_default(),
        None => from_node_name(&node.name),
    };
    if is_plain(&path) { path } else { String::new() }
}

/// `/encoder/layer.0/attention/MatMul` is in `encoder.layer.0.attention`. A sequence of modules is named twice, as
/// in `/layer1/layer1.0/conv1/Conv`.
fn from_node_name(name: &str) -> String {
    let (mut path, mut last) = (String::new(), "");
    for part in name.rsplit_once('/').unwrap_or_default().0.split('/').filter(|part| !part.is_empty()) {
        match part.strip_prefix(last).filter(|rest| !last.is_empty() && rest.starts_with('.')) {
            Some(rest) => path += rest,
            None => path += &format!("{}{part}", if path.is_empty() { "" } else { "." }),
        }
        last = part;
    }
    path
}

/// The items of a Python list of strings.
fn quoted(list: &str) -> Vec<&str> {
    list.split('\'').skip(1).step_by(2).collect()
}

fn is_plain(path: &str) -> bool {
    path.len() <= MAX_PATH_BYTES && path.matches('.').count() < MAX_DEPTH && !path.contains(char::is_control)
}

/// Whether an exporter made a name up, as in `val_12` or `onnx::MatMul_788`.
fn is_made_up(name: &str) -> bool {
    name.starts_with("onnx::") || name.strip_prefix("val_").is_some_and(|rest| rest.parse::<u64>().is_ok())
}

/// The name in our graph of each of the `stored` tensors. They differ from each other and from the inputs' names.
///
/// It also moves a convolution that has absorbed a batch norm, and with it that norm's path, back to its weight's module.
pub(super) fn weight_names(graph: &proto::Graph, nodes: &mut [Node], stored: &[&str]) -> Vec<String> {
    let notes = graph.values.iter().map(|value| (&value.name, &value.metadata));
    let notes = notes.chain(graph.initializers.iter().map(|tensor| (&tensor.name, &tensor.metadata)));
    let mut recovered: HashMap<String, String> = HashMap::new();
    for (name, metadata) in notes.filter(|(name, _)| is_made_up(name)) {
        if let Some(&[source]) = entry(metadata, FOLDED_FROM).map(quoted).as_deref()
            && !is_made_up(source)
        {
            recovered.insert(name.clone(), source.to_owned());
        }
    }
    for node in nodes.iter_mut().filter(|node| matches!(node.rule.op, "MatMul" | "Gemm" | "Conv")) {
        let owner = node.inputs.get(1).and_then(|weight| weight.strip_suffix(".weight"));
        if let Some(owner) = owner.filter(|owner| (node.rule.op == "Conv" || node.path.is_empty()) && is_plain(owner)) {
            node.path = owner.to_owned();
        }
        for (name, role) in node.inputs.iter().skip(1).zip(["weight", "bias"]) {
            if (is_made_up(name) || name.ends_with(".weight_bias")) && !node.path.is_empty() {
                recovered.entry(name.clone()).or_insert_with(|| format!("{}.{role}", node.path));
            }
        }
    }
    let inputs = graph.inputs.iter().map(|input| input.name.as_str());
    let mut taken: HashSet<String> = stored.iter().copied().chain(inputs).map(str::to_owned).collect();
    let name = |(index, &own): (usize, &&str)| {
        // A small tied table is stored twice, once transposed.
        let mut names = recovered.remove(own).into_iter().flat_map(|name| [name.clone(), name + "_copy"]);
        let better = names.find(|name| is_plain(name) && taken.insert(name.clone()));
        let mut spares = (index..).map(|number| format!("weight_{number}"));
        let plain = is_plain(own).then(|| own.to_owned());
        better.or(plain).or_else(|| spares.find(|name| taken.insert(name.clone()))).unwrap_or_default()
    };
    stored.iter().enumerate().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::from_node_name;

    #[test]
    fn a_node_name_gives_its_module() {
        for (name, path) in [
            ("/encoder/layer.0/attention/self/key/MatMul", "encoder.layer.0.attention.self.key"),
            ("/layer2/layer2.0/downsample/downsample.0/Conv", "layer2.0.downsample.0"),
            ("/block/block/Relu", "block.block"),
            ("/Add", ""),
            ("Conv_12", ""),
        ] {
            assert_eq!(from_node_name(name), path);
        }
    }
}
