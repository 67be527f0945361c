//! The ways to split each op over a mesh.
