//! What a job needs of a transport.

use std::ops::Range;

/// A peer, and the bytes of a buffer that go to it or come from it.
pub type Part = (usize, Range<usize>);

/// Returns once the function that it is given returns true. It is also told which peer is being waited for.
pub type Wait<'a> = &'a dyn Fn(usize, &dyn Fn() -> bool);

/// Moves bytes between the processes of a job. Between two ranks, transfers arrive in order, and so do notes.
///
/// Notes belong to the watchdog's thread, and must pass while another thread waits in a transfer. They never block,
/// and may be lost if the transport itself is stuck.
pub trait Wire: Send + Sync {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// A name that ranks share only if they share a host.
    fn host(&self) -> &str;

    /// It has these only if it is made for the tensors of CPU ranks.
    fn parcels(&self) -> Option<&dyn Parcels>;

    /// Returns once all parts have been sent and received; or with the peer at fault and the cause.
    ///
    /// No part is empty, 2 GiB long or for this rank, and those to be received do not overlap.
    fn transfer(
        &self,
        send: (&[u8], &mut dyn Iterator<Item = Part>),
        receive: (&mut [u8], &mut dyn Iterator<Item = Part>),
        wait: Wait<'_>,
    ) -> Result<(), (usize, String)>;

    /// Whether it knows that a peer is gone, where no launcher may act on that.
    fn has_lost(&self, _peer: usize) -> bool {
        false
    }

    /// Sends a note.
    fn post_note(&self, peer: usize, note: Vec<u8>);

    /// A note that has arrived, with its sender.
    fn take_note(&self) -> Option<(usize, Vec<u8>)>;

    /// Asks the launcher to end every rank. It may return, or never.
    ///
    /// A wire that has no launcher to ask posts the note `farewell` to each rank.
    fn abort(&self, status: u8, farewell: &[u8]);

    /// Leaves the job in good order. Every rank does so.
    fn close(&self);
}

/// Sends that return before their peer has received, as the stages of a pipeline need.
///
/// A rank has [`LANES`] of them. In each, parcels keep their order, apart from transfers and from the other lanes.
pub trait Parcels {
    /// Starts to send some bytes.
    fn dispatch(&self, peer: usize, lane: usize, bytes: Vec<u8>) -> Result<(), (usize, String)>;

    /// Waits until a lane's oldest parcel has gone, and gives its bytes back. There are none if all have been given back.
    fn reclaim(&self, lane: usize, wait: Wait<'_>) -> Result<Option<Vec<u8>>, (usize, String)>;

    /// Waits for a peer's next parcel, which must be as long as `bytes`.
    fn collect(&self, peer: usize, lane: usize, bytes: &mut [u8], wait: Wait<'_>) -> Result<(), (usize, String)>;
}

/// The number of lanes for [`Parcels`].
pub const LANES: usize = 2;
