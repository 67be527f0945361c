//! Meetings: every rank shows every other a card, with what it has come for and one number.

use std::iter::once;

use shardwright_ir as ir;
use shardwright_wire::Fingerprint;

use super::{Job, named};
use crate::Error;

/// The number, a byte that says what it means, and the start of the purpose.
pub(super) type Card = [u8; 64];
pub(super) const BLANK: Card = [0; 64];
const FINGERPRINT: u8 = 1;
const LENGTH: u8 = 2;

impl Job {
    /// Fails on every rank, naming those that differ, unless all give the same bytes. Only a hash of them is sent.
    ///
    /// `what` is a noun for the error, such as `"seed"`.
    pub fn agree(&self, what: &str, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.agree_on(what, Fingerprint::default().bytes(bytes).finish())?)
    }

    pub(crate) fn agree_on(&self, what: &str, fingerprint: u64) -> Result<(), ir::Error> {
        self.meet(what, FINGERPRINT, fingerprint, |cards| {
            let Some([odd, rest]) = dissent(cards, number) else { return Ok(()) };
            let cause = format!("the {what} of {} differs from that of {}", named(&odd), named(&rest));
            Err(ir::Error::new(cause).with_help("give every rank the same program, arguments and files"))
        })
    }

    /// Gives every rank the bytes of every rank, in their order. They may differ in length.
    ///
    /// `what` is a noun for the error, which every rank gets if one has made another call.
    pub fn all_gather(&self, what: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let (mut all, rank, ranks) = (Vec::new(), self.rank(), self.ranks());
        self.meet(what, LENGTH, bytes.len() as u64, |cards| {
            all.extend(cards.iter().map(|card| vec![0; number(card) as usize]));
            Ok(())
        })?;
        all[rank].copy_from_slice(bytes);
        for to in self.peers() {
            let from = (2 * rank + ranks - to) % ranks;
            let part = 0..all[from].len();
            self.transfer((bytes, once((to, 0..bytes.len()))), (&mut all[from], once((from, part))));
        }
        Ok(all)
    }

    /// Shows `read` the cards of all ranks, unless they have come for different things. It allocates nothing.
    pub(super) fn meet(
        &self,
        what: &str,
        kind: u8,
        value: u64,
        read: impl FnOnce(&[Card]) -> Result<(), ir::Error>,
    ) -> Result<(), ir::Error> {
        let (mut cards, rank, ranks) = (self.cards(), self.rank(), self.ranks());
        let own = value.to_le_bytes().into_iter().chain([kind]).chain(what.bytes()).chain(BLANK);
        cards[0].iter_mut().zip(own).for_each(|(slot, byte)| *slot = byte);
        // Bruck's all-gather: each round doubles the cards held, which are those of this rank and the next ones.
        let mut held = 1;
        while held < ranks {
            let (known, rest) = cards.split_at_mut(held);
            let part = 0..held.min(ranks - held) * size_of::<Card>();
            let (to, from) = (((rank + ranks - held) % ranks, part.clone()), ((rank + held) % ranks, part));
            self.transfer((known.as_flattened(), once(to)), (rest.as_flattened_mut(), once(from)));
            held *= 2;
        }
        cards.rotate_right(rank);
        let Some([odd, rest]) = dissent(&cards, |card| &card[8..]) else { return read(&cards) };
        let purpose = |rank: usize| String::from_utf8_lossy(&cards[rank][9..]).trim_end_matches('\0').to_owned();
        let (theirs, usual) = (purpose(odd[0]), purpose(rest[0]));
        let cause =
            format!("rank {} is out of step: it came for the {theirs}, and {} for the {usual}", odd[0], named(&rest));
        Err(ir::Error::new(cause).with_help("every rank must make the same calls, in the same order"))
    }
}

fn number(card: &Card) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| card[index]))
}

/// Unless all agree: the ranks outside the largest party, and those in it. A tie goes to the party of the lowest rank.
fn dissent<'a, K: PartialEq>(cards: &'a [Card], key: impl Fn(&'a Card) -> K) -> Option<[Vec<usize>; 2]> {
    if cards.iter().all(|card| key(card) == key(&cards[0])) {
        return None;
    }
    let party = |own: &'a Card| cards.iter().filter(|&card| key(card) == key(own)).count();
    let usual = key(cards.iter().rev().max_by_key(|&card| party(card))?);
    let (rest, odd) = (0..cards.len()).partition(|&rank| key(&cards[rank]) == usual);
    Some([odd, rest])
}
