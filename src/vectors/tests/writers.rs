use std::cell::RefCell;
use std::task::{Context, Waker};

use futures::FutureExt;
use lanecast_base::Code;

use super::*;

const PAIRS: Wanted = Wanted { dimensions: Some(2), storage: None, metric: Some(Metric::Dot) };

fn one(id: impl ToString, value: usize) -> impl Items {
    vec![(id.to_string(), (vec![value as f32, 0.0], String::new()))]
}

/// Of each id, the value that `one` gave it.
async fn values(index: &mut Index) -> BTreeMap<String, usize> {
    let hits = index.search(&[1.0, 0.0], usize::MAX, None).await.unwrap();
    hits.into_iter().map(|hit| (hit.id, hit.score as usize)).collect()
}

/// A step that fails once is a full disk. If all later ones fail too, it is a kill.
#[test]
fn a_change_is_whole_or_absent_whichever_step_fails() {
    let start = MemoryLog::default();
    let mut index = open(&start, PAIRS);
    // The next change is followed by a compaction.
    (0..30).for_each(|id| block_on(index.add(&one(id, id))).unwrap());
    let old = block_on(values(&mut index));
    let mut new = old.clone();
    new.extend([("0".into(), 100), ("1".into(), 101)]);
    for failures in [1, 1 << 20] {
        for step in 0.. {
            let log = start.copy();
            let mut index = open(&log, PAIRS);
            let first = log.0.steps.get() + step;
            log.0.failing_steps.replace(first..first + failures);
            let outcome = block_on(index.add(&items(&Entries::of([vec![100.0, 0.0], vec![101.0, 0.0]]))));
            if log.0.steps.get() <= first {
                assert_eq!(log.sizes().len(), 1);
                break;
            }
            log.0.failing_steps.take();
            let mut found = block_on(values(&mut open(&log, PAIRS)));
            assert!(found == new || (outcome.is_err() && found == old), "step {step}");
            block_on(index.add(&one("later", 5))).unwrap();
            found.insert("later".into(), 5);
            assert_eq!(block_on(values(&mut index)), found, "step {step}");
            assert_eq!(block_on(values(&mut open(&log, PAIRS))), found, "step {step}");
        }
    }
}

/// Each writer counts up in an entry of its own, and adds and removes others. Some stall for many compactions.
#[test]
fn writers_in_any_order_lose_nothing_and_see_all_that_has_resolved() {
    const ROUNDS: usize = 40;
    for seed in 0..60 {
        let log = &MemoryLog::default();
        let resolved = &RefCell::new(BTreeMap::new());
        let writer = |name: usize| async move {
            let mut index = Index::open(Box::new(log.clone()), PAIRS, None).await.unwrap();
            for round in 0..ROUNDS {
                index.add(&one(name, round)).await.unwrap();
                resolved.borrow_mut().insert(name.to_string(), round);
                index.add(&one(format!("{name}.{round}"), 1)).await.unwrap();
                if round % 2 == 1 {
                    assert_eq!(index.remove(vec![format!("{name}.{}", round - 1)]).await.unwrap(), 1);
                }
                let least = resolved.borrow().clone();
                let seen = values(&mut index).await;
                assert!(least.iter().all(|(id, round)| seen[id] >= *round), "seed {seed}");
            }
        };
        let mut writers: Vec<_> = (0..3).map(|name| writer(name).boxed_local()).collect();
        let rng = &mut Rng::with_seed(seed);
        let context = &mut Context::from_waker(Waker::noop());
        while !writers.is_empty() {
            let chosen = rng.usize(..writers.len());
            let steps = if rng.usize(..100) == 0 { 600 } else { rng.usize(1..4) };
            if (0..steps).any(|_| writers[chosen].poll_unpin(context).is_ready()) {
                drop(writers.remove(chosen));
            }
        }
        let mut want = resolved.take();
        want.extend((0..3).flat_map(|name| (1..ROUNDS).step_by(2).map(move |round| (format!("{name}.{round}"), 1))));
        assert_eq!(block_on(values(&mut open(log, PAIRS))), want, "seed {seed}");
        assert!(log.sizes().len() < 70, "seed {seed}");
    }
}

#[test]
fn the_bytes_that_an_add_costs_do_not_grow_with_the_index() {
    const BYTES: usize = 4096;
    let rng = &mut Rng::with_seed(1);
    for room in [None, Some(100 * BYTES)] {
        let log = MemoryLog::default();
        log.0.room.set(room);
        let mut index = open(&log, wanted(BYTES / 4, Storage::F32, Metric::Dot));
        for count in 1..=3000 {
            block_on(index.add(&vec![(count.to_string(), (vector(rng, BYTES / 4), String::new()))])).unwrap();
            assert!(log.0.bytes_written.get() < count * 20 * BYTES);
            assert!(log.0.bytes_read.get() < count * 2 * BYTES);
        }
        assert_eq!(log.sizes().len() < 250, room.is_none());
        block_on(index.remove((2..=3000).map(|id| id.to_string()).collect())).unwrap();
        assert_eq!(open(&log, Wanted::default()).count(), 1);
        assert!(room.is_some() || log.sizes().iter().sum::<usize>() < 2 * BYTES);
    }
}

#[test]
fn what_is_asked_for_must_be_what_is_stored() {
    let log = MemoryLog::default();
    let refusal = |wanted| block_on(Index::open(Box::new(log.clone()), wanted, None)).err().unwrap();
    assert_eq!(refusal(Wanted::default()).code, Code::NotFound);
    for dimensions in [0, 16_385] {
        assert!(refusal(wanted(dimensions, Storage::F32, Metric::Dot)).message.contains("from 1 to 16384"));
    }
    let mut index = open(&log, PAIRS);
    let want = "has dimensions 2, storage f32 and metric dot, not dimensions 2, storage q4 and metric dot";
    assert!(refusal(Wanted { storage: Some(Storage::Q4), ..Wanted::default() }).message.ends_with(want));
    log.0.commits.take();
    assert_eq!(block_on(index.add(&one("a", 1))).unwrap_err().message, "the index memory has been deleted");
}
