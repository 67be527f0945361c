//! The secret by which the ranks of a job know each other.
//!
//! It reaches them only by inheritance: other users can read a command line, and `mpirun` does not encrypt what it
//! sends to other hosts.

use shardwright_base::Error;

pub(crate) const VARIABLE: &str = "SHARDWRIGHT_SECRET";

pub(crate) fn make() -> Result<String, Error> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| Error::failed(format!("cannot make the job's secret: {error}")))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
