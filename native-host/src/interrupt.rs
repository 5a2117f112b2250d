//! Lets Ctrl-C stop a reply and keep the conversation. At any other time it ends the program, as usual.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;

use lanecast::{Code, Error, Result};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

pub struct Interrupt {
    /// Whether the next Ctrl-C ends the program. Each one sets it.
    is_fatal: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn listen() -> Result<Self> {
        let is_fatal = Arc::new(AtomicBool::new(true));
        flag::register_conditional_default(SIGINT, is_fatal.clone())
            .and_then(|_| flag::register(SIGINT, is_fatal.clone()))
            .map_err(|cause| Error::new(Code::Io, format!("Ctrl-C cannot be caught: {cause}")))?;
        Ok(Self { is_fatal })
    }

    /// `None` if it was stopped.
    pub async fn stoppable<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.is_fatal.store(false, SeqCst);
        let mut work = pin!(work);
        let poll = poll_fn(|context| match self.is_fatal.load(SeqCst) {
            true => Poll::Ready(None),
            false => work.as_mut().poll(context).map(Some),
        });
        let outcome = poll.await;
        self.is_fatal.store(true, SeqCst);
        outcome
    }
}
