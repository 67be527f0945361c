use std::fs;

use shardwright_base::Error;
use shardwright_ir::{DType, Layout, Mesh, Shard, TensorType, Weights};

use super::*;

/// One weight, `w`, laid out on a mesh.
struct Spread {
    elements: Vec<f32>,
    ty: TensorType,
    layout: Layout,
    mesh: Mesh,
}

impl Spread {
    fn new(elements: Vec<f32>, shape: &[usize], layout: &str, mesh: &str) -> Self {
        let (ty, mesh) = (TensorType::new(DType::F32, shape.iter().copied()).unwrap(), mesh.parse().unwrap());
        Self { elements, layout: Layout::parse(layout, &ty, &mesh).unwrap(), ty, mesh }
    }

    fn save(&self, path: &Path) -> Result<(), Error> {
        Saver::claim(path)?.save(Run::default(), self)
    }
}

impl Source for Spread {
    fn ranks(&self) -> usize {
        self.mesh.ranks()
    }

    fn keys(&self) -> Vec<String> {
        vec![key("w", None)]
    }

    fn describe(&self, _: usize, rank: usize) -> Result<(Vec<usize>, Option<Shard>), Error> {
        Ok((self.ty.shape(&[]).to_vec(), Some(self.layout.shard(&self.ty, &self.mesh, rank))))
    }

    fn with_bytes<T>(&self, tensor: usize, rank: usize, see: impl FnOnce(&[u8]) -> T) -> Result<T, Error> {
        let (shape, shard) = self.describe(tensor, rank)?;
        let shard = shard.unwrap();
        let held = (0..shape.len()).fold(vec![0], |outer: Vec<usize>, dim| {
            let (size, indices) = (shape[dim], shard.ranges(dim).iter().cloned().flatten());
            outer.iter().flat_map(|outer| indices.clone().map(move |index| outer * size + index)).collect()
        });
        let elements: Vec<f32> = held.into_iter().map(|at| self.elements[at]).collect();
        Ok(see(bytemuck::cast_slice(&elements)))
    }
}

fn load(stored: &Stored, start: usize, count: usize) -> Result<Vec<f32>, shardwright_ir::Error> {
    let mut elements = vec![0.0; count];
    stored.part(None).read("w", start, bytemuck::cast_slice_mut(&mut elements)).map(|()| elements)
}

#[test]
fn empty_shards_hide_no_data() {
    let folder = tempfile::tempdir().unwrap();
    Spread::new(vec![7.0, 9.0], &[2], "((dp,tp))", "dp=4,tp=2").save(folder.path()).unwrap();
    assert_eq!(load(&Stored::open(folder.path()).unwrap(), 0, 2).unwrap(), [7.0, 9.0]);
    assert_eq!(fs::read_dir(folder.path().join("shards-1")).unwrap().count(), 8);
}

#[test]
fn any_range_reads_back_from_any_layout_and_no_element_is_stored_twice() {
    let elements: Vec<f32> = (0..60).map(|at| at as f32).collect();
    let layouts = ["(None,None,None)", "(a,None,None)", "(None,None,b)", "(b,a,None)", "(None,(b,a),None)"];
    for layout in layouts.into_iter().chain(["(None,a@2x3x1,None)", "(None,a@3x2x1,b)"]) {
        let folder = tempfile::tempdir().unwrap();
        Spread::new(elements.clone(), &[2, 6, 5], layout, "a=2,b=3").save(folder.path()).unwrap();
        let stored = Stored::open(folder.path()).unwrap();
        for (start, end) in (0..60).flat_map(|start| (start..=60).map(move |end| (start, end))) {
            assert_eq!(load(&stored, start, end - start).unwrap(), elements[start..end], "{layout}");
        }
        assert!(load(&stored, 59, 2).is_err());
        let data = |rank| {
            let bytes = fs::read(rank_file(&folder.path().join("shards-1"), rank)).unwrap();
            bytes.len() - 8 - u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize
        };
        assert_eq!((0..6).map(data).sum::<usize>(), 4 * 60, "{layout}");
    }
}

#[test]
fn a_save_that_fails_part_way_leaves_the_last_one_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    Spread::new(vec![1.0, 2.0], &[2], "(a)", "a=2").save(folder.path()).unwrap();
    let error = Spread::new(vec![3.0, f32::NAN], &[2], "(a)", "a=2").save(folder.path()).unwrap_err();
    assert!(error.to_string().contains("`weight/w` is no longer finite"), "{error}");
    assert_eq!(load(&Stored::open(folder.path()).unwrap(), 0, 2).unwrap(), [1.0, 2.0]);
    assert_eq!(shardwright_base::folder::names(folder.path()).unwrap(), ["checkpoint.json", "shards-1"]);
}

#[test]
fn two_runs_cannot_save_to_one_folder() {
    let folder = tempfile::tempdir().unwrap();
    let first = Saver::claim(folder.path()).unwrap();
    assert!(Saver::claim(folder.path()).err().unwrap().to_string().contains("another run is writing"));
    drop(first);
    Saver::claim(folder.path()).unwrap();
}

#[test]
fn a_change_to_any_byte_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    Spread::new(vec![1.0, 2.0], &[2], "(a)", "a=2").save(folder.path()).unwrap();
    for path in ["checkpoint.json", "shards-1/rank-1.safetensors"].map(|name| folder.path().join(name)) {
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[at] ^= 1;
            fs::write(&path, bytes).unwrap();
            assert!(Stored::open(folder.path()).is_err(), "byte {at} of {}", path.display());
        }
        fs::write(&path, whole).unwrap();
    }
    Stored::open(folder.path()).unwrap();
}
