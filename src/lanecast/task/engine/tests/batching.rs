//! Requests that overlap must each get the logits that the interpreter gives to a single one.

use std::cell::RefCell;
use std::rc::Rc;

use futures::future::join_all;
use lanecast_backend::Gpu;
use lanecast_base::Result;
use lanecast_text::Prompt;

use super::*;
use crate::task::engine::Chooser;
use crate::task::slots::Slots;

pub struct Batcher {
    pub slots: Slots,
    layers: &'static [Mixer],
    gpu: Option<Rc<Gpu>>,
}

#[derive(Clone, Copy)]
pub enum End {
    Budget,
    /// With steps in flight.
    Stop,
    /// The future is dropped at its next pause.
    Cancel,
    /// The host chooses each token.
    Chosen,
}

/// It holds the position of the next token.
struct ByPosition(usize);

impl Chooser for ByPosition {
    fn allowed(&mut self) -> Result<&[u32]> {
        Ok(&[])
    }

    fn forced(&mut self) -> Result<&[u32]> {
        Ok(&[])
    }

    fn choose(&mut self, _: &[f32]) -> Result<u32> {
        self.0 += 1;
        Ok((self.0 * 7 % VOCABULARY) as u32)
    }
}

impl Batcher {
    pub fn new(layers: &'static [Mixer], backend: Backend) -> Self {
        Self::on(layers, open(backend), 4)
    }

    fn on(layers: &'static [Mixer], device: Device, parallel: usize) -> Self {
        let gpu = device.gpu().cloned();
        Self { slots: Slots::new(load_on(layers, device), parallel).unwrap(), layers, gpu }
    }

    /// The most sequences in a step since the last call, and the dispatches of that step.
    fn widest_step(&self) -> (usize, usize) {
        self.gpu.as_ref().unwrap().widest_batch_step.take()
    }

    /// Returns the prompt with its reply, and how many tokens were reused.
    pub async fn reply(&self, prompt: Vec<u32>, count: usize, end: End) -> (Vec<u32>, usize) {
        self.reply_in(0, prompt, count, end).await
    }

