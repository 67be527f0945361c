//! What a link takes for each pair of options.
//!
//! A link converts a value and, on the way back, its gradient. Each of the two depends on just one layout at either end, which
//! many options share. So a table is the sum of two small ones, and is priced through those.

use std::sync::{Arc, OnceLock};

use shardwright_comm::Pricer;
use shardwright_ir::Recompute;
use shardwright_passes::FABRICS;

use crate::buffers::LinkSize;
use crate::pool::{LayoutId, Pool};
use crate::{DomainId, Link, OptionId, Space, UNDECIDED, Usage};

/// All that a link's seconds depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TableKey {
    pub(crate) from: DomainId,
    pub(crate) to: DomainId,
    /// The port of `to`. That of `from` is its result.
    pub(crate) port: usize,
    /// Nothing may convert the value or its gradient: the op updates it in place, or it is a weight with one user.
    pub(crate) is_direct: bool,
    /// A direct link may still make its value a pending sum, as a bias must be beside a split matmul.
    pub(crate) may_defer: bool,
    /// It leads from an op to the holder of its value.
    pub(crate) is_holding: bool,
    pub(crate) has_gradient: bool,
    /// Which of the restriction's rules holds.
    pub(crate) rule: u8,
}

/// The conversions of a link.
#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) key: TableKey,
    pub(crate) value: Conversions,
    pub(crate) gradient: Conversions,
}

/// All that a conversion depends on about the option at one end of its link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct End {
    /// There is none for a gradient that does not flow, or for an [`UNDECIDED`] option.
    pub(crate) layout: Option<LayoutId>,
    /// Whether the backward pass converts the value once more, from how it is produced.
    pub(crate) regathers: bool,
    /// For a view, whether it has bytes of its own.
    pub(crate) is_copy: Option<bool>,
}

/// The conversions of a value, or of a gradient, between the distinct ends that the options have.
#[derive(Debug)]
pub(crate) struct Conversions {
    /// The ends of the variable whose result is read. The last stands for [`UNDECIDED`].
    producers: Ends,
    readers: Ends,
    /// A gradient goes from the reader to the producer.
    is_gradient: bool,
    /// The seconds over a step, with a row for each producer. Infinity forbids a pair.
    seconds: Vec<f64>,
    /// The seconds of each pair's collectives over each fabric. Few searches need them.
    traffic: OnceLock<Vec<[f64; FABRICS]>>,
}

#[derive(Debug, Default)]
struct Ends {
    distinct: Vec<End>,
    /// For each option, the position of its end among those.
    of_options: Vec<u32>,
}

/// One pair of ends.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub(crate) producer: End,
    pub(crate) reader: End,
    /// The source and the target of its conversion, if there is one.
    pub(crate) layouts: Option<[LayoutId; 2]>,
}

/// What each conversion of a link costs at some prices.
pub struct LinkCosts<'s> {
    space: &'s Space<'s>,
    table: &'s Table,
    value: Vec<f64>,
    gradient: Vec<f64>,
}

impl Ends {
    fn new(of_options: impl Iterator<Item = End>) -> Self {
        let mut ends = Self::default();
        for end in of_options {
            let position = ends.distinct.iter().rposition(|&known| known == end).unwrap_or(ends.distinct.len());
            if position == ends.distinct.len() {
                ends.distinct.push(end);
            }
            ends.of_options.push(position as u32);
        }
        ends
    }

    /// Only a producer may be [`UNDECIDED`].
    fn position(&self, option: OptionId) -> usize {
        if option == UNDECIDED { self.distinct.len() - 1 } else { self.of_options[option.index()] as usize }
    }
}

