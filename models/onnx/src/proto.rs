//! The parts of ONNX's protobuf messages that an import reads. All other fields are skipped.

use std::fs::File;

use prost::Message;
use prost::bytes::Bytes;

use shardwright_base::{Error, Result, ensure};

/// Protobuf's own limit. Larger models keep their weights in other files.
const MAX_FILE_BYTES: u64 = 2 << 30;
/// The most messages and strings in a graph. Two bytes of file can make hundreds in memory.
const MAX_FIELDS: usize = 1 << 22;

#[derive(Message)]
pub(super) struct Model {
    #[prost(message, optional, tag = "7")]
    pub(super) graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub(super) opsets: Vec<Opset>,
    #[prost(message, repeated, tag = "25")]
    pub(super) functions: Vec<Function>,
}

/// A function that the file defines, and that its nodes call as they would an op.
#[derive(Message)]
pub(super) struct Function {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "10")]
    pub(super) domain: String,
}

#[derive(Message)]
pub(super) struct Opset {
    #[prost(string, tag = "1")]
    pub(super) domain: String,
    #[prost(int64, tag = "2")]
    pub(super) version: i64,
}

#[derive(Message)]
pub(super) struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub(super) nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    pub(super) initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub(super) inputs: Vec<Value>,
    #[prost(message, repeated, tag = "12")]
    pub(super) outputs: Vec<Value>,
    #[prost(message, repeated, tag = "13")]
    pub(super) values: Vec<Value>,
    #[prost(bytes = "bytes", repeated, tag = "15")]
    pub(super) sparse_initializers: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct Node {
    #[prost(string, repeated, tag = "1")]
    pub(super) inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub(super) outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub(super) name: String,
    #[prost(string, tag = "4")]
    pub(super) op: String,
    #[prost(message, repeated, tag = "5")]
    pub(super) attributes: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub(super) domain: String,
    #[prost(message, repeated, tag = "9")]
    pub(super) metadata: Vec<Entry>,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(float, tag = "2")]
    pub(super) float: f32,
    #[prost(int64, tag = "3")]
    pub(super) int: i64,
    #[prost(bytes = "bytes", tag = "4")]
    pub(super) text: Bytes,
    #[prost(message, optional, boxed, tag = "5")]
    pub(super) tensor: Option<Box<Tensor>>,
    #[prost(float, repeated, tag = "7")]
    pub(super) floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub(super) ints: Vec<i64>,
    /// Which of the fields above is meant.
    #[prost(int32, tag = "20")]
    pub(super) kind: i32,
}

/// The lists of numbers are packed, and stay as the file's own bytes, so that no weight is read here.
#[derive(Message)]
pub(super) struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub(super) dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub(super) dtype: i32,
    #[prost(bytes = "bytes", tag = "4")]
    pub(super) floats: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    pub(super) int32s: Bytes,
    #[prost(bytes = "bytes", tag = "7")]
    pub(super) int64s: Bytes,
    #[prost(string, tag = "8")]
    pub(super) name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub(super) raw: Bytes,
    #[prost(message, repeated, tag = "13")]
    pub(super) external: Vec<Entry>,
    /// 1 if the elements are in another file.
    #[prost(int32, tag = "14")]
    pub(super) location: i32,
    #[prost(message, repeated, tag = "16")]
    pub(super) metadata: Vec<Entry>,
}

#[derive(Message)]
pub(super) struct Value {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, optional, tag = "2")]
    pub(super) ty: Option<Type>,
    #[prost(message, repeated, tag = "4")]
    pub(super) metadata: Vec<Entry>,
}

#[derive(Message)]
pub(super) struct Type {
    /// Absent for a sequence, a map or an optional.
    #[prost(message, optional, tag = "1")]
    pub(super) tensor: Option<TensorType>,
}

#[derive(Message)]
pub(super) struct TensorType {
    #[prost(int32, tag = "1")]
    pub(super) dtype: i32,
    #[prost(message, optional, tag = "2")]
    pub(super) shape: Option<Shape>,
}

#[derive(Message)]
pub(super) struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub(super) dims: Vec<Dim>,
}

#[derive(Message)]
pub(super) struct Dim {
    #[prost(int64, optional, tag = "1")]
    pub(super) length: Option<i64>,
    #[prost(string, tag = "2")]
    pub(super) name: String,
}

#[derive(Message)]
pub(super) struct Entry {
    #[prost(string, tag = "1")]
    pub(super) key: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) value: Bytes,
}

/// The text under a key.
pub(super) fn entry<'a>(entries: &'a [Entry], key: &str) -> Option<&'a str> {
    entries.iter().find(|entry| entry.key == key).and_then(|entry| str::from_utf8(&entry.value).ok())
}

/// The bytes of a file, which are read only where they are touched.
#[expect(unsafe_code, reason = "a model's weights lie between its nodes, and planning must not read them")]
pub(super) fn map(file: &File, length: u64) -> Result<Bytes> {
    ensure!(length > 0, "the file is empty"; "download or export it again");
    ensure!(length <= MAX_FILE_BYTES, "the file is over ONNX's limit of 2 GiB"; "save it with external data");
    // SAFETY: another process could change the file under the map. It lasts only while the file is parsed, and
    // weights are read through the file afterwards.
    let map = unsafe { memmap2::Mmap::map(file) };
    map.map(Bytes::from_owner).map_err(|error| Error::bad(format!("cannot read it: {error}")))
}

pub(super) fn decode(bytes: &Bytes) -> Result<Model> {
    let mut left = MAX_FIELDS;
    count(bytes, Holder::Model, &mut left);
    ensure!(left > 0, "it has more than the limit of {MAX_FIELDS} nodes, names and attributes");
    Model::decode(bytes.clone()).map_err(|error| {
        Error::bad(format!("it is truncated, damaged or not an ONNX model: {error}"))
            .help("download or export it again")
    })
}

/// The messages above, by which of their fields hold others.
#[derive(Clone, Copy)]
enum Holder {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    Value,
    Type,
    TensorType,
    Shape,
}

/// Counts a message's fields down from `left`, allocating nothing. It stops at damage, which decoding then reports.
fn count(mut bytes: &[u8], holder: Holder, left: &mut usize) -> Option<()> {
    while !bytes.is_empty() {
        *left = left.checked_sub(1)?;
        let key = varint(&mut bytes)?;
        let length = match key & 7 {
            0 => varint(&mut bytes).map(|_| 0)?,
            1 => 8,
            2 => usize::try_from(varint(&mut bytes)?).ok()?,
            5 => 4,
            // The start and the end of a group carry nothing.
            _ => 0,
        };
        let field = bytes.split_off(..length)?;
        let inner = match (holder, key >> 3) {
            (Holder::Model, 7) => Holder::Graph,
            (Holder::Graph, 1) => Holder::Node,
            (Holder::Graph | Holder::Attribute, 5) => Holder::Tensor,
            (Holder::Graph, 11..=13) => Holder::Value,
            (Holder::Node, 5) => Holder::Attribute,
            (Holder::Value, 2) => Holder::Type,
            (Holder::Type, 1) => Holder::TensorType,
            (Holder::TensorType, 2) => Holder::Shape,
            (Holder::Attribute, 7 | 8) | (Holder::Tensor, 1) => {
                *left = left.saturating_sub(length / 16);
                continue;
            }
            _ => continue,
        };
        count(field, inner, left);
    }
    Some(())
}

pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(bytes).ok()
}
