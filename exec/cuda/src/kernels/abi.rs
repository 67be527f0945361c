//! How a struct gets from Rust to a kernel. Its C definition is generated, with assertions of its layout, so the two
//! sides cannot drift apart.

use super::Address;

/// A type that both sides lay out alike.
pub(super) trait Field {
    /// A member of this type, in C.
    fn declare(name: &str) -> String;

    /// Adds the C definitions that it needs, unless they are there.
    fn define(_definitions: &mut Vec<String>) {}

    /// Writes its bytes at the start of `out`, and leaves its padding alone.
    fn put(&self, out: &mut [u8]);
}

macro_rules! numbers {
    ($($rust:ty => $c:literal as $stored:ty),*) => {$(
        impl Field for $rust {
            fn declare(name: &str) -> String {
                format!("{} {name}", $c)
            }

            fn put(&self, out: &mut [u8]) {
                out[..size_of::<$stored>()].copy_from_slice(&(*self as $stored).to_ne_bytes());
            }
        }
    )*};
}
numbers!(Address => "char*" as u64, usize => "i64" as u64, i64 => "i64" as i64, i32 => "int" as i32);
numbers!(u32 => "u32" as u32, f32 => "float" as f32, bool => "bool" as u8);

impl<T: Field, const N: usize> Field for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }

    fn define(definitions: &mut Vec<String>) {
        T::define(definitions);
    }

    fn put(&self, out: &mut [u8]) {
        self.iter().zip(out.chunks_mut(size_of::<T>())).for_each(|(element, out)| element.put(out));
    }
}

pub(super) fn add(definitions: &mut Vec<String>, definition: String) {
    if !definitions.contains(&definition) {
        definitions.push(definition);
    }
}

/// Declares structs that are [`Field`]s.
macro_rules! structs {
    ($($(#[$note:meta])* $name:ident { $($(#[$remark:meta])* $field:ident: $ty:ty),* $(,)? })*) => {$(
        $(#[$note])*
        #[derive(Clone, Copy, Debug)]
        #[repr(C)]
        pub(super) struct $name { $($(#[$remark])* pub(super) $field: $ty),* }

        impl $crate::kernels::abi::Field for $name {
            fn declare(name: &str) -> String {
                format!("{} {name}", stringify!($name))
            }

            fn define(definitions: &mut Vec<String>) {
                $(<$ty as $crate::kernels::abi::Field>::define(definitions);)*
                let members = [$(<$ty as $crate::kernels::abi::Field>::declare(stringify!($field).trim_start_matches("r#"))),*];
                let (name, members, size) = (stringify!($name), members.join("; "), size_of::<Self>());
                let text = format!("struct {name} {{ {members}; }};\nstatic_assert(sizeof({name}) == {size}, \"{name}\");");
                $crate::kernels::abi::add(definitions, text);
            }

            fn put(&self, out: &mut [u8]) {
                $($crate::kernels::abi::Field::put(&self.$field, &mut out[std::mem::offset_of!(Self, $field)..]);)*
            }
        }
    )*};
}
pub(super) use structs;

/// Declares enums that are [`Field`]s.
macro_rules! enums {
    ($($(#[$note:meta])* $name:ident { $($variant:ident),* $(,)? })*) => {$(
        $(#[$note])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(i32)]
        pub(super) enum $name { $($variant),* }

        impl $crate::kernels::abi::Field for $name {
            fn declare(name: &str) -> String {
                format!("{} {name}", stringify!($name))
            }

            fn define(definitions: &mut Vec<String>) {
                let variants = [$(stringify!($variant)),*].join(", ");
                $crate::kernels::abi::add(definitions, format!("enum class {} : int {{ {variants} }};", stringify!($name)));
            }

            fn put(&self, out: &mut [u8]) {
                $crate::kernels::abi::Field::put(&(*self as i32), out);
            }
        }
    )*};
}
pub(super) use enums;