    pub async fn reply_in(&self, scope: u8, prompt: Vec<u32>, count: usize, end: End) -> (Vec<u32>, usize) {
        let mut tokens = prompt.clone();
        let rows = RefCell::new(Vec::new());
        let mut chooser = ByPosition(prompt.len());
        let mut accept = |token, logits: &[f32]| {
            tokens.push(token);
            rows.borrow_mut().push(scalars(logits));
            let stops = matches!(end, End::Stop) && rows.borrow().len() == count;
            if stops { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let budget = if matches!(end, End::Budget | End::Chosen) { count } else { usize::MAX };
        let run = async {
            let prompt = Prompt { scope: [scope; _], ..Prompt::from_tokens(prompt.clone()) };
            let mut reply = Reply::new(settings(budget), &mut accept);
            reply.chooser = matches!(end, End::Chosen).then_some(&mut chooser as &mut dyn Chooser);
            self.slots.take(&prompt).await.unwrap().run(&prompt, &mut reply).await.unwrap();
            reply.cached.unwrap()
        };
        let cancel = async {
            while !matches!(end, End::Cancel) || rows.borrow().len() < count {
                yield_now().await;
            }
            0
        };
        let reused = or(run, cancel).await;
        let rows = rows.take();
        for row in [0, count / 2, count - 1] {
            let error = error(&rows[row], &fresh(self.layers, &tokens[..prompt.len() + row]));
            assert!(error < 1e-4, "row {row} after {} tokens, of which {reused} were reused: {error}", prompt.len());
        }
        (tokens, reused)
    }
}

#[test]
fn requests_come_and_go_while_others_decode() {
    for (backend, layers) in all_models() {
        let batcher = Batcher::new(layers, backend);
        let requests = [
            (20, 9, End::Cancel),
            (3, 70, End::Budget),
            (CHUNK + 30, 25, End::Stop),
            (11, 30, End::Cancel),
            (7, 12, End::Chosen),
            (40, 1, End::Budget),
            (9, 2, End::Stop),
            (30, 45, End::Stop),
        ];
        let replies =
            (0..).zip(requests).map(|(seed, (length, count, end))| batcher.reply(prompt(seed, length), count, end));
        block_on(join_all(replies));
    }
}

#[test]
fn each_conversation_finds_its_slot_again() {
    for (backend, layers) in BACKENDS.into_iter().flat_map(|it| [PLAIN, RECURRENT].map(|layers| (it, layers))) {
        let batcher = Batcher::new(layers, backend);
        let ends = [End::Stop, End::Cancel, End::Budget, End::Stop];
        let firsts = (0..).zip(ends).map(|(seed, end)| batcher.reply(prompt(seed, 50), 10 + 9 * seed as usize, end));
        let firsts = block_on(join_all(firsts));
        let seconds = firsts.iter().rev().map(|(tokens, _)| async {
            let (_, reused) = batcher.reply([tokens.clone(), prompt(9, 12)].concat(), 20, End::Stop).await;
            // A recurrent state goes back to a checkpoint, at worst to that of the prompt.
            assert_within(reused, if layers.len() > 1 { 42 } else { tokens.len() - 1 }..tokens.len() + 1);
        });
        block_on(join_all(seconds));
    }
}

#[test]
fn a_cache_grows_between_batch_steps() {
    let batcher = Batcher::new(PLAIN, Backend::Auto);
    block_on(join_all(
        [(0, 1010), (1, 1020)].map(|(seed, length)| batcher.reply(prompt(seed, length), 40, End::Budget)),
    ));
}

#[test]
fn eight_sequences_take_the_dispatches_of_one() {
    for layers in [PLAIN, WINDOWED, RECURRENT, EXPERTS] {
        let batcher = Batcher::on(layers, open(Backend::Auto), 8);
        block_on(batcher.reply(prompt(9, 1), 20, End::Budget));
        let (_, alone) = batcher.widest_step();
        block_on(join_all((0..8).map(|seed| batcher.reply(prompt(seed, 1), 20, End::Budget))));
        assert_eq!(batcher.widest_step(), (8, alone));
    }
}

#[test]
fn a_prompt_joins_the_steps_of_a_reply() {
    let batcher = Batcher::new(PLAIN, Backend::Auto);
    // The second request has no step but those of its prompt.
    let requests = [(3, 30), (2 * CHUNK + 9, 1)];
    block_on(join_all(
        (0..).zip(requests).map(|(seed, (length, count))| batcher.reply(prompt(seed, length), count, End::Budget)),
    ));
    assert_eq!(batcher.widest_step().0, 2);
}

#[test]
fn requests_make_way_where_the_cache_cannot_hold_all() {
    let mut gpu = block_on(Gpu::open(Backend::Auto, Level::Full, false)).unwrap();
    // The keys of a head take 16 bytes a token, and the logits of a step 160.
    gpu.capabilities.binding_limit = 1300 * 16;
    let batcher = Batcher::on(PLAIN, Device::on(gpu.into()), 4);
    let context = block_on(batcher.slots.take(&Prompt::from_tokens(Vec::new()))).unwrap().context();
    assert_within(context, 1000..1300);
    // Two fit at first and then outgrow the cache, and the third does not even fit beside them.
    let lengths = [context / 2 - 20, context / 2 - 10, context - 100];
    block_on(join_all((0..).zip(lengths).map(|(seed, length)| batcher.reply(prompt(seed, length), 60, End::Budget))));
    assert_eq!(batcher.widest_step().0, 2);
    // There is no room for a copy of the last conversation, so that one is cut.
    block_on(batcher.reply(prompt(5, context - 100), 60, End::Budget));
    let edited = [prompt(5, context - 200), prompt(6, 30)].concat();
    assert_within(block_on(batcher.reply(edited, 5, End::Budget)).1, context - 200..context - 198);
}