impl Conversions {
    /// Takes the end of each option of the two variables. `seconds` gives none for a pair that is forbidden.
    pub(crate) fn new(
        producers: impl Iterator<Item = End>,
        readers: impl Iterator<Item = End>,
        is_gradient: bool,
        seconds: impl Fn(End, End) -> Option<f64>,
    ) -> Self {
        let mut producers = Ends::new(producers);
        let readers = Ends::new(readers);
        let mut all = Vec::with_capacity((producers.distinct.len() + 1) * readers.distinct.len());
        let mut undecided = vec![f64::INFINITY; readers.distinct.len()];
        for &producer in &producers.distinct {
            for (&reader, least) in readers.distinct.iter().zip(&mut undecided) {
                let own = seconds(producer, reader).unwrap_or(f64::INFINITY);
                *least = least.min(own);
                all.push(own);
            }
        }
        producers.distinct.push(End::default());
        all.extend(undecided);
        Self { producers, readers, is_gradient, seconds: all, traffic: OnceLock::new() }
    }

    fn row<'e>(&self, entries: &'e [f64], from: OptionId) -> &'e [f64] {
        let width = self.readers.distinct.len();
        &entries[self.producers.position(from) * width..][..width]
    }

    fn seconds(&self, from: OptionId, to: OptionId) -> f64 {
        self.row(&self.seconds, from)[self.readers.position(to)]
    }

    pub(crate) fn pair(&self, from: OptionId, to: OptionId) -> Pair {
        let producer = self.producers.distinct[self.producers.position(from)];
        self.between(producer, self.readers.distinct[self.readers.position(to)])
    }

    fn between(&self, producer: End, reader: End) -> Pair {
        let [source, target] = if self.is_gradient { [reader, producer] } else { [producer, reader] };
        let layouts = source.layout.zip(target.layout).filter(|(source, target)| source != target);
        Pair { producer, reader, layouts: layouts.map(<[LayoutId; 2]>::from) }
    }

    /// Every pair, in the order of their seconds.
    fn pairs(&self) -> impl Iterator<Item = Pair> {
        let row =
            move |&producer: &End| self.readers.distinct.iter().map(move |&reader| self.between(producer, reader));
        self.producers.distinct.iter().flat_map(row)
    }

    /// Each pair's cost, at a price for each of its seconds and one for each second of its traffic.
    fn costs(&self, pool: &Pool, pricer: &Pricer<'_>, price: f64, traffic_prices: [f64; FABRICS]) -> Vec<f64> {
        // A price of 0 must not lift a ban.
        let cost = |&seconds: &f64| if seconds.is_finite() { price * seconds } else { f64::INFINITY };
        let mut costs: Vec<f64> = self.seconds.iter().map(cost).collect();
        if traffic_prices != [0.0; FABRICS] {
            let of_pair = |(pair, seconds): (Pair, &f64)| {
                if seconds.is_finite() { pair.traffic(pool, pricer) } else { [0.0; FABRICS] }
            };
            let traffic = self.traffic.get_or_init(|| self.pairs().zip(&self.seconds).map(of_pair).collect());
            for (cost, traffic) in costs.iter_mut().zip(traffic) {
                *cost += traffic.iter().zip(traffic_prices).map(|(seconds, price)| seconds * price).sum::<f64>();
            }
        }
        costs
    }
}

impl Pair {
    /// The seconds of its collectives over each fabric.
    fn traffic(self, pool: &Pool, pricer: &Pricer<'_>) -> [f64; FABRICS] {
        self.layouts.map_or([0.0; FABRICS], |[source, target]| pool.conversion(pricer, source, target).traffic)
    }
}

impl Table {
    /// Those that decide a size.
    pub(crate) fn conversions_of(&self, size: LinkSize) -> &Conversions {
        if size.is_of_the_gradient() { &self.gradient } else { &self.value }
    }

    pub(crate) fn allows(&self, from: OptionId, to: OptionId) -> bool {
        (self.value.seconds(from, to) + self.gradient.seconds(from, to)).is_finite()
    }

    /// Whether the producer's option decides which options the reader can have at all, and not only what they cost.
    pub(crate) fn forbids_by_producer(&self) -> bool {
        let options = |ends: &Ends| (0..ends.of_options.len()).map(OptionId::new);
        let depends =
            |to| options(&self.value.producers).any(|from| self.allows(from, to) != self.allows(UNDECIDED, to));
        options(&self.value.readers).any(depends)
    }
}

