//! The id and the metadata of each row, and the row of each id.
//!
//! A `String` for each would take more memory than a fifth of a quantized vector does, so a few rows share one.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use hashbrown::HashTable;

const GROUP: usize = 32;

/// Each row's id and then its metadata.
#[derive(Default)]
struct Group {
    text: String,
    ends: [u32; GROUP],
    id_lengths: [u16; GROUP],
}

impl Group {
    fn range(&self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.ends[before] as usize)..self.ends[index] as usize
    }

    fn set(&mut self, index: usize, id: &str, metadata: &str) {
        let old = self.range(index);
        let label = [id, metadata].concat();
        self.text.replace_range(old.clone(), &label);
        self.id_lengths[index] = id.len() as u16;
        for end in &mut self.ends[index..] {
            *end = *end - old.len() as u32 + label.len() as u32;
        }
        if self.id_lengths[GROUP - 1] > 0 {
            self.text.shrink_to_fit();
        }
    }
}

fn label(groups: &[Group], row: usize) -> (&str, &str) {
    let group = &groups[row / GROUP];
    group.text[group.range(row % GROUP)].split_at(group.id_lengths[row % GROUP].into())
}

#[derive(Default)]
pub struct Labels {
    groups: Vec<Group>,
    rows: HashTable<u32>,
    hasher: RandomState,
    /// Of all ids and metadata.
    pub bytes: u64,
}

impl Labels {
    pub fn count(&self) -> usize {
        self.rows.len()
    }

    /// The id and the metadata.
    pub fn get(&self, row: usize) -> (&str, &str) {
        label(&self.groups, row)
    }

    pub fn find(&self, id: &str) -> Option<usize> {
        self.rows.find(self.hasher.hash_one(id), |&row| self.get(row as usize).0 == id).map(|&row| row as usize)
    }

    fn set(&mut self, row: usize, id: &str, metadata: &str) {
        let group = &mut self.groups[row / GROUP];
        self.bytes -= group.text.len() as u64;
        group.set(row % GROUP, id, metadata);
        self.bytes += group.text.len() as u64;
    }

    /// `row` is the id's own, or for a new id the one after the last.
    pub fn put(&mut self, row: usize, id: &str, metadata: &str) {
        if row == self.groups.len() * GROUP {
            self.groups.push(Group::default());
        }
        self.set(row, id, metadata);
        if row == self.count() {
            self.list(row);
        }
    }

    fn list(&mut self, row: usize) {
        let hash = |&row: &u32| self.hasher.hash_one(label(&self.groups, row as usize).0);
        self.rows.insert_unique(hash(&(row as u32)), row as u32, hash);
    }

    fn unlist(&mut self, row: usize) {
        let hash = self.hasher.hash_one(self.get(row).0);
        if let Ok(entry) = self.rows.find_entry(hash, |&other| other as usize == row) {
            entry.remove();
        }
    }

    /// The last row takes its place.
    pub fn swap_remove(&mut self, row: usize) {
        let last = self.count() - 1;
        self.unlist(row);
        if row < last {
            self.unlist(last);
            let (id, metadata) = self.get(last);
            let [id, metadata] = [id, metadata].map(String::from);
            self.set(row, &id, &metadata);
            self.list(row);
        }
        self.set(last, "", "");
        self.groups.truncate(last.div_ceil(GROUP));
    }
}
