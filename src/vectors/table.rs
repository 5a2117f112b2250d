//! The entries in memory. Their vectors are in pages, so adding one never moves the others.

use std::rc::Rc;

use lanecast_base::Result;
use lanecast_simd::Isa;

use crate::Settings;
use crate::format::{Kind, PUT_BYTES, Put, Record, Sink, Writer};
use crate::kernel::{Packed, ROWS};
use crate::labels::Labels;
use crate::vector::Factors;

#[derive(Clone)]
pub struct Page {
    pub packed: Packed,
    /// Of the rows that are in use.
    pub factors: Vec<Factors>,
}

pub struct Table {
    pub settings: Settings,
    pub isa: Isa,
    /// All but the last are full. The GPU's copies have weak references, which `Rc::make_mut` ends at any change.
    pub pages: Vec<Rc<Page>>,
    pub labels: Labels,
}

impl Table {
    pub fn new(settings: Settings, isa: Isa) -> Self {
        Self { settings, isa, pages: Vec::new(), labels: Labels::default() }
    }

    pub fn count(&self) -> usize {
        self.labels.count()
    }

    /// About the size of its snapshot.
    pub fn bytes(&self) -> u64 {
        self.count() as u64 * (self.settings.row_bytes() + PUT_BYTES) as u64 + self.labels.bytes
    }

    pub fn vector(&self, row: usize) -> (Factors, Vec<u8>) {
        let page = &self.pages[row / ROWS];
        (page.factors[row % ROWS], page.packed.read(row % ROWS))
    }

    fn set_vector(&mut self, row: usize, factors: Factors, codes: &[u8]) {
        let page = Rc::make_mut(&mut self.pages[row / ROWS]);
        page.packed.write(row % ROWS, codes);
        match page.factors.get_mut(row % ROWS) {
            Some(old) => *old = factors,
            None => page.factors.push(factors),
        }
    }

    pub fn apply(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Put(put, factors) => {
                let row = self.labels.find(put.id).unwrap_or(self.count());
                if row == self.pages.len() * ROWS {
                    let packed = Packed::new(self.settings, self.isa)?;
                    self.pages.push(Rc::new(Page { packed, factors: Vec::with_capacity(ROWS) }));
                }
                self.set_vector(row, factors, put.codes);
                self.labels.put(row, put.id, put.metadata);
            }
            Record::Remove(id) => self.labels.find(id).into_iter().for_each(|row| self.swap_remove(row)),
        }
        Ok(())
    }

    fn swap_remove(&mut self, row: usize) {
        let last = self.count() - 1;
        let (factors, codes) = self.vector(last);
        self.set_vector(row, factors, &codes);
        Rc::make_mut(&mut self.pages[last / ROWS]).factors.pop();
        self.pages.truncate(last.div_ceil(ROWS));
        self.labels.swap_remove(row);
    }

    pub async fn write_snapshot(&self, sink: &mut dyn Sink) -> Result<()> {
        let mut writer = Writer::new(sink, self.settings, Kind::Snapshot);
        for row in 0..self.count() {
            let (id, metadata) = self.labels.get(row);
            let (factors, codes) = self.vector(row);
            writer.put(Put { id, metadata, scale: factors.scale, codes: &codes }).await?;
        }
        writer.finish().await
    }
}
