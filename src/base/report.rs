//! What a load tells its caller on the way.

use std::cell::Cell;
use std::rc::Rc;

/// What a load tells its caller on the way.
#[derive(Clone, Debug, serde::Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Report {
    /// How far the load has come. A remote model counts its files as they arrive, and a local one its weights as they
    /// reach the backend.
    Progress {
        /// The bytes so far. They equal `total` only at the end.
        loaded: u64,
        /// The bytes of all of it. It grows when another remote file is found.
        total: u64,
        /// The bytes that have come over the network, and not from the cache.
        downloaded: u64,
    },
    /// A choice made on the caller's behalf.
    Note {
        /// What was chosen.
        message: String,
    },
    /// For those who ask for more.
    Detail {
        /// What was done.
        message: String,
    },
    /// The load goes on, but not as well as it might.
    Warning {
        /// What is amiss.
        message: String,
    },
}

/// Remote files count from this many bytes on. Configs come first, and would show as a load that is all but done.
const LEAST_COUNTED: u64 = 8 << 20;

#[derive(Clone)]
pub struct Reporter {
    listener: Rc<dyn Fn(Report)>,
    files: Rc<RemoteBytes>,
}

/// Of all the remote files of a load.
#[derive(Default)]
struct RemoteBytes {
    loaded: Cell<u64>,
    total: Cell<u64>,
    downloaded: Cell<u64>,
}

impl Reporter {
    pub fn new(listener: impl Fn(Report) + 'static) -> Self {
        Self { listener: Rc::new(listener), files: Rc::default() }
    }

    /// For another load, with the same listener.
    pub fn afresh(&self) -> Self {
        Self { listener: self.listener.clone(), files: Rc::default() }
    }

    /// For loads that follow each other, of about these sizes. Their progress shows as one.
    pub fn parts<const N: usize>(&self, sizes: [u64; N]) -> [Self; N] {
        std::array::from_fn(|index| {
            let whole = self.clone();
            let before = sizes[..index].iter().sum::<u64>();
            let all = sizes.iter().sum();
            let is_done = Cell::new(false);
            Self::new(move |report| match report {
                Report::Progress { .. } if is_done.get() => {}
                Report::Progress { loaded, total, .. } => {
                    is_done.set(loaded == total);
                    let share = (u128::from(sizes[index]) * u128::from(loaded)).checked_div(total.into());
                    whole.progress(before + share.map_or(sizes[index], |share| share as u64), all);
                }
                report => (whole.listener)(report),
            })
        })
    }

    /// How far the weights have come. It is not told where remote files are counted.
    pub fn progress(&self, loaded: u64, total: u64) {
        if self.files.total.get() < LEAST_COUNTED {
            (self.listener)(Report::Progress { loaded, total, downloaded: self.files.downloaded.get().min(loaded) });
        }
    }

    /// One more remote file is being read.
    pub fn found_file(&self, size: u64) {
        self.files.total.update(|total| total.saturating_add(size));
    }

    /// More of such a file is there. The last byte waits for `finish`.
    pub fn received(&self, bytes: u64, is_downloaded: bool) {
        let RemoteBytes { loaded, total, downloaded } = &*self.files;
        if loaded.get() < total.get() {
            let counted = bytes.min(total.get() - 1 - loaded.get());
            downloaded.update(|so_far| so_far + counted * u64::from(is_downloaded));
            self.reach(loaded.get() + counted);
        }
    }

    /// The load needs no more of its remote files.
    pub fn finish(&self) {
        if self.files.loaded.get() < self.files.total.get() {
            self.reach(self.files.total.get());
        }
    }

    fn reach(&self, loaded: u64) {
        self.files.loaded.set(loaded);
        let total = self.files.total.get();
        if total >= LEAST_COUNTED {
            (self.listener)(Report::Progress { loaded, total, downloaded: self.files.downloaded.get() });
        }
    }

    pub fn note(&self, message: String) {
        (self.listener)(Report::Note { message });
    }

    pub fn detail(&self, message: String) {
        (self.listener)(Report::Detail { message });
    }

    pub fn warn(&self, message: String) {
        (self.listener)(Report::Warning { message });
    }
}
