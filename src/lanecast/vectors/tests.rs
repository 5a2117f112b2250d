//! What the disk and the GPU add to the tests of `lanecast-vectors`. tests/test_vectors.py kills the example.

use std::fs;

use lanecast_base::Code;
use lanecast_testing::uniform;
use serde_json::json;

use super::*;

fn open(path: &Path) -> VectorIndex {
    VectorIndex::open(path, &IndexOptions { dimensions: Some(2), ..Default::default() }).unwrap()
}

fn entry(id: impl ToString) -> [Entry; 1] {
    [Entry { id: id.to_string(), vector: vec![1.0, 2.0], metadata: None }]
}

fn walk(path: &Path) -> Vec<std::path::PathBuf> {
    let inner = fs::read_dir(path).into_iter().flatten().flat_map(|entry| walk(&entry.unwrap().path()));
    inner.chain([path.into()]).collect()
}

#[test]
fn threads_that_create_and_write_one_index_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("new/notes");
    std::thread::scope(|scope| {
        for name in 0..4 {
            scope.spawn(move || {
                let mut index = open(path);
                (0..60).for_each(|round| index.add(&entry(100 * round + name)).unwrap());
                assert_eq!(index.remove([name.to_string()]).unwrap(), 1);
            });
        }
    });
    assert_eq!(open(path).size(), 4 * 59);
    assert!(walk(path).iter().all(|path| !path.to_string_lossy().contains("draft")));
}

#[test]
fn a_writer_that_has_slept_through_compactions_cannot_take_a_freed_number() {
    use lanecast_vectors::Log;
    let folder = tempfile::tempdir().unwrap();
    let mut index = open(folder.path());
    let log = DiskLog::new(folder.path()).unwrap();
    let first = block_on(log.list()).unwrap()[0];
    let mut draft = block_on(log.draft(first)).unwrap().unwrap();
    (0..40).for_each(|id| index.add(&entry(id)).unwrap());
    assert!(block_on(log.open(first + 1)).unwrap().is_none());
    assert!(!block_on(draft.publish(first)).unwrap());
    assert!(block_on(log.draft(first)).unwrap().is_none());
}

#[test]
fn an_index_that_is_created_anew_is_not_taken_for_the_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut old = open(folder.path());
    old.add(&entry("old")).unwrap();
    fs::remove_dir_all(folder.path()).unwrap();
    assert_eq!(old.ids(None).unwrap_err().code, Code::NotFound);
    open(folder.path()).add(&entry("new")).unwrap();
    assert_eq!(old.ids(None).unwrap(), ["new"]);
}

#[cfg(unix)]
#[test]
fn commits_and_exports_keep_their_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let [path, snapshot, link] = ["notes", "snapshot", "link"].map(|name| folder.path().join(name));
    let mut index = open(&path);
    fs::write(&snapshot, "old").unwrap();
    symlink(&snapshot, &link).unwrap();
    let mode = |path: &Path| if path.is_dir() { 0o770 } else { 0o660 };
    let all = || walk(&path).into_iter().chain([snapshot.clone()]);
    all().for_each(|path| fs::set_permissions(&path, fs::Permissions::from_mode(mode(&path))).unwrap());
    (0..40).for_each(|id| index.add(&entry(id)).unwrap());
    index.export(&link).unwrap();
    all().for_each(|path| assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, mode(&path), "{path:?}"));
    assert!(link.is_symlink());
    let mut other = open(&folder.path().join("other"));
    other.import(&snapshot, false).unwrap();
    assert_eq!(other.size(), 40);
}

#[test]
fn the_stored_index_and_the_snapshot_of_version_1_give_their_hits() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/vectors");
    let want: Value = serde_json::from_slice(&fs::read(fixtures.join("hits.json")).unwrap()).unwrap();
    let query: Vec<f32> = serde_json::from_value(want["query"].clone()).unwrap();
    for name in ["f32", "q8", "q4"] {
        let mut stored = VectorIndex::open(fixtures.join(name), &IndexOptions::default()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (storage, metric) = (Some(stored.storage()), Some(stored.metric()));
        let options = IndexOptions { dimensions: Some(stored.dimensions()), storage, metric, backend: Backend::Cpu };
        let mut imported = VectorIndex::open(&folder, &options).unwrap();
        imported.import(fixtures.join(format!("{name}.snapshot")), false).unwrap();
        for index in [&mut stored, &mut imported] {
            let hits = index.search(&query, 10, None).unwrap();
            assert_eq!(hits.len(), want[name].as_array().unwrap().len());
            for (hit, want) in hits.into_iter().zip(want[name].as_array().unwrap()) {
                assert_eq!((&json!(hit.id), hit.metadata.as_ref()), (&want["id"], want.get("metadata")));
                assert!((hit.score / want["score"].as_f64().unwrap() - 1.0).abs() < 1e-12);
            }
        }
    }
}

#[test]
fn numbers_in_metadata_come_back_as_they_were() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let metadata = Some(json!(Vec::from_iter((0..1000).map(|_| rng.f64()))));
    let folder = tempfile::tempdir().unwrap();
    let mut index = open(folder.path());
    index.add(&[Entry { id: "a".into(), vector: vec![1.0, 0.0], metadata: metadata.clone() }]).unwrap();
    assert!(index.search(&[1.0, 0.0], 1, None).unwrap()[0].metadata == metadata);
}

#[test]
fn hits_on_the_gpu_are_those_on_the_cpu() {
    let backend = block_on(lanecast_backend::adapters(&lanecast_base::Reporter::new(|_| {})))[0].backend;
    assert_ne!(backend, Backend::Cpu);
    let rng = &mut fastrand::Rng::with_seed(1);
    for (storage, dimensions) in [(Storage::F32, 7), (Storage::F32, 384), (Storage::Q8, 100), (Storage::Q4, 384)] {
        let mut vector = || Vec::from_iter((0..dimensions).map(|_| uniform(rng)));
        let folder = tempfile::tempdir().unwrap();
        let options = IndexOptions { dimensions: Some(dimensions), storage: Some(storage), ..Default::default() };
        let [mut gpu, mut cpu] = [backend, Backend::Cpu]
            .map(|backend| VectorIndex::open(&folder, &IndexOptions { backend, ..options }).unwrap());
        for count in [1100, 5] {
            let entries = (0..count).map(|id| Entry { id: id.to_string(), vector: vector(), metadata: None });
            cpu.add(&Vec::from_iter(entries)).unwrap();
            for query in [vector(), vector(), vector()] {
                assert_eq!(gpu.search(&query, 10, None).unwrap(), cpu.search(&query, 10, None).unwrap());
            }
        }
    }
}
