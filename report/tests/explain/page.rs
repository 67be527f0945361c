use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use shardwright::ir::{Builder, DType};
use shardwright::{format_bytes, format_seconds, plan_graph};

use crate::{on, plan_stack, stack};

const HOSTILE: &str = "</script><b>";
const ESCAPED: &str = "&lt;/script&gt;&lt;b&gt;";
const SECTIONS: [&str; 8] = ["mesh", "time", "recipes", "curve", "layer", "memory", "collectives", "modules"];

/// A page on which modules, an input, an output and a phase all have a hostile name.
fn hostile_page() -> String {
    let mut b = Builder::new();
    let mut x = b.input(HOSTILE, DType::Bf16, [64, 8192]).unwrap();
    for layer in 0..2 {
        x = b.module(&format!("{HOSTILE}.{layer}.{HOSTILE}"), |b| {
            let weight = b.parameter(HOSTILE, DType::Bf16, [8192, 8192]).unwrap();
            b.linear(x, weight, None).unwrap()
        });
    }
    b.output(HOSTILE, x).unwrap();
    let phases = [1, 2].map(|repeats| shardwright::ir::Phase::new(HOSTILE, vec![], repeats));
    plan_graph(b.finish().unwrap(), &phases, &[], &on("tp=4")).unwrap().html().unwrap()
}

pub(crate) fn section<'a>(html: &'a str, id: &str) -> &'a str {
    let rest = html.split_once(&format!("<section id=\"{id}\">")).unwrap_or_else(|| panic!("no section {id}")).1;
    rest.split_once("</section>").unwrap().0
}

#[test]
fn names_stay_text() {
    let html = hostile_page();
    assert!(!html.contains("<b>") && !html.contains("</script"));
    for id in ["time", "layer", "memory", "collectives", "modules"] {
        assert!(section(&html, id).contains(ESCAPED), "{id}");
    }
}

#[test]
fn the_page_stays_small_with_many_ranks_and_layers() {
    let html = plan_stack(126, &[], &on("dp=512,tp=8")).html().unwrap();
    assert!(html.len() < 100_000, "{} bytes", html.len());
    assert!(section(&html, "mesh").contains("rank 4095: dp 511, tp 7; node 511"));
}

#[test]
fn a_graph_that_does_nothing_still_draws() {
    let mut b = Builder::new();
    let x = b.input("x", DType::F32, [0]).unwrap();
    b.output("y", x).unwrap();
    let planned = plan_graph(b.finish().unwrap(), &[], &[], &on("tp=1")).unwrap();
    for text in [planned.html().unwrap(), planned.explain().unwrap().to_string()] {
        assert!(!text.contains("NaN") && !text.contains("inf"), "{text}");
    }
}

#[test]
fn the_curve_runs_from_a_tight_budgets_plan_to_the_fastest() {
    // With this many rows the fastest plan splits them, and keeps a whole copy of the weights on each rank.
    let graph = || {
        let mut b = Builder::new();
        let mut x = b.input("x", DType::Bf16, [8192, 4096]).unwrap();
        for layer in 0..8 {
            let weight = b.parameter(&format!("layers.{layer}.weight"), DType::Bf16, [4096, 4096]).unwrap();
            x = b.linear(x, weight, None).unwrap();
        }
        b.batched_output("y", x).unwrap();
        b.finish().unwrap()
    };
    let mut options = on("tp=4");
    let fastest = plan_graph(graph(), &[], &[], &options).unwrap().report().unwrap();
    options.memory = Some(fastest.peak_bytes * 3 / 4);
    let tight = plan_graph(graph(), &[], &[], &options).unwrap();
    let (html, report) = (tight.html().unwrap(), tight.report().unwrap());
    assert!(report.step_seconds > fastest.step_seconds);

    let point = |seconds, bytes| format!("{} in {}", format_seconds(seconds), format_bytes(bytes));
    let curve = section(&html, "curve");
    assert!(curve.contains(&format!("this plan: {}", point(report.step_seconds, report.peak_bytes))));
    assert!(curve.contains(&format!("to {}.", point(fastest.step_seconds, fastest.peak_bytes))), "{curve}");
    assert!(curve.matches("<circle").count() > 4);
}

#[test]
fn a_page_that_cannot_be_written_is_an_error() {
    let planned = plan_graph(stack("layers", 1), &[], &[], &on("tp=1")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let error = planned.save_html(&folder.path().join("missing/report.html")).unwrap_err();
    assert!(error.to_string().starts_with("cannot write"), "{error}");
}

struct Visit {
    dom: String,
    /// The requests that the page made, and those that its own policy had to block.
    requests: usize,
    blocked: usize,
}

fn visit(html: &str) -> Visit {
    let folder = tempfile::tempdir().unwrap();
    let (page, log) = (folder.path().join("page.html"), folder.path().join("net.json"));
    fs::write(&page, html).unwrap();
    let output = Command::new("chromium")
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"])
        .args(["--disable-component-update", "--disable-sync", "--enable-logging=stderr", "--dump-dom"])
        // Whatever the page or the browser asks for, nothing leaves this machine.
        .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
        .args(is_root(&page).then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", folder.path().join("profile").display()))
        .arg(format!("--log-net-log={}", log.display()))
        .arg(format!("file://{}", page.display()))
        .output()
        .expect("this test needs `chromium` on PATH");
    let console = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{console}");
    // The browser's own requests are in the log too. A page's are isolated under its origin.
    let from_page = |line: &&str| line.contains("\"url\":") && line.contains("\"network_isolation_key\":\"file://");
    Visit {
        dom: String::from_utf8(output.stdout).unwrap(),
        requests: fs::read_to_string(log).unwrap().lines().filter(from_page).count(),
        blocked: console.matches("Content Security Policy").count(),
    }
}

/// Chromium refuses to start as root with its sandbox on. A file just made belongs to the user who made it.
#[cfg(unix)]
fn is_root(made: &Path) -> bool {
    std::os::unix::fs::MetadataExt::uid(&fs::metadata(made).unwrap()) == 0
}

#[cfg(not(unix))]
fn is_root(_: &Path) -> bool {
    false
}

#[test]
#[ignore = "needs `chromium` on PATH"]
fn in_chromium_the_page_requests_nothing_and_names_stay_text() {
    let html = hostile_page();
    let found = visit(&html);
    assert_eq!((found.requests, found.blocked), (0, 0));
    assert!(!found.dom.contains("<b>") && section(&found.dom, "layer").contains(ESCAPED));
    for id in SECTIONS {
        assert_eq!(section(&found.dom, id).contains("<svg"), !matches!(id, "recipes" | "collectives"), "{id}");
    }

    // The same checks must notice a page that misbehaves, with its policy and without.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let image = format!("<img src=\"http://{}/\"></header>", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let bad = html.replace(ESCAPED, HOSTILE).replace("</header>", &image);
    let guarded = visit(&bad);
    assert!(guarded.blocked > 0 && guarded.dom.contains("<b>"));
    assert!(visit(&bad.replace("http-equiv", "name")).requests > 0);
}
