//! Downloads, against the mock.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use shardwright_base::files::list;
use shardwright_base::{ErrorKind, Result};
use shardwright_mock_hub::{COMMIT, Mock, Reply, hash};
use tempfile::TempDir;

use crate::{Cache, Progress, Repo, Settings};

const WEIGHTS: &str = "model.safetensors";

struct World {
    hub: Mock,
    settings: Settings,
    reports: Arc<Mutex<Vec<(String, u64, u64)>>>,
    /// The seconds of each wait between two tries.
    waits: Arc<Mutex<Vec<u32>>>,
    home: TempDir,
}

fn settings(variables: &[(&str, &str)], user: &Path) -> Result<Settings> {
    let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| OsString::from(value));
    Settings::new(variable, Some(user))
}

fn required(repo: &Repo, name: &str) -> Result<PathBuf> {
    repo.fetch(name)?.ok_or_else(|| repo.missing(name, "name another model"))
}

impl World {
    fn new(fixture: &str) -> Self {
        let (hub, home) = (Mock::serving(fixture), TempDir::new().unwrap());
        let variables = [("HF_ENDPOINT", &*hub.endpoint()), ("HF_HUB_CACHE", "~/hub"), ("HF_TOKEN", "hf_secret")];
        let settings = Settings { second: Duration::ZERO, ..settings(&variables, home.path()).unwrap() };
        Self { hub, settings, reports: Arc::default(), waits: Arc::default(), home }
    }

    fn open_at(&self, revision: &str) -> Result<Repo> {
        let reports = self.reports.clone();
        let progress = Progress::new(move |file, done, total| reports.lock().unwrap().push((file.into(), done, total)));
        let waits = self.waits.clone();
        let progress =
            progress.with_waits(move |waited, all| waits.lock().unwrap().extend((waited == 0).then_some(all)));
        let repo = Repo::new(self.settings.clone(), "org/tiny", revision, progress);
        required(&repo, "config.json").map(|_| repo)
    }

    fn open(&self) -> Result<Repo> {
        self.open_at("main")
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.home.path().join("hub/models--org--tiny").join(inside)
    }

    fn blob(&self) -> PathBuf {
        self.path("blobs").join(hash(WEIGHTS, &self.hub.file(WEIGHTS)))
    }

