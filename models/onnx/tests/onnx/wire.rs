//! Writes ONNX files, field by field.

use std::path::{Path, PathBuf};

use shardwright::Tensors;
use shardwright::ir::{DType, Tensor};

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

pub(crate) fn number(tag: u64, value: i64) -> Vec<u8> {
    [varint(tag << 3), varint(value as u64)].concat()
}

pub(crate) fn field(tag: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(tag << 3 | 2), &varint(bytes.as_ref().len() as u64), bytes.as_ref()].concat()
}

fn code(dtype: DType) -> i64 {
    let codes = [(DType::F32, 1), (DType::U8, 2), (DType::I32, 6), (DType::I64, 7), (DType::Bool, 9), (DType::F16, 10)];
    codes.iter().find(|code| code.0 == dtype).map_or(16, |code| code.1)
}

/// An initializer, less its elements.
pub(crate) fn header(name: &str, dtype: i64, shape: &[usize]) -> Vec<u8> {
    let dims = shape.iter().flat_map(|&length| number(1, length as i64));
    [dims.collect(), number(2, dtype), field(8, name)].concat()
}

fn initializer(name: &str, tensor: &Tensor) -> Vec<u8> {
    field(5, [header(name, code(tensor.dtype()), tensor.shape()), field(9, tensor.bytes())].concat())
}

/// Bytes that add initializers to the model that they follow, since protobuf merges messages.
pub(crate) fn with_initializers(tensors: &Tensors) -> Vec<u8> {
    field(7, tensors.iter().flat_map(|(name, tensor)| initializer(name, tensor)).collect::<Vec<_>>())
}

/// A model whose output is `y`.
#[derive(Clone)]
pub(crate) struct Sketch {
    opset: i64,
    graph: Vec<u8>,
}

impl Sketch {
    pub(crate) fn new(opset: i64) -> Self {
        Self { opset, graph: field(12, field(1, "y")) }
    }

    /// Adds a field of the graph.
    pub(crate) fn with(mut self, bytes: Vec<u8>) -> Self {
        self.graph.extend(bytes);
        self
    }

    /// `dims` are lengths and names, apart by spaces.
    pub(crate) fn input(self, name: &str, dtype: i64, dims: &str) -> Self {
        let dim = |dim: &str| field(1, dim.parse().map_or_else(|_| field(2, dim), |length| number(1, length)));
        let ty = [number(1, dtype), field(2, dims.split_whitespace().flat_map(dim).collect::<Vec<_>>())].concat();
        self.with(field(11, [field(1, name), field(2, field(1, ty))].concat()))
    }

    pub(crate) fn floats(self, name: &str, shape: &[usize], elements: &[f32]) -> Self {
        self.with(initializer(name, &Tensor::from_f32(shape, elements).unwrap()))
    }

    pub(crate) fn ints(self, name: &str, elements: &[i64]) -> Self {
        self.with(initializer(name, &Tensor::from_i64(&[elements.len()], elements).unwrap()))
    }

    /// Adds a node for each of `outputs = Op inputs name:value`, apart by `;`. A value is an integer, a list of them in
    /// brackets, or text. An input that is a number becomes an f32 scalar, and `_` is one that is left out.
    pub(crate) fn nodes(mut self, lines: &str) -> Self {
        for (outputs, rest) in lines.split(';').map(|line| line.split_once('=').unwrap()) {
            let mut words = rest.split_whitespace();
            let (domain, op) = words.next().map(|op| op.rsplit_once('.').unwrap_or(("", op))).unwrap();
            let mut node = [field(4, op), field(7, domain)].concat();
            node.extend(outputs.split_whitespace().flat_map(|name| field(2, name)));
            for word in words {
                node.extend(match (word.split_once(':'), word.parse::<f32>()) {
                    (Some((name, value)), _) => field(5, [field(1, name), attribute(value)].concat()),
                    (_, Ok(value)) => {
                        let name = format!("number{}", self.graph.len());
                        self = self.floats(&name, &[], &[value]);
                        field(1, name)
                    }
                    _ if word == "_" => field(1, ""),
                    _ => field(1, word),
                });
            }
            self = self.with(field(1, node));
        }
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        [field(7, &self.graph), field(8, number(2, self.opset))].concat()
    }

    pub(crate) fn save(&self, folder: &Path) -> PathBuf {
        let path = folder.join("model.onnx");
        std::fs::write(&path, self.bytes()).unwrap();
        path
    }
}

fn attribute(value: &str) -> Vec<u8> {
    let list = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    match (list, value.parse()) {
        (Some(list), _) => {
            list.split(',').flat_map(|item| number(8, item.parse().unwrap())).chain(number(20, 7)).collect()
        }
        (_, Ok(value)) => [number(3, value), number(20, 2)].concat(),
        _ => [field(4, value), number(20, 3)].concat(),
    }
}
