//! What a load tells its caller on the way.

use std::rc::Rc;

#[derive(Clone, Debug, serde::Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Report {
    /// Bytes of weights that have reached the backend.
    Progress { loaded: u64, total: u64 },
    /// A choice made on the caller's behalf.
    Note { message: String },
    /// For those who ask for more.
    Detail { message: String },
    /// The load goes on, but not as well as it might.
    Warning { message: String },
}

#[derive(Clone)]
pub struct Reporter(Rc<dyn Fn(Report)>);

impl Reporter {
    pub fn new(listener: impl Fn(Report) + 'static) -> Self {
        Self(Rc::new(listener))
    }

    pub(crate) fn progress(&self, loaded: u64, total: u64) {
        self.0(Report::Progress { loaded, total });
    }

    pub(crate) fn note(&self, message: String) {
        self.0(Report::Note { message });
    }

    pub(crate) fn detail(&self, message: String) {
        self.0(Report::Detail { message });
    }

    pub(crate) fn warn(&self, message: String) {
        self.0(Report::Warning { message });
    }
}
