//! Collectives between threads that share GPUs: each rank's stream reads straight from its peers' buffers.
//!
//! The threads meet only to tell each other of events, and never wait for a GPU. A stream reads once every peer's is
//! ready, and goes on once every peer's has finished reading. Terms combine in the group's order, as on a CPU.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use shardwright_cuda::kernels::{Address, Launch, Script};
use shardwright_cuda::{Event, Gpu, Memory, Stream};
use shardwright_ir::{DType, Error, Reduction};

use super::{Peers, Trade};
use crate::board::Board;
use crate::error::Halt;
use crate::panics::lock;

/// The room of the two streams that reduce, for terms that come from another GPU. Longer ones come in rounds.
pub(super) const LANDING_BYTES: usize = 16 << 20;

/// What one rank shows the others.
struct Post {
    gpu: &'static Gpu,
    ready: Event,
    done: Event,
    /// For each trade, what it sends each of the group.
    parts: Mutex<Vec<Vec<Range<Address>>>>,
}

pub(super) struct Posts(Vec<Post>);

impl Posts {
    pub(super) fn new(gpus: &[&'static Gpu]) -> Result<Arc<Self>, Error> {
        let post = |&gpu| Ok(Post { gpu, ready: Event::new(gpu)?, done: Event::new(gpu)?, parts: Mutex::default() });
        Ok(Arc::new(Self(gpus.iter().map(post).collect::<Result<_, Error>>()?)))
    }
}

pub(super) struct Copies {
    posts: Arc<Posts>,
    board: Arc<Board>,
    rank: usize,
    /// If there is another GPU.
    landing: Option<Memory>,
}

impl Copies {
    pub(super) fn new(posts: &Arc<Posts>, board: &Arc<Board>, rank: usize) -> Result<Self, Error> {
        let gpu = posts.0[rank].gpu;
        let has_others = posts.0.iter().any(|post| post.gpu.index() != gpu.index());
        let landing = has_others.then(|| gpu.allocate(LANDING_BYTES)).transpose()?;
        Ok(Self { posts: posts.clone(), board: board.clone(), rank, landing })
    }

    fn reduce(
        &self,
        (lane, stream): (usize, &Stream),
        how: (Reduction, DType),
        terms: &[(&Gpu, Address)],
        out: Range<Address>,
    ) -> Result<(), Error> {
        let (gpu, mut script) = (stream.gpu(), Script::new(0, 0));
        let block = if self.landing.is_some() { LANDING_BYTES / 2 / terms.len() / 16 * 16 } else { usize::MAX };
        let landing =
            self.landing.as_ref().map_or(0, |memory| memory.address() + (lane * LANDING_BYTES / 2) as Address);
        for to in out.clone().step_by(block) {
            let (start, bytes) = (to - out.start, block.min((out.end - to) as usize));
            let near = |(place, &(source, from)): (usize, &(&Gpu, Address))| {
                if source.index() == gpu.index() {
                    return Ok(from + start);
                }
                let landed = landing + (place * block) as Address;
                stream.copy((source, from + start), landed, bytes).map(|()| landed)
            };
            let terms = terms.iter().enumerate().map(near).collect::<Result<Vec<_>, _>>()?;
            script.combine(how, &terms, to, bytes / how.1.bytes());
            for launch in script.take() {
                if let Launch::Kernel(kernel) = launch {
                    stream.launch(gpu.function(kernel.module, kernel.name)?, &kernel)?;
                }
            }
        }
        Ok(())
    }
}

fn placed(start: Address, part: &Range<usize>) -> Range<Address> {
    start + part.start as Address..start + part.end as Address
}

impl Peers for Copies {
    fn exchange(&mut self, lane: usize, stream: &Stream, trades: &[Trade]) -> Result<(), Halt> {
        let (posts, group) = (&self.posts.0, &trades[0].remote.group);
        let (own, meet) = (&posts[self.rank], || self.board.meet(self.rank, group));
        let mut others = group.iter().filter(|&&peer| peer != self.rank).map(|&peer| &posts[peer]);
        let sent = |trade: &Trade| trade.remote.sent.parts.iter().map(|part| placed(trade.send, part)).collect();
        *lock(&own.parts) = trades.iter().map(sent).collect();
        stream.record(&own.ready)?;
        meet()?;
        others.clone().try_for_each(|post| stream.wait_for(&post.ready))?;
        for (index, Trade { remote, receive, .. }) in trades.iter().enumerate() {
            let source = |(&peer, part): (&usize, &Range<usize>)| {
                let theirs = lock(&posts[peer].parts)[index][remote.position].clone();
                if part.is_empty() || theirs.end - theirs.start == part.len() as Address {
                    return Ok((posts[peer].gpu, theirs.start));
                }
                Err(Error::new(format!("rank {peer} did not send the {} bytes expected", part.len())))
            };
            let parts = &remote.received.parts;
            let sources = group.iter().zip(parts).map(source).collect::<Result<Vec<_>, _>>()?;
            match remote.reduction {
                Some(how) => self.reduce((lane, stream), how, &sources, placed(*receive, &parts[0]))?,
                None => {
                    for (source, part) in sources.into_iter().zip(parts) {
                        stream.copy(source, placed(*receive, part).start, part.len())?;
                    }
                }
            }
        }
        stream.record(&own.done)?;
        meet()?;
        others.try_for_each(|post| stream.wait_for(&post.done))?;
        // Until all have asked for it, the event must stay where it is.
        meet()
    }
}
