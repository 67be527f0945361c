//! What the emulated machine has, and what goes wrong on it.

use std::path::PathBuf;
use std::str::FromStr;

use crate::failure::Code;

/// In which order streams run when several could.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Oldest,
    Newest,
    /// Drawn anew whenever the host waits.
    Mixed,
}

/// What happens in place of a call, or of a piece of a stream's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Fail(Code),
    /// It is not done, and seems to have been.
    Skip,
    /// It never ends.
    Stall,
}

/// An effect on the `nth` of something from now, or on all if that is zero. Each GPU counts its own.
#[derive(Clone, Debug)]
struct Fault {
    what: String,
    gpu: Option<usize>,
    nth: usize,
    effect: Effect,
    seen: Vec<Option<usize>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) gpus: usize,
    pub(crate) memory: usize,
    /// The compute capability, as in 80.
    pub(crate) architecture: i32,
    /// The CUDA version of the driver and of NVRTC, as in 12080.
    pub(crate) driver: i32,
    pub(crate) nvrtc: i32,
    pub(crate) order: Order,
    /// Whether threads and blocks run from the last to the first. If unset, that varies by launch.
    pub(crate) is_backwards: Option<bool>,
    /// The most blocks in a row of the grid that are run, but for the kernels named.
    pub(crate) blocks: (u32, Vec<String>),
    /// Whether the tensor cores lay a fragment out otherwise than the manual says.
    pub(crate) misreads_mma: bool,
    /// Where built modules are kept, and where NCCL's ranks meet.
    pub(crate) cache: PathBuf,
    pub(crate) meetings: PathBuf,
    faults: Vec<Fault>,
}

impl Settings {
    pub(crate) fn from_environment() -> Self {
        let folder = |name| std::env::var_os(name).map_or_else(std::env::temp_dir, PathBuf::from);
        let mut settings = Self {
            gpus: 1,
            memory: 16 << 30,
            architecture: 80,
            driver: 12080,
            nvrtc: 12080,
            order: Order::Mixed,
            is_backwards: None,
            misreads_mma: false,
            blocks: (u32::MAX, Vec::new()),
            cache: folder("CUDA_EMULATOR_CACHE"),
            meetings: folder("CUDA_EMULATOR_MEETINGS"),
            faults: Vec::new(),
        };
        settings.change(&std::env::var("CUDA_EMULATOR").unwrap_or_default());
        settings
    }

    /// Applies words such as `gpus=4 fail=cuMemAlloc_v2@1:3:2`, which the crate's front page lists.
    pub(crate) fn change(&mut self, words: &str) {
        for word in words.split_whitespace() {
            self.apply(word).unwrap_or_else(|| panic!("`{word}` is no setting of the emulator"));
        }
    }

    fn apply(&mut self, word: &str) -> Option<()> {
        match word.split_once('=')? {
            ("gpus", count) => self.gpus = number(count)?,
            ("memory", bytes) => self.memory = number(bytes)?,
            ("sm", architecture) => self.architecture = number(architecture)?,
            ("driver", version) => self.driver = number(version)?,
            ("nvrtc", version) => self.nvrtc = number(version)?,
            ("streams", "oldest") => self.order = Order::Oldest,
            ("streams", "newest") => self.order = Order::Newest,
            ("streams", "mixed") => self.order = Order::Mixed,
            ("threads", "forwards") => self.is_backwards = Some(false),
            ("threads", "backwards") => self.is_backwards = Some(true),
            ("mma", "misread") => self.misreads_mma = true,
            ("blocks", list) => {
                let mut words = list.split(',');
                self.blocks = (number(words.next()?)?, words.map(str::to_owned).collect());
            }
            ("skip", target) => self.add(target, Effect::Skip)?,
            ("stall", target) => self.add(target, Effect::Stall)?,
            ("fail", rest) => {
                let (target, code) = rest.rsplit_once(':')?;
                self.add(target, Effect::Fail(number(code)?))?;
            }
            _ => return None,
        }
        Some(())
    }

    fn add(&mut self, target: &str, effect: Effect) -> Option<()> {
        let (what, nth) = target.split_once(':')?;
        let (what, gpu) = match what.split_once('@') {
            Some((what, gpu)) => (what, Some(number(gpu)?)),
            None => (what, None),
        };
        let nth = if nth == "all" { 0 } else { number(nth).filter(|&nth| nth > 0)? };
        self.faults.push(Fault { what: what.to_owned(), gpu, nth, effect, seen: Vec::new() });
        Some(())
    }

    /// Counts one more of `what`, and says whether a fault strikes it.
    pub(crate) fn strikes(&mut self, what: &str, gpu: Option<usize>) -> Option<Effect> {
        let mut struck = None;
        for fault in
            self.faults.iter_mut().filter(|fault| fault.what == what && (fault.gpu.is_none() || fault.gpu == gpu))
        {
            fault.seen.push(gpu);
            if fault.nth == 0 || fault.seen.iter().filter(|&&seen| seen == gpu).count() == fault.nth {
                struck = Some(fault.effect);
            }
        }
        struck
    }

    /// The GPUs that this process sees, by their numbers on the machine. A list ends at its first bad entry.
    pub(crate) fn visible(&self) -> Vec<usize> {
        match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list.split(',').map_while(|gpu| number(gpu.trim()).filter(|&gpu| gpu < self.gpus)).collect(),
            Err(_) => (0..self.gpus).collect(),
        }
    }
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}
