//! Packs buffers whose lives are known into as few bytes as it can find.
//!
//! Buffers are placed in turn, each at the lowest offset that is free for its whole life. Largest first usually wastes nothing.
//! Where it does, the buffers that stick out go first in the next try, and other orders are tried too.
//!
//! A stored plan must keep to its budget, so a change here must never give a program a larger arena.

use std::cmp::Reverse;
use std::ops::Range;

/// No further placement is tried once the waste is under one part in so many.
const SLACK: u64 = 500;
/// A buffer that lives for more instructions than this is long-lived, as a small gradient is that waits for its bucket. There
/// can be hundreds at once, so they are looked up by their offset, and not listed as everyone's neighbours.
const LONGEST_SHORT_LIFE: usize = 512;
/// The short-lived buffers are searched in pages of so many.
const PAGE: usize = 64;
/// The buffers in one's way are sorted only if so many sweeps over them do not find its place.
const SWEEPS: usize = 4;

/// What a buffer needs: so many bytes from its first instruction to its last, at no lower offset than its floor.
pub(super) struct Room {
    pub(super) first: usize,
    pub(super) last: usize,
    pub(super) size: u64,
    pub(super) floor: u64,
}

impl Room {
    fn is_long_lived(&self) -> bool {
        self.last - self.first > LONGEST_SHORT_LIFE
    }

    fn meets(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

/// An offset for each room. They come by their first instruction, and no placement can end below `live`.
pub(super) fn pack(rooms: &[Room], live: u64, tries: usize) -> Vec<u64> {
    let neighbours = Neighbours::new(rooms);
    let by_size = |index: usize| rooms[index].size;
    let by_area = |index: usize| rooms[index].size.saturating_mul((rooms[index].last - rooms[index].first + 1) as u64);
    let by_age = |index: usize| (rooms.len() - index) as u64;
    let priorities: [&dyn Fn(usize) -> u64; 3] = [&by_size, &by_area, &by_age];
    let mut best = Vec::new();
    let mut lowest = u64::MAX;
    for priority in priorities {
        let mut promotions = vec![0; rooms.len()];
        for tries_left in (0..tries).rev() {
            let mut order: Vec<usize> = (0..rooms.len()).collect();
            order.sort_by_cached_key(|&index| Reverse((promotions[index], priority(index))));
            // Nothing is learnt from the last try, so it can stop once it is no better.
            let ceiling = if tries_left == 0 { lowest } else { u64::MAX };
            let Some(offsets) = Placement::new(rooms, &neighbours).first_fit(&order, ceiling) else { break };
            let mut top = 0;
            for ((offset, room), promotions) in offsets.iter().zip(rooms).zip(&mut promotions) {
                top = top.max(offset + room.size);
                *promotions += usize::from(offset + room.size > live);
            }
            if top < lowest {
                best = offsets;
                lowest = top;
            }
            if lowest <= live + live / SLACK {
                return best;
            }
        }
    }
    best
}

/// For each short-lived buffer, the others that it meets.
struct Neighbours {
    /// Where each buffer's lie among all.
    starts: Vec<usize>,
    all: Vec<u32>,
}

impl Neighbours {
    fn new(rooms: &[Room]) -> Self {
        let mut starts = Vec::with_capacity(rooms.len() + 1);
        let mut all = Vec::new();
        let mut older: Vec<u32> = Vec::new();
        for (index, room) in rooms.iter().enumerate() {
            starts.push(all.len());
            if room.is_long_lived() {
                continue;
            }
            older.retain(|&other| rooms[other as usize].last >= room.first);
            all.extend(&older);
            let younger = (index + 1..rooms.len()).take_while(|&other| rooms[other].first <= room.last);
            all.extend(younger.filter(|&other| !rooms[other].is_long_lived()).map(|other| other as u32));
            older.push(index as u32);
        }
        starts.push(all.len());
        Self { starts, all }
    }

    fn of(&self, index: usize) -> impl Iterator<Item = usize> {
        self.all[self.starts[index]..self.starts[index + 1]].iter().map(|&other| other as usize)
    }
}

/// The buffers that have been placed so far.
struct Placement<'p> {
    rooms: &'p [Room],
    neighbours: &'p Neighbours,
    /// The bytes of each buffer, which are none until it is placed.
    bytes: Vec<Range<u64>>,
    /// For each page, the highest end of its short-lived buffers.
    page_tops: Vec<u64>,
    /// The long-lived ones by their offset, and the size of the largest.
    long_lived: Vec<usize>,
    largest_long_lived: u64,
}

impl<'p> Placement<'p> {
    fn new(rooms: &'p [Room], neighbours: &'p Neighbours) -> Self {
        Self {
            rooms,
            neighbours,
            bytes: vec![0..0; rooms.len()],
            page_tops: vec![0; rooms.len().div_ceil(PAGE)],
            long_lived: Vec::new(),
            largest_long_lived: 0,
        }
    }