    /// Downloads the weights, checks them, and gives the offsets that were asked for.
    fn download(&self) -> Vec<usize> {
        required(&self.open().unwrap(), WEIGHTS).unwrap();
        assert!(fs::read(self.path(&format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap() == self.hub.file(WEIGHTS));
        self.hub.requests().iter().filter(|request| request.to_storage).map(|request| request.start).collect()
    }

    /// The text of the failure to get the weights, which must leave none in the cache.
    fn failure(&self) -> String {
        let error = self.open().and_then(|repo| required(&repo, WEIGHTS)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Failed, "{error}");
        assert!(
            !self.blob().exists() && self.path(&format!("snapshots/{COMMIT}/{WEIGHTS}")).symlink_metadata().is_err()
        );
        error.to_string().replace(&self.hub.endpoint(), "HUB").replace(self.home.path().to_str().unwrap(), "HOME")
    }
}

#[test]
fn a_download_has_the_standard_layout_and_fetches_only_what_is_asked_for() {
    let world = World::new("llama3");
    world.open().unwrap();
    assert_eq!(list(&world.path(&format!("snapshots/{COMMIT}"))), ["config.json"]);
    assert_eq!(fs::read_to_string(world.path("refs/main")).unwrap(), COMMIT);

    assert_eq!(world.download(), [0]);
    let link = world.path(&format!("snapshots/{COMMIT}/{WEIGHTS}"));
    assert_eq!(link.canonicalize().unwrap(), world.blob().canonicalize().unwrap());
    assert!(link.read_link().unwrap().is_relative());
    assert_eq!(list(&world.path("blobs")).len(), 2);

    let (reports, size) = (world.reports.lock().unwrap(), world.hub.file(WEIGHTS).len() as u64);
    let done: Vec<u64> = reports.iter().filter(|report| report.0 == WEIGHTS).map(|report| report.1).collect();
    assert!(done.is_sorted() && done[0] == 0, "{done:?}");
    assert_eq!(reports.last(), Some(&(WEIGHTS.to_owned(), size, size)));
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let world = World::new("qwen3");
    required(&world.open().unwrap(), WEIGHTS).unwrap();
    let requests = world.hub.requests();
    assert!(requests.iter().any(|request| request.to_storage));
    for request in requests {
        assert_eq!(request.token.as_deref(), (!request.to_storage).then_some("hf_secret"), "{request:?}");
    }
}

#[test]
fn a_revision_is_resolved_once() {
    let world = World::new("qwen3");
    required(&world.open_at("refs/pr/7").unwrap(), WEIGHTS).unwrap();
    let requests = world.hub.requests();
    assert_eq!(requests[0].path, "/org/tiny/resolve/refs%2Fpr%2F7/config.json");
    assert!(requests[1..].iter().all(|request| request.path.starts_with("/raw/") || request.path.contains(COMMIT)));
    assert_eq!(fs::read_to_string(world.path("refs/refs/pr/7")).unwrap(), COMMIT);

    required(&world.open_at(COMMIT).unwrap(), WEIGHTS).unwrap();
    assert!(world.hub.requests().is_empty());
}

#[test]
fn a_download_goes_on_through_cuts_for_as_long_as_it_advances() {
    let world = World::new("qwen3");
    world.hub.meddle(|_, reply| reply.sent = 15_000);
    assert_eq!(world.download(), [0, 15_000, 30_000, 45_000, 60_000]);
}

#[test]
fn a_later_run_resumes() {
    let world = World::new("qwen3");
    world.hub.meddle(|request, reply| reply.sent = if request.start == 0 { 5000 } else { 0 });
    let failure = world.failure();
    assert!(failure.contains("the connection broke after 5000 of") && failure.contains("run again"), "{failure}");
    world.hub.requests();
    world.hub.meddle(|_, _| {});
    assert_eq!(world.download(), [5000]);
}

#[test]
fn what_an_earlier_run_left_is_not_trusted() {
    for (left, starts) in [(100, &[100, 0][..]), (100_000, &[0])] {
        let world = World::new("qwen3");
        world.open().unwrap();
        fs::write(world.blob().with_extension("incomplete"), vec![7; left]).unwrap();
        assert_eq!(world.download(), starts);
    }
}

#[test]
fn a_server_may_ignore_the_range() {
    let world = World::new("qwen3");
    let whole = world.hub.file(WEIGHTS);
    world.hub.meddle(move |request, reply| match request.start {
        0 => reply.sent = 5000,
        _ if request.to_storage => *reply = Reply { body: whole.clone(), ..Reply::new(200, &[]) },
        _ => {}
    });
    assert_eq!(world.download(), [0, 5000]);
}

#[test]
fn a_silent_server_times_out() {
    let mut world = World::new("qwen3");
    world.open().unwrap();
    world.settings.patience = Duration::from_millis(200);
    world.hub.meddle(|request, reply| (reply.sent, reply.stalls) = (0, request.to_storage));
    let failure = world.failure();
    assert!(failure.contains("timeout"), "{failure}");
}

#[test]
fn downloads_at_once_fetch_a_file_once() {
    let world = World::new("qwen3");
    world.hub.meddle(|request, _| std::thread::sleep(Duration::from_millis(if request.to_storage { 200 } else { 0 })));
    // Each opens the lock file for itself, so threads exclude each other just as processes do.
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| required(&world.open().unwrap(), WEIGHTS).unwrap());
        }
    });
    assert_eq!(world.download(), [0]);
}

