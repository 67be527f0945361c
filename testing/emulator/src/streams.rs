//! Streams, which do nothing until they must.
//!
//! Work runs only once the host waits for it, or for something that waits for it. Of the streams that may then run, one
//! goes as far as it can before another gets a turn. So work that lacks a wait overtakes what it should have followed,
//! under one order of the streams or its reverse.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use crate::failure::{Failure, INVALID_HANDLE, Result};
use crate::machine::{Handle, Machine};
use crate::nccl::Exchange;
use crate::settings::{Effect, Order};

/// The first so many pieces of a stream's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) stream: Handle,
    pub(crate) count: usize,
}

pub(crate) type Job = Arc<dyn Fn(&mut Machine) -> Result + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Work {
    Wait(Mark),
    /// Its kind, for faults and messages: `kernel`, `gemm` or `copy`.
    Run(&'static str, Job),
    Exchange(Exchange),
    Stalled,
}

pub(crate) struct Stream {
    pub(crate) gpu: usize,
    /// Whether it and the legacy default stream wait for each other.
    is_blocking: bool,
    /// A destroyed stream still finishes its work.
    pub(crate) is_destroyed: bool,
    queue: VecDeque<Work>,
    done: usize,
    wanted: usize,
}

impl Stream {
    pub(crate) fn new(gpu: usize, is_blocking: bool) -> Self {
        Self { gpu, is_blocking, is_destroyed: false, queue: VecDeque::new(), done: 0, wanted: 0 }
    }
}

impl Machine {
    /// The stream that a caller's handle means, which must be this GPU's.
    pub(crate) fn stream(&self, handle: Handle, gpu: usize) -> Result<Handle> {
        // Null and `CU_STREAM_LEGACY`.
        let handle = if handle <= 1 { self.gpus[gpu].legacy } else { handle };
        match self.streams.get(&handle).filter(|stream| !stream.is_destroyed) {
            Some(stream) if stream.gpu == gpu => Ok(handle),
            Some(stream) => {
                Err(Failure::misuse(INVALID_HANDLE, format!("the stream is of GPU {}, not of GPU {gpu}", stream.gpu)))
            }
            None => Err(Failure::misuse(INVALID_HANDLE, "the stream was never created, or has been destroyed")),
        }
    }

    /// All that a stream has been given so far.
    pub(crate) fn end_of(&self, stream: Handle) -> Mark {
        Mark { stream, count: self.streams[&stream].done + self.streams[&stream].queue.len() }
    }

    pub(crate) fn ends_on(&self, gpu: usize) -> Vec<Mark> {
        self.streams.iter().filter(|(_, stream)| stream.gpu == gpu).map(|(&stream, _)| self.end_of(stream)).collect()
    }

    pub(crate) fn is_done(&self, mark: Mark) -> bool {
        self.streams.get(&mark.stream).is_none_or(|stream| stream.done >= mark.count)
    }

    pub(crate) fn enqueue(&mut self, stream: Handle, work: Work) -> Mark {
        if let Some(captured) = self.captures.get_mut(&stream) {
            captured.push(work);
            return self.end_of(stream);
        }
        let communicator = if let Work::Exchange(exchange) = &work { Some(exchange.communicator) } else { None };
        let Stream { gpu, is_blocking, .. } = self.streams[&stream];
        let legacy = self.gpus[gpu].legacy;
        let mut before = match (stream == legacy, is_blocking) {
            (true, _) => self.ends_on(gpu).into_iter().filter(|mark| self.streams[&mark.stream].is_blocking).collect(),
            (false, true) => vec![self.end_of(legacy)],
            (false, false) => Vec::new(),
        };
        before.retain(|&mark| !self.is_done(mark));
        self.stream_mut(stream).queue.extend(before.into_iter().map(Work::Wait).chain([work]));
        let end = self.end_of(stream);
        if let Some(communicator) = communicator.and_then(|handle| self.communicators.get_mut(&handle)) {
            communicator.pending.push_back(end);
        }
        end
    }

    fn stream_mut(&mut self, stream: Handle) -> &mut Stream {
        self.streams.get_mut(&stream).expect("a stream stays for as long as it has work")
    }

    /// Lets this work run, with all that it waits for. Returns whether that is news.
    pub(crate) fn want(&mut self, mark: Mark) -> bool {
        let (mut marks, mut is_news) = (vec![mark], false);
        while let Some(Mark { stream, count }) = marks.pop() {
            let Some(stream) = self.streams.get_mut(&stream).filter(|stream| stream.wanted < count) else { continue };
            let added = stream.queue.range(stream.wanted - stream.done..count - stream.done);
            marks.extend(added.filter_map(|work| if let Work::Wait(mark) = work { Some(*mark) } else { None }));
            (stream.wanted, is_news) = (count, true);
        }
        self.draws += u64::from(is_news);
        is_news
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.streams.values().any(|stream| stream.done < stream.wanted)
    }

    /// Runs the wanted work that can run. Returns whether there was any.
    pub(crate) fn advance(&mut self) -> bool {
        let mut order: Vec<Handle> =
            self.streams.iter().filter(|(_, s)| s.done < s.wanted).map(|(&id, _)| id).collect();
        match self.settings.order {
            Order::Oldest => {}
            Order::Newest => order.reverse(),
            Order::Mixed => order.sort_by_cached_key(|&stream| self.draw(stream)),
        }
        self.posts += 1;
        let mut has_moved = false;
        while order.iter().any(|&stream| self.step(stream)) {
            has_moved = true;
        }
        self.memory.open(None);
        self.streams.retain(|_, stream| !stream.is_destroyed || !stream.queue.is_empty());
        has_moved
    }

    /// Bits that look random, and change whenever the host waits.
    pub(crate) fn draw(&self, of: usize) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.draws, of))
    }

    /// Moves a stream on by one piece of work, or by the first half of an exchange.
    fn step(&mut self, handle: Handle) -> bool {
        let stream = self.stream_mut(handle);
        let gpu = stream.gpu;
        let Some(work) = (stream.done < stream.wanted).then(|| stream.queue.pop_front()).flatten() else {
            return false;
        };
        let (kind, outcome) = match work {
            Work::Wait(mark) if self.is_done(mark) => ("wait", Ok(())),
            Work::Wait(_) | Work::Stalled => return self.hold(handle, work, false),
            Work::Run(kind, job) => match self.strikes(kind, Some(gpu)) {
                None => (kind, job(self)),
                Some(Effect::Skip) => (kind, Ok(())),
                Some(Effect::Fail(code)) => (kind, Err(Failure::befalls(code))),
                Some(Effect::Stall) => return self.hold(handle, Work::Stalled, false),
            },
            Work::Exchange(mut exchange) => {
                let posts = self.posts;
                match exchange.step(self) {
                    Ok(false) => return self.hold(handle, Work::Exchange(exchange), self.posts != posts),
                    outcome => ("NCCL", outcome.map(drop)),
                }
            }
        };
        self.stream_mut(handle).done += 1;
        if let Err(failure) = outcome {
            self.gpus[gpu].error = Some(failure.report(kind));
            self.drop_work(gpu);
        }
        true
    }

    fn hold(&mut self, stream: Handle, work: Work, has_moved: bool) -> bool {
        self.stream_mut(stream).queue.push_front(work);
        has_moved
    }

    /// Ends all work of a context that has failed.
    pub(crate) fn drop_work(&mut self, gpu: usize) {
        for stream in self.streams.values_mut().filter(|stream| stream.gpu == gpu) {
            stream.done += stream.queue.drain(..).count();
            stream.wanted = stream.done;
        }
    }
}
