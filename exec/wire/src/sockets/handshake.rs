//! How both ends of a new socket prove that they belong to the same job, without sending its secret.
//!
//! ```text
//! listener ──► challenge: a nonce
//! caller   ──► greeting:  the job's hash, both ranks, its own port, a nonce; and a proof
//! listener ──► verdict:   one byte; and a proof, if it admits the caller
//! ```
//!
//! A proof is the HMAC-SHA-256, under the secret, of the sender's role, the challenge and the greeting. So it is of no
//! use on another socket, or in the other direction. A job without a secret has an empty one.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::Fingerprint;
use crate::environment::Environment;

pub(super) const SECRET: &str = "SHARDWRIGHT_SECRET";
const NONCE: usize = 16;
const PROOF: usize = 32;
const GREETING: usize = 8 + 4 + 4 + 2 + NONCE;
const CALLER: &[u8] = b"shardwright: caller";
const LISTENER: &[u8] = b"shardwright: listener";
const ADMITTED: u8 = 0;

/// What all ranks of a job share. It has no `Debug`, since it holds the secret.
pub(crate) struct Credentials {
    job: u64,
    secret: Vec<u8>,
}

/// What a caller says of itself.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    pub(super) caller: usize,
    pub(super) listener: usize,
    /// The port that the caller listens on.
    pub(super) port: u16,
}

/// Why one end does not accept the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Mismatch {
    #[error("belongs to another job, or is another version of Shardwright")]
    Job = 1,
    #[error("does not have the same {SECRET}")]
    Secret = 2,
}

impl Credentials {
    /// `names` are the launcher's for the job.
    pub(crate) fn new(environment: &Environment, names: &[Option<&str>], ranks: usize) -> Self {
        let job = Fingerprint::default().shown((env!("CARGO_PKG_VERSION"), names, ranks)).finish();
        Self { job, secret: environment.bytes(SECRET).unwrap_or_default().to_vec() }
    }

    fn proof(&self, role: &[u8], challenge: &[u8], greeting: &[u8]) -> Hmac<Sha256> {
        let keyed = Hmac::<Sha256>::new_from_slice(&self.secret).expect("HMAC takes a key of any length");
        keyed.chain_update(role).chain_update(challenge).chain_update(greeting)
    }

    /// The caller's side, on a socket that blocks.
    pub(super) fn greet(&self, socket: &mut TcpStream, greeting: Greeting) -> io::Result<Result<(), Mismatch>> {
        let mut challenge = [0; NONCE];
        socket.read_exact(&mut challenge)?;
        let greeting = greeting.encode(self.job)?;
        let proof = self.proof(CALLER, &challenge, &greeting).finalize().into_bytes();
        socket.write_all(&[&greeting[..], &proof[..]].concat())?;

        let mut reply = [0; 1 + PROOF];
        socket.read_exact(&mut reply)?;
        let [verdict, proof @ ..] = reply;
        Ok(match verdict {
            ADMITTED => self.proof(LISTENER, &challenge, &greeting).verify_slice(&proof).map_err(|_| Mismatch::Secret),
            _ if verdict == Mismatch::Secret as u8 => Err(Mismatch::Secret),
            _ => Err(Mismatch::Job),
        })
    }
}

impl Greeting {
    fn encode(self, job: u64) -> io::Result<Vec<u8>> {
        let mut bytes = job.to_le_bytes().to_vec();
        bytes.extend((self.caller as u32).to_le_bytes());
        bytes.extend((self.listener as u32).to_le_bytes());
        bytes.extend(self.port.to_le_bytes());
        bytes.extend(nonce()?);
        Ok(bytes)
    }

    /// None if it is for another job.
    fn decode(bytes: &[u8], job: u64) -> Option<Self> {
        let rest = bytes.strip_prefix(&job.to_le_bytes())?;
        let (&caller, rest) = rest.split_first_chunk()?;
        let (&listener, rest) = rest.split_first_chunk()?;
        Some(Self {
            caller: u32::from_le_bytes(caller) as usize,
            listener: u32::from_le_bytes(listener) as usize,
            port: u16::from_le_bytes(*rest.first_chunk()?),
        })
    }
}

/// The listener's side: a caller that has been challenged, and has not yet answered in full. It never blocks.
pub(super) struct Stranger {
    pub(super) socket: TcpStream,
    challenge: [u8; NONCE],
    answer: Vec<u8>,
}

impl Stranger {
    pub(super) fn challenge(mut socket: TcpStream) -> io::Result<Self> {
        let challenge = nonce()?;
        socket.set_nonblocking(true)?;
        socket.write_all(&challenge)?;
        Ok(Self { socket, challenge, answer: Vec::new() })
    }

    /// Reads what has arrived, and gives the verdict of rank `listener`. Until the answer is whole, it is `WouldBlock`.
    pub(super) fn hear(
        &mut self,
        credentials: &Credentials,
        listener: usize,
    ) -> io::Result<Result<Greeting, Mismatch>> {
        let missing = GREETING + PROOF - self.answer.len();
        if (&self.socket).take(missing as u64).read_to_end(&mut self.answer)? < missing {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let (bytes, proof) = self.answer.split_at(GREETING);
        let is_proved = credentials.proof(CALLER, &self.challenge, bytes).verify_slice(proof).is_ok();
        let verdict = match Greeting::decode(bytes, credentials.job) {
            Some(greeting) if greeting.listener == listener && is_proved => Ok(greeting),
            Some(greeting) if greeting.listener == listener => Err(Mismatch::Secret),
            _ => Err(Mismatch::Job),
        };
        let mut reply = [0; 1 + PROOF];
        match verdict {
            Ok(_) => {
                let proof = credentials.proof(LISTENER, &self.challenge, bytes).finalize().into_bytes();
                reply[0] = ADMITTED;
                reply[1..].copy_from_slice(&proof);
            }
            Err(mismatch) => reply[0] = mismatch as u8,
        }
        self.socket.set_nonblocking(false)?;
        self.socket.write_all(&reply)?;
        Ok(verdict)
    }
}

fn nonce() -> io::Result<[u8; NONCE]> {
    let mut nonce = [0; NONCE];
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(nonce)
}
