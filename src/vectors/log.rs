//! What a platform provides to store an index: numbered files, the *commits*, which never change.
//!
//! Writers take no lock, so a killed one leaves none behind. As in Delta Lake, each writes a draft and then tries to
//! give it the next number, and only one can. A snapshot among the commits makes all earlier ones needless. Those are
//! removed from the lowest up, so while a commit exists, the number after it is either in use or has never been.

use std::rc::Rc;

use async_trait::async_trait;
use lanecast_base::Result;
use lanecast_io::source::File;

use crate::Sink;

#[async_trait(?Send)]
pub trait Log {
    /// The name to use in messages.
    fn name(&self) -> &str;

    /// The numbers of the commits, in any order.
    async fn list(&self) -> Result<Vec<u64>>;

    /// Stores the first commit, unless another process has. Its number is the time in microseconds, so that an index
    /// that is deleted and created anew is not taken for the old one.
    async fn create(&self, snapshot: &[u8]) -> Result<()>;

    /// `None` if there is no such commit.
    async fn open(&self, number: u64) -> Result<Option<Rc<dyn File>>>;

    /// Starts a commit with the permissions of that one. It may give `None` if that one is no longer the last.
    async fn draft(&self, after: u64) -> Result<Option<Box<dyn Draft>>>;

    /// Once this succeeds, no draft can be published after that commit.
    async fn remove(&self, number: u64) -> Result<()>;
}

#[async_trait(?Send)]
pub trait Draft: Sink {
    /// In one step that is synced, it becomes the commit after that one. `false` if that one is no longer the last.
    /// It may then be published after a later one, unless a snapshot has been committed meanwhile.
    async fn publish(&mut self, after: u64) -> Result<bool>;

    /// Removes it, unless it has been published.
    async fn close(self: Box<Self>);
}
