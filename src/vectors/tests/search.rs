use lanecast_base::Code;
use lanecast_simd::Isa;
use serde_json::json;

use super::*;

#[test]
fn hits_are_those_of_brute_force_through_adds_replacements_and_removals() {
    let rng = &mut Rng::with_seed(1);
    for isa in Isa::all() {
        for (storage, metric) in STORAGES.into_iter().flat_map(|storage| METRICS.map(|metric| (storage, metric))) {
            let dimensions = [7, 32, 33, 100][rng.usize(..4)];
            let log = MemoryLog::default();
            let mut index = open(&log, wanted(dimensions, storage, metric));
            index.parts().0.isa = isa;
            let mut all = Entries::default();
            for (added, removed) in [(1, 0), (1500, 40), (300, 900), (40, 3000), (3, 0)] {
                let batch = Entries::random(rng, added, 1400, dimensions);
                block_on(index.add(&items(&batch))).unwrap();
                all.0.extend(batch.0);
                assert_finds(&mut index, &all, &vector(rng, dimensions), 10);
                let ids: Vec<_> = (0..removed).map(|_| rng.usize(..1400).to_string()).collect();
                let known = ids.iter().filter_map(|id| all.0.remove(id)).count();
                assert_eq!(block_on(index.remove(ids)).unwrap(), known);
                assert_finds(&mut index, &all, &vector(rng, dimensions), [0, 1, 5000][rng.usize(..3)]);
            }
            assert_finds(&mut open(&log, Wanted::default()), &all, &vector(rng, dimensions), 5000);
        }
    }
}

/// The kernels' products alone would put these in the wrong order.
#[test]
fn vectors_that_barely_differ_are_told_apart() {
    let rng = &mut Rng::with_seed(2);
    for (storage, metric) in STORAGES.into_iter().flat_map(|storage| METRICS.map(|metric| (storage, metric))) {
        let centre = vector(rng, 64);
        let spread = if storage == Storage::F32 { 1e-4 } else { 1e-2 };
        let mut near = || centre.iter().map(|value| 1000.0 * (value + spread * rng.f32())).collect::<Vec<_>>();
        let entries = Entries::of((0..600).map(|_| near()));
        let mut index = open(&MemoryLog::default(), wanted(64, storage, metric));
        block_on(index.add(&items(&entries))).unwrap();
        (0..5).for_each(|_| assert_finds(&mut index, &entries, &near(), 3));
    }
}

#[test]
fn any_finite_size_keeps_its_direction_and_its_length() {
    let rng = &mut Rng::with_seed(3);
    for storage in STORAGES {
        for size in [1e-40, 1e-20, 1e-6, 1e5, 1e20, f32::MAX] {
            let entries = Entries::of((0..20).map(|_| vector(rng, 40).iter().map(|value| value * size).collect()));
            let query = &entries.0["7"].0;
            let square: f64 = query.iter().map(|&value| f64::from(value).powi(2)).sum();
            for (metric, want) in METRICS.into_iter().zip([1.0, square, 0.0]) {
                let mut index = open(&MemoryLog::default(), wanted(40, storage, metric));
                block_on(index.add(&items(&entries))).unwrap();
                let best = &block_on(index.search(query, 1, None)).unwrap()[0];
                let bound = if metric == Metric::Euclidean { 0.1 * square.sqrt() } else { 0.005 * want };
                assert!(best.id == "7" && (best.score - want).abs() < bound, "{storage:?} {metric:?} {size}: {best:?}");
            }
        }
    }
}

#[test]
fn equal_scores_go_by_id_and_zero_is_a_vector_unless_it_needs_an_angle() {
    let entries = Entries::of((0..30).map(|at| vec![(at % 2) as f32, 0.0]));
    for (storage, metric) in [(Storage::Q4, Metric::Dot), (Storage::F32, Metric::Euclidean)] {
        let mut index = open(&MemoryLog::default(), wanted(2, storage, metric));
        block_on(index.add(&items(&entries))).unwrap();
        [[0.0, 0.0], [-1.0, 2.0], [1.0, 0.0]].iter().for_each(|query| assert_finds(&mut index, &entries, query, 4));
    }
    let mut index = open(&MemoryLog::default(), wanted(2, Storage::Q8, Metric::Cosine));
    assert!(block_on(index.add(&items(&entries))).unwrap_err().message.starts_with("entry 0: the vector is all zeros"));
    assert_eq!(block_on(index.search(&[0.0, 0.0], 1, None)).unwrap_err().code, Code::InvalidArgument);
}

fn with_metadata() -> Index {
    let metadata = [
        r#"{"year": 2019, "tags": ["a", "b"], "big": 9007199254740993}"#,
        r#"{"year": 2021.0, "tags": [], "draft": true, "big": 9007199254740992}"#,
        r#"{"year": "2021", "tags": "a", "draft": null}"#,
        "[2021]",
        "",
    ];
    let entry = |(at, json): (usize, &str)| (at.to_string(), (vec![1.0, at as f32], json.to_owned()));
    let mut index = open(&MemoryLog::default(), wanted(2, Storage::F32, Metric::Cosine));
    block_on(index.add(&Vec::from_iter(metadata.into_iter().enumerate().map(entry)))).unwrap();
    index
}