    /// The offsets, unless a buffer reaches the ceiling.
    fn first_fit(mut self, order: &[usize], ceiling: u64) -> Option<Vec<u64>> {
        let mut in_the_way = Vec::new();
        for &index in order {
            self.find_short_lived_in_the_way(index, &mut in_the_way);
            let room = &self.rooms[index];
            let mut offset = room.floor;
            loop {
                let past_the_short_lived = lowest_free_among(offset, room.size, &mut in_the_way);
                offset = self.past_the_long_lived(room, past_the_short_lived);
                if offset == past_the_short_lived {
                    break;
                }
            }
            if offset + room.size >= ceiling {
                return None;
            }
            self.place(index, offset);
        }
        Some(self.bytes.into_iter().map(|bytes| bytes.start).collect())
    }

    /// Lists the bytes above a buffer's floor that short-lived ones have during its life.
    fn find_short_lived_in_the_way(&self, index: usize, found: &mut Vec<Range<u64>>) {
        let room = &self.rooms[index];
        let above_the_floor = |other: usize| Some(self.bytes[other].clone()).filter(|bytes| bytes.end > room.floor);
        found.clear();
        if room.is_long_lived() {
            let oldest = self.rooms.partition_point(|other| other.first + LONGEST_SHORT_LIFE < room.first);
            let end = self.rooms.partition_point(|other| other.first <= room.last);
            let pages = (oldest / PAGE..end.div_ceil(PAGE)).filter(|&page| self.page_tops[page] > room.floor);
            let others = pages.flat_map(|page| page * PAGE..end.min((page + 1) * PAGE));
            let met = others.filter(|&other| !self.rooms[other].is_long_lived() && self.rooms[other].meets(room));
            found.extend(met.filter_map(above_the_floor));
        } else {
            found.extend(self.neighbours.of(index).filter_map(above_the_floor));
        }
    }

    fn past_the_long_lived(&self, room: &Room, offset: u64) -> u64 {
        let lie_below =
            self.long_lived.partition_point(|&other| self.bytes[other].start + self.largest_long_lived <= offset);
        let met = self.long_lived[lie_below..].iter().filter(|&&other| self.rooms[other].meets(room));
        lowest_free(offset, room.size, met.map(|&other| &self.bytes[other]))
    }

    fn place(&mut self, index: usize, offset: u64) {
        let room = &self.rooms[index];
        self.bytes[index] = offset..offset + room.size;
        if room.is_long_lived() {
            let position = self.long_lived.partition_point(|&other| self.bytes[other].start <= offset);
            self.long_lived.insert(position, index);
            self.largest_long_lived = self.largest_long_lived.max(room.size);
        } else {
            self.page_tops[index / PAGE] = self.page_tops[index / PAGE].max(offset + room.size);
        }
    }
}

/// The lowest offset from this one on at which so many bytes are free of some others. It drops those that lie below.
fn lowest_free_among(mut offset: u64, size: u64, taken: &mut Vec<Range<u64>>) -> u64 {
    // A long life meets thousands, which lie much alike in every layer. A few sweeps then cost less than sorting them.
    for _ in 0..SWEEPS {
        let before = offset;
        taken.retain(|bytes| {
            if bytes.start < offset + size {
                offset = offset.max(bytes.end);
            }
            bytes.end > offset
        });
        if offset == before {
            return offset;
        }
    }
    taken.sort_unstable_by_key(|bytes| bytes.start);
    lowest_free(offset, size, taken.iter())
}

/// The same, for others that come by their start.
fn lowest_free<'b>(mut offset: u64, size: u64, taken: impl Iterator<Item = &'b Range<u64>>) -> u64 {
    for bytes in taken {
        if bytes.start >= offset + size {
            break;
        }
        offset = offset.max(bytes.end);
    }
    offset
}

#[cfg(test)]
mod tests {
    use super::{LONGEST_SHORT_LIFE, Neighbours, Placement, Room};

    #[test]
    fn each_buffer_gets_the_lowest_offset_that_is_free_for_its_life() {
        let scatter = |index: usize, salt: usize, count: usize| (index * index * salt + index / 3) % count;
        let room = |index: usize| Room {
            first: 4 * index,
            last: 4 * index
                + if index.is_multiple_of(9) {
                    LONGEST_SHORT_LIFE + scatter(index, 5, 900)
                } else {
                    scatter(index, 7, 60)
                },
            size: 1 + scatter(index, 11, 40) as u64,
            floor: scatter(index / 50, 13, 300) as u64,
        };
        let rooms: Vec<Room> = (0..701).map(room).collect();
        let order: Vec<usize> = (0..rooms.len()).map(|index| index * 97 % rooms.len()).collect();
        let offsets = Placement::new(&rooms, &Neighbours::new(&rooms)).first_fit(&order, u64::MAX).unwrap();
        for (turn, &index) in order.iter().enumerate() {
            let room = &rooms[index];
            let met: Vec<usize> = order[..turn].iter().copied().filter(|&other| rooms[other].meets(room)).collect();
            let is_clear = |offset: u64, other: usize| {
                offset + room.size <= offsets[other] || offsets[other] + rooms[other].size <= offset
            };
            let lowest = (room.floor..).find(|&offset| met.iter().all(|&other| is_clear(offset, other)));
            assert_eq!(Some(offsets[index]), lowest);
        }
    }
}