impl Space<'_> {
    /// The layouts that a link converts between.
    pub(crate) fn pool_of(&self, table: &Table) -> &Pool {
        &self.pools[self.domains[table.key.to].pools[table.key.port]]
    }

    /// Adds what a link takes under one pair of options. The seconds are infinite if the pair is forbidden.
    pub(crate) fn add_link(&self, usage: &mut Usage, link: &Link, mode: Recompute, from: OptionId, to: OptionId) {
        let table = &self.tables[link.table];
        if !table.allows(from, to) {
            usage.forward = f64::INFINITY;
            return;
        }
        let value = table.value.pair(from, to);
        let repeats = f64::from(link.repeats[mode as usize] + u8::from(value.reader.regathers));
        let seconds = table.value.seconds(from, to);
        usage.forward += seconds;
        usage.backward += repeats * seconds + table.gradient.seconds(from, to);
        if self.overlaps() {
            let pool = self.pool_of(table);
            usage.add_main_traffic(value.traffic(pool, &self.pricer), 1.0 + repeats);
            usage.add_main_traffic(table.gradient.pair(from, to).traffic(pool, &self.pricer), 1.0);
        }
    }

    /// What a link's seconds cost at these prices.
    pub fn link_costs(&self, link: &Link, mode: Recompute, prices: &Usage) -> LinkCosts<'_> {
        let table = &self.tables[link.table];
        let pool = self.pool_of(table);
        let value_costs = |repeats: u8| {
            let repeats = f64::from(repeats);
            let traffic_prices = prices.main_traffic.map(|price| (1.0 + repeats) * price);
            table.value.costs(pool, &self.pricer, prices.forward + repeats * prices.backward, traffic_prices)
        };
        let repeats = link.repeats[mode as usize];
        let mut value = value_costs(repeats);
        if table.value.readers.distinct.iter().any(|reader| reader.regathers) {
            for ((cost, regathered), pair) in value.iter_mut().zip(value_costs(repeats + 1)).zip(table.value.pairs()) {
                if pair.reader.regathers {
                    *cost = regathered;
                }
            }
        }
        let gradient = table.gradient.costs(pool, &self.pricer, prices.backward, prices.main_traffic);
        LinkCosts { space: self, table, value, gradient }
    }
}

impl LinkCosts<'_> {
    /// Adds a price for each byte of one of the link's buffers.
    pub fn charge(&mut self, size: LinkSize, price: f64) {
        let costs = if size.is_of_the_gradient() { &mut self.gradient } else { &mut self.value };
        let pairs = self.table.conversions_of(size).pairs();
        for (cost, pair) in costs.iter_mut().zip(pairs).filter(|(cost, _)| cost.is_finite()) {
            *cost += price * self.space.pair_bytes(self.table, pair, size) as f64;
        }
    }

    /// The cost of each pair of some options, with a row for each of the producer's.
    pub fn table(&self, producers: &[OptionId], readers: &[OptionId]) -> Arc<[f64]> {
        let Table { value, gradient, .. } = self.table;
        let column = |&to: &OptionId| [value.readers.position(to), gradient.readers.position(to)];
        let columns: Vec<[usize; 2]> = readers.iter().map(column).collect();
        let mut table: Arc<[f64]> = std::iter::repeat_n(0.0, producers.len() * readers.len()).collect();
        let rows = Arc::make_mut(&mut table).chunks_exact_mut(readers.len().max(1));
        for (row, &from) in rows.zip(producers) {
            let of_the_value = value.row(&self.value, from);
            let of_the_gradient = gradient.row(&self.gradient, from);
            for (cost, &[value_column, gradient_column]) in row.iter_mut().zip(&columns) {
                *cost = of_the_value[value_column] + of_the_gradient[gradient_column];
            }
        }
        table
    }
}
