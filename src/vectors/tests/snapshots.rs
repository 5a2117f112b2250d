use std::rc::Rc;

use lanecast_base::{Code, Result};
use lanecast_io::source::Bytes;

use super::*;

fn import(index: &mut Index, data: &[u8], replace: bool) -> Result<()> {
    block_on(index.import(Rc::new(Bytes { name: "the file".into(), data: data.into() }), replace))
}

fn filled(storage: Storage, count: usize, seed: u64) -> (Index, Entries) {
    let entries = Entries::random(&mut Rng::with_seed(seed), count, 2 * count, 5);
    let mut index = open(&MemoryLog::default(), wanted(5, storage, Metric::Cosine));
    block_on(index.add(&items(&entries))).unwrap();
    (index, entries)
}

#[test]
fn an_import_adds_or_replaces() {
    for storage in STORAGES {
        let (mut source, theirs) = filled(storage, 9000, 1);
        let snapshot = exported(&mut source);
        let (mut index, mut all) = filled(storage, 100, 2);
        import(&mut index, &snapshot, false).unwrap();
        all.0.extend(theirs.0);
        assert_finds(&mut index, &all, &[1.0, 2.0, 3.0, 4.0, 5.0], 50);
        import(&mut index, &snapshot, true).unwrap();
        assert!(exported(&mut index) == snapshot);
    }
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused_and_changes_nothing() {
    let snapshot = exported(&mut filled(Storage::Q4, 4, 1).0);
    let (mut index, _) = filled(Storage::Q4, 3, 2);
    let before = exported(&mut index);
    let mut refusal = |data: &[u8]| {
        let error = import(&mut index, data, true).unwrap_err();
        assert!(exported(&mut index) == before);
        error
    };
    assert_eq!(refusal(&[]).code, Code::EmptyFile);
    for length in 1..snapshot.len() {
        assert_eq!(refusal(&snapshot[..length]).code, Code::TruncatedFile, "{length}");
    }
    for bit in 0..8 * snapshot.len() {
        let mut flipped = snapshot.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        let code = refusal(&flipped).code;
        assert!([Code::UnknownFormat, Code::InvalidIndex, Code::TruncatedFile].contains(&code), "{bit}: {code}");
    }
    assert!(refusal(&[&snapshot[..], &[0]].concat()).message.ends_with(&format!("ends after {}", snapshot.len())));
}

/// Gives a file of one block the right checksums again.
fn reseal(file: &mut [u8]) {
    let mut checksum = crc32fast::Hasher::new();
    for part in [0..20, 24..file.len() - 12, file.len() - 8..file.len() - 4] {
        checksum.update(&file[part.clone()]);
        file[part.end..][..4].copy_from_slice(&checksum.clone().finalize().to_le_bytes());
    }
}

#[test]
fn random_damage_behind_right_checksums_is_refused_or_gives_finite_scores() {
    let rng = &mut Rng::with_seed(3);
    for storage in STORAGES {
        let snapshot = exported(&mut filled(storage, 4, 1).0);
        let (mut index, _) = filled(storage, 3, 2);
        let mut accepted = 0;
        for _ in 0..3000 {
            let mut file = snapshot.clone();
            for _ in 0..rng.usize(1..4) {
                file[rng.usize(8..snapshot.len())] = [0, 1, 2, 0x7c, 0x7f, 0xff, rng.u8(..)][rng.usize(..7)];
            }
            reseal(&mut file);
            let before = exported(&mut index);
            if import(&mut index, &file, true).is_err() {
                assert!(exported(&mut index) == before);
                continue;
            }
            accepted += 1;
            let hits = block_on(index.search(&vector(rng, 5), 9, None)).unwrap();
            assert!(hits.len() == index.count() && hits.iter().all(|hit| hit.score.abs() <= 1.0));
        }
        assert!((100..2900).contains(&accepted), "{accepted}");
    }
}

#[test]
fn a_log_that_is_damaged_is_named_and_not_written_to() {
    let log = MemoryLog::default();
    let mut index = open(&log, wanted(1, Storage::F32, Metric::Dot));
    (0..3).for_each(|_| block_on(index.add(&items(&Entries::of([vec![1.0]])))).unwrap());
    let refusal = |damage: fn(&mut BTreeMap<u64, Vec<u8>>)| {
        let log = log.copy();
        damage(&mut log.0.commits.borrow_mut());
        let error = block_on(Index::open(Box::new(log.clone()), wanted(1, Storage::F32, Metric::Dot), None));
        assert_eq!(log.0.bytes_written.get(), 0);
        error.err().unwrap().to_string()
    };
    assert!(refusal(|commits| _ = commits.remove(&9)).ends_with("memory is damaged: its commit 9 is missing"));
    assert!(refusal(|commits| _ = commits.remove(&7)).ends_with("its commit 7 is missing"));
    assert!(refusal(|commits| commits.get_mut(&10).unwrap().truncate(30)).contains("TRUNCATED_FILE"));
    assert!(refusal(|commits| commits.get_mut(&8).unwrap()[38] ^= 1).ends_with("its checksum is wrong"));
    assert!(refusal(|commits| commits.get_mut(&10).unwrap()[8] = 2).contains("has version 2 of the format"));
}
