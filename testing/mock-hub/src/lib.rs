//! A Hub on loopback that serves a fixture, and misbehaves on request.
//!
//! As on the real one, a small file redirects within the Hub, and a weight file to storage on another origin.
#![expect(missing_docs, reason = "the names are those of HTTP")]

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub start: usize,
    pub to_storage: bool,
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// How much of the body is sent.
    pub sent: usize,
    /// Whether the connection then stays open, and silent.
    pub stalls: bool,
}

impl Reply {
    pub fn new(status: u16, headers: &[(&'static str, &str)]) -> Self {
        let headers = headers.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        Self { status, headers, body: Vec::new(), sent: usize::MAX, stalls: false }
    }
}

type Meddler = Arc<dyn Fn(&Request, &mut Reply) + Send + Sync>;

struct Shared {
    folder: PathBuf,
    /// The Hub's, then the storage's.
    addresses: [SocketAddr; 2],
    requests: Mutex<Vec<Request>>,
    meddler: Mutex<Meddler>,
    stopped: AtomicBool,
}

pub struct Mock(Arc<Shared>);

impl Mock {
    pub fn serving(fixture: &str) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let shared = Arc::new(Shared {
            folder: Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/tests/fixtures").join(fixture),
            addresses: listeners.each_ref().map(|listener| listener.local_addr().unwrap()),
            requests: Mutex::default(),
            meddler: Mutex::new(Arc::new(|_, _| {})),
            stopped: AtomicBool::new(false),
        });
        for (listener, to_storage) in listeners.into_iter().zip([false, true]) {
            let shared = shared.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten().take_while(|_| !shared.stopped.load(Ordering::SeqCst)) {
                    let shared = shared.clone();
                    thread::spawn(move || shared.serve(stream, to_storage));
                }
            });
        }
        Self(shared)
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.0.addresses[0])
    }

    pub fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.folder.join(name)).unwrap()
    }

    /// Lets `meddler` change every reply from now on.
    pub fn meddle(&self, meddler: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) {
        *self.0.meddler.lock().unwrap() = Arc::new(meddler);
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.0.requests.lock().unwrap())
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.0.stopped.store(true, Ordering::SeqCst);
        for address in self.0.addresses {
            _ = TcpStream::connect(address);
        }
    }
}

impl Shared {
    fn serve(&self, mut stream: TcpStream, to_storage: bool) -> Option<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let mut words = lines.first()?.split(' ').map(str::to_owned);
        let request = Request {
            method: words.next()?,
            path: words.next()?,
            token: header("authorization: Bearer ").map(str::to_owned),
            start: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
            to_storage,
        };
        self.requests.lock().unwrap().push(request.clone());
        let mut reply = self.reply(&request);
        let meddler = self.meddler.lock().unwrap().clone();
        meddler(&request, &mut reply);

        let Reply { status, headers, body, sent, stalls } = reply;
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        stream.write_all(head.as_bytes()).ok()?;
        if request.method == "GET" {
            stream.write_all(&body[..sent.min(body.len())]).ok()?;
        }
        stalls.then(|| _ = stream.read(&mut [0]))
    }

    fn reply(&self, request: &Request) -> Reply {
        let name = request.path.rsplit('/').next().unwrap();
        let Ok(bytes) = fs::read(self.folder.join(name)) else {
            return Reply::new(404, &[("x-error-code", "EntryNotFound"), ("x-repo-commit", COMMIT)]);
        };
        let (size, start, tag) = (bytes.len(), request.start, format!("\"{}\"", hash(name, &bytes)));
        if request.path.starts_with("/raw/") {
            let range = format!("bytes {start}-{}/{size}", size - 1);
            let headers = [("x-repo-commit", COMMIT), ("etag", &tag), ("content-range", &range)];
            Reply { body: bytes[start..].to_vec(), ..Reply::new(if start > 0 { 206 } else { 200 }, &headers) }
        } else if name.ends_with(".safetensors") {
            let (location, size) = (format!("http://{}/raw/{name}", self.addresses[1]), size.to_string());
            let linked = [("x-linked-etag", &*tag), ("x-linked-size", &size)];
            Reply::new(302, &[[("location", &*location), ("x-repo-commit", COMMIT)], linked].concat())
        } else {
            Reply::new(307, &[("location", &format!("/raw/{name}"))])
        }
    }
}

pub fn hash(name: &str, bytes: &[u8]) -> String {
    if name.ends_with(".safetensors") {
        format!("{:x}", Sha256::digest(bytes))
    } else {
        format!("{:x}", Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
    }
}
