//! How ranks tell that they hold the same thing without sending it.

use std::fmt::{self, Write};

use xxhash_rust::xxh3::Xxh3Default;

/// A hash that is the same on every host and in every build. It allocates nothing.
#[derive(Default)]
pub struct Fingerprint(Xxh3Default);

impl Fingerprint {
    /// Adds bytes.
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.update(bytes);
        self
    }

    /// Adds a value as it prints, so it must hold no address and no hash map.
    pub fn shown(mut self, value: impl fmt::Debug) -> Self {
        let _ = write!(self, "{value:?};");
        self
    }

    /// The hash of all that was added.
    pub fn finish(self) -> u64 {
        self.0.digest()
    }
}

impl Write for Fingerprint {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.update(text.as_bytes());
        Ok(())
    }
}
