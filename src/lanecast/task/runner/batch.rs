//! Keeps the slots that are at work in step, so that they share each pass over the weights.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use futures::channel::oneshot;

/// A barrier whose members come and go.
#[derive(Default)]
pub struct Batch {
    members: Cell<usize>,
    /// Dropping one wakes its member.
    waiting: RefCell<Vec<oneshot::Sender<()>>>,
}

/// The others wait for it at each step, until it is dropped.
pub struct BatchMember(Rc<Batch>);

impl Batch {
    pub fn join(self: &Rc<Self>) -> BatchMember {
        self.members.update(|members| members + 1);
        BatchMember(self.clone())
    }

    pub fn members(&self) -> usize {
        self.members.get()
    }

    fn wake_if_complete(&self) {
        let mut waiting = self.waiting.borrow_mut();
        waiting.retain(|member| !member.is_canceled());
        if waiting.len() >= self.members.get() {
            waiting.clear();
        }
    }
}

impl BatchMember {
    /// Waits until every member has come here.
    pub async fn wait_for_others(&self) {
        let (sender, complete) = oneshot::channel();
        self.0.waiting.borrow_mut().push(sender);
        self.0.wake_if_complete();
        _ = complete.await;
    }
}

impl Drop for BatchMember {
    fn drop(&mut self) {
        self.0.members.update(|members| members - 1);
        self.0.wake_if_complete();
    }
}