#[test]
fn downloads_that_no_lock_keeps_apart_do_not_share_a_file() {
    // The second download runs whole while the first is under way, and each has a lock file of its own.
    let world = World::new("qwen3");
    let [first, second] = [(); 2].map(|()| world.open().unwrap());
    let locks = world.home.path().join("hub/.locks");
    let blob = world.blob();
    let whole = world.hub.file(WEIGHTS);
    let has_begun = AtomicBool::new(false);
    world.hub.meddle(move |request, reply| match request.start {
        0 => reply.sent = 5000,
        _ if request.to_storage && !has_begun.swap(true, Ordering::SeqCst) => {
            fs::remove_dir_all(&locks).unwrap();
            required(&second, WEIGHTS).unwrap();
            assert!(fs::read(&blob).unwrap() == whole);
        }
        _ => {}
    });
    required(&first, WEIGHTS).unwrap();
    assert_eq!(world.download(), [0, 5000, 5000]);
    assert_eq!(list(&world.path("blobs")).len(), 2);
}

#[test]
fn what_another_host_or_python_has_downloaded_is_copied_and_never_written_to() {
    for (writer, is_kept) in [("shardwright-elsewhere", false), ("0a1b2c3d", true)] {
        let world = World::new("qwen3");
        world.open().unwrap();
        let theirs = world.blob().with_extension(format!("{writer}.incomplete"));
        fs::write(&theirs, &world.hub.file(WEIGHTS)[..7000]).unwrap();
        let still_open = fs::File::open(&theirs).unwrap();
        assert_eq!(world.download(), [7000]);
        assert_eq!((still_open.metadata().unwrap().len(), theirs.exists()), (7000, is_kept));
    }
}