#[test]
fn a_filter_chooses_before_the_best_are_counted() {
    let mut index = with_metadata();
    for (filter, want) in [
        (json!({}), "01234"),
        (json!({ "year": 2021 }), "1"),
        (json!({ "year": { "$ne": 2021 } }), "0234"),
        (json!({ "year": { "$gt": 2019 } }), "1"),
        (json!({ "year": { "$gte": 2019, "$lt": 2021 } }), "0"),
        (json!({ "year": { "$lte": 2021 } }), "01"),
        (json!({ "year": { "$gt": "2020" } }), "2"),
        (json!({ "tags": "a" }), "02"),
        (json!({ "tags": { "$in": ["b", "c"] } }), "0"),
        (json!({ "tags": { "$in": [] } }), ""),
        (json!({ "tags": { "$nin": ["b"] } }), "1234"),
        (json!({ "draft": null }), "2"),
        (json!({ "draft": { "$exists": true } }), "12"),
        (json!({ "draft": { "$exists": false } }), "034"),
        (json!({ "big": 9007199254740993u64 }), "0"),
        (json!({ "tags": "a", "year": 2019 }), "0"),
        (json!({ "$or": [{ "draft": true }, { "$and": [{ "tags": "a" }, { "$not": { "tags": "b" } }] }] }), "12"),
        (json!({ "$or": [] }), ""),
    ] {
        let filter = filter.to_string();
        assert_eq!(block_on(index.ids(Some(&filter))).unwrap().concat(), want, "{filter}");
        let best = block_on(index.search(&[1.0, 0.0], 1, Some(&filter))).unwrap();
        assert_eq!(best.first().map(|hit| &hit.id[..]), want.get(..1), "{filter}");
    }
}

#[test]
fn a_filter_that_means_nothing_is_refused() {
    let mut index = with_metadata();
    for (filter, cause) in [
        ("null", "null is not an object"),
        (r#"{"$nor": []}"#, "$nor is not a field"),
        (r#"{"$or": {}}"#, "$or takes an array"),
        (r#"{"year": {}}"#, "year: its condition is empty"),
        (r#"{"year": {"gt": 1}}"#, "year: gt is not $eq"),
        (r#"{"year": [1, 2]}"#, "see $in"),
        (r#"{"year": {"$gt": null}}"#, "$gt takes a number or a string"),
        (r#"{"year": {"$exists": 1}}"#, "$exists takes true or false"),
        (&r#"{"$not":"#.repeat(10_000), "recursion limit"),
    ] {
        let error = block_on(index.search(&[1.0, 0.0], 1, Some(filter))).unwrap_err();
        assert!(error.code == Code::InvalidArgument && error.message.contains(cause), "{error}");
    }
}

#[test]
fn one_bad_entry_stores_none() {
    let log = MemoryLog::default();
    let mut index = open(&log, wanted(2, Storage::Q8, Metric::Dot));
    let long = format!("{:?}", "a".repeat(1 << 20));
    for (id, vector, metadata, cause) in [
        ("a", &[1.0][..], "", "has 1 numbers, and the index 2"),
        ("a", &[1.0, f32::NAN], "", "number 1 of the vector is NaN"),
        ("a", &[f32::NEG_INFINITY, 1.0], "", "number 0 of the vector is -inf"),
        ("", &[1.0, 1.0], "", "1 to 1024 bytes, not 0"),
        (&long[..1025], &[1.0, 1.0], "", "1 to 1024 bytes, not 1025"),
        ("a", &[1.0, 1.0], &long, "the limit is 1048576"),
        ("a", &[1.0, 1.0], "{", "not valid JSON"),
    ] {
        let mut batch = Vec::from_iter(Entries::of(vec![vec![1.0, 2.0]; 5000]).0);
        batch.push((id.into(), (vector.into(), metadata.into())));
        let error = block_on(index.add(&batch)).unwrap_err();
        assert!(error.message.starts_with("entry 5000: ") && error.message.contains(cause), "{error}");
        assert_eq!((error.code, index.count(), log.sizes().len()), (Code::InvalidArgument, 0, 1));
    }
}

#[test]
fn the_largest_entries_come_back_whole() {
    let rng = &mut Rng::with_seed(4);
    let metadata = format!("{:?}", "a".repeat((1 << 20) - 2));
    let entry = |letter: &str| (letter.repeat(1024), (vector(rng, 16_384), metadata.clone()));
    let entries = Entries(["a", "b", "c"].map(entry).into());
    let log = MemoryLog::default();
    block_on(open(&log, wanted(16_384, Storage::F32, Metric::Dot)).add(&items(&entries))).unwrap();
    assert_finds(&mut open(&log, Wanted::default()), &entries, &vector(rng, 16_384), 3);
}