#[test]
fn a_busy_server_is_left_alone_for_as_long_as_it_asks() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(400));
    let cases = [
        (429, ("ratelimit", r#""api";r=9;t=200, "resolvers";r=0;t=55"#), 56..=56),
        (429, ("ratelimit", r#""resolvers";r=9;t=55"#), 1..=1),
        (429, ("retry-after", "120"), 121..=121),
        (503, ("retry-after", "0"), 1..=1),
        (503, ("retry-after", &date), 300..=401),
        (429, ("retry-after", "soon"), 1..=1),
    ];
    for (status, (header, value), expected) in cases {
        let world = World::new("qwen3");
        let once = Mutex::new(Some(Reply::new(status, &[(header, value)])));
        world.hub.meddle(move |_, reply| {
            if let Some(busy) = once.lock().unwrap().take() {
                *reply = busy;
            }
        });
        world.download();
        let waits = world.waits.lock().unwrap();
        assert!(waits.len() == 1 && expected.contains(&waits[0]), "{value}: {waits:?}");
    }
}

#[test]
fn a_server_that_stays_busy_is_not_waited_for_without_end() {
    let cases: [(&[_], &[u32]); 3] =
        [(&[], &[1, 2, 4, 8, 8]), (&[("retry-after", "250")], &[251, 251]), (&[("retry-after", "99999999999")], &[])];
    for (headers, expected) in cases {
        let world = World::new("qwen3");
        world.hub.meddle(move |_, reply| *reply = Reply::new(429, headers));
        world.failure();
        assert_eq!(*world.waits.lock().unwrap(), expected);
    }
}

#[test]
fn a_token_is_blamed_only_if_the_hub_refuses_it() {
    let world = World::new("qwen3");
    for headers in [&[][..], &[("x-error-code", "RepoNotFound")], &[("x-error-code", "GatedRepo")]] {
        world.hub.meddle(move |_, reply| *reply = Reply::new(401, headers));
        let failure = world.failure();
        assert!(failure.contains("it has expired") && !failure.contains("hf_secret"), "{failure}");
    }
    world.hub.meddle(|request, reply| reply.status = if request.to_storage { 401 } else { reply.status });
    assert!(!world.failure().contains("expired"));
}

#[test]
fn a_file_over_50_gb_that_is_not_sent_is_said_to_need_xet() {
    let world = World::new("qwen3");
    world.hub.meddle(|request, reply| {
        if let Some(size) = reply.headers.iter_mut().find(|header| header.0 == "x-linked-size") {
            size.1 = "50000000001".to_owned();
        }
        reply.status = if request.to_storage { 400 } else { reply.status };
    });
    let failure = world.failure();
    let command = format!("`hf download org/tiny {WEIGHTS} --revision {COMMIT}`");
    assert!(failure.contains("Xet") && failure.contains(&command), "{failure}");
}

#[test]
fn a_stuck_process_is_not_waited_for_without_end() {
    let mut world = World::new("qwen3");
    let repo = Repo::new(world.settings.clone(), "org/tiny", "main", Progress::default());
    let remote = repo.client.persist(|| 0, || repo.ask(WEIGHTS)).unwrap().unwrap();
    let _held = Cache::new(&world.settings.cache, "org/tiny").lock(&remote.hash, || false).unwrap().unwrap();
    world.settings.patience = Duration::from_millis(1);
    let repo = Repo::new(world.settings, "org/tiny", "main", Progress::default());
    assert!(repo.download(WEIGHTS, &remote).unwrap_err().to_string().starts_with("another process is downloading"));
}

#[test]
fn failures_name_a_way_out() {
    let answer = |status, headers: &'static [(&str, &str)]| {
        let mut world = World::new("qwen3");
        world.settings.token = None;
        world.hub.meddle(move |_, reply| *reply = Reply::new(status, headers));
        world.failure()
    };
    let mut failures = vec![
        answer(401, &[("x-error-code", "GatedRepo")]),
        answer(401, &[("x-error-code", "RepoNotFound")]),
        answer(404, &[("x-error-code", "RevisionNotFound")]),
        answer(404, &[]),
        answer(403, &[]),
        answer(503, &[]),
        answer(429, &[("retry-after", "3600")]),
        answer(302, &[("location", "again")]),
        answer(200, &[]),
        answer(200, &[("x-repo-commit", COMMIT), ("etag", "../../outside")]),
        answer(200, &[("x-repo-commit", "../../outside"), ("etag", "abc")]),
    ];

    let mut world = World::new("qwen3");
    world.open().unwrap();
    world
        .hub
        .meddle(|request, reply| reply.body.iter_mut().take(request.to_storage.into()).for_each(|byte| *byte ^= 1));
    failures.push(world.failure());
    assert_eq!(list(&world.path("blobs")).len(), 1);
    world.hub.meddle(|_, reply| *reply = Reply::new(404, &[("x-error-code", "RevisionNotFound")]));
    failures.push(world.failure());

    world.hub.requests();
    world.settings.offline = true;
    failures.push(world.failure());
    assert!(world.hub.requests().is_empty());
    insta::assert_snapshot!(failures.join("\n"));
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let world = World::new("qwen3");
    fs::write(world.home.path().join("hub"), "a file where the folder should be").unwrap();
    let failure = world.failure();
    assert!(failure.contains("cannot write to HOME/hub") && failure.contains("HF_HOME"), "{failure}");
}

#[test]
fn the_environment_is_read_as_python_reads_it() {
    let home = TempDir::new().unwrap();
    let read = |variables: &[_]| settings(variables, home.path()).unwrap();
    let folders = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c"), ("HF_HOME", "")];
    let caches = [0, 1, 2, 3].map(|first| read(&folders[first..]).cache);
    let default = home.path().join(".cache/huggingface/hub");
    assert_eq!(caches, ["/a".into(), "/b/hub".into(), "/c/huggingface/hub".into(), default]);

    fs::write(home.path().join("token"), "hf_stored\r\n").unwrap();
    assert_eq!(read(&[]).token, None);
    assert_eq!(read(&[("HF_HOME", "~")]).token.unwrap(), "hf_stored");
    assert_eq!(read(&[("HF_HOME", "~"), ("HF_TOKEN", " hf_set\n")]).token.unwrap(), "hf_set");

    let offline = ["1", "TRUE", "on", "0", "false", ""].map(|value| read(&[("HF_HUB_OFFLINE", value)]).offline);
    assert_eq!(offline, [true, true, true, false, false, false]);
    assert_eq!(read(&[("HF_ENDPOINT", "https://mirror.test/hf/")]).endpoint, "https://mirror.test/hf");
    for wrong in [("HF_ENDPOINT", "mirror.test"), ("HF_TOKEN", "Bearer hf_secret")] {
        let error = settings(&[wrong], home.path()).err().unwrap().to_string();
        assert!(error.contains(wrong.0) && !error.contains("hf_secret"), "{error}");
    }
}
