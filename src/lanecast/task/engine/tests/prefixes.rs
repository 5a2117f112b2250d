//! A prefix that is kept, copied or stored must give the logits that the interpreter gives when it starts afresh.

use futures::future::join_all;

use super::batching::{Batcher, End};
use super::*;

fn is_recurrent(layers: &[Mixer]) -> bool {
    layers.iter().any(|layer| matches!(layer, Mixer::Linear))
}

#[test]
fn an_unrelated_request_leaves_a_conversation_alone() {
    for (backend, layers) in all_models() {
        let batcher = Batcher::new(layers, backend);
        let reply = |prompt| block_on(batcher.reply(prompt, 4, End::Budget));
        let (first, _) = reply(prompt(0, 900));
        (1..8).for_each(|seed| assert_eq!(reply(prompt(seed, 29)).1, 0));
        let (second, reused) = reply([first, prompt(20, 12)].concat());
        assert_eq!(reused, 903);
        // The oldest go first.
        (8..12).for_each(|seed| assert_eq!(reply(prompt(seed, 29)).1, 0));
        assert_eq!(reply([second, prompt(20, 12)].concat()).1, 919);
        assert_eq!(reply(prompt(1, 29)).1, 0);
    }
}

#[test]
fn conversations_share_their_start_but_clients_do_not() {
    for (backend, layers) in all_models() {
        let batcher = Batcher::new(layers, backend);
        let asking = |seed| [prompt(30, 200), prompt(seed, 40)].concat();
        let reply = |scope, prompt| block_on(batcher.reply_in(scope, prompt, 4, End::Budget));
        let (first, _) = reply(0, asking(0));
        // A recurrent state has no checkpoint there until two prompts have parted.
        assert_eq!(reply(0, asking(1)).1, if is_recurrent(layers) { 0 } else { 200 });
        assert_eq!(reply(0, asking(2)).1, 200);
        assert_eq!(reply(1, asking(2)).1, 0);
        assert_eq!(reply(0, [first, prompt(20, 12)].concat()).1, 243);
    }
}

#[test]
fn choices_wait_for_the_prompt_of_the_first() {
    for (backend, layers) in all_models() {
        let batcher = Batcher::new(layers, backend);
        let length = CHUNK + 200;
        let replies = block_on(join_all(
            [End::Stop, End::Budget, End::Chosen, End::Stop].map(|end| batcher.reply(prompt(0, length), 20, end)),
        ));
        let shared = length - if is_recurrent(layers) { 8 } else { 1 };
        assert_eq!(Vec::from_iter(replies.iter().map(|(_, reused)| *reused)), [0, shared, shared, shared]);
    }
}

#[test]
fn stored_states_serve_another_load() {
    // The second has wrapped around its rings.
    for ((backend, layers), length) in all_models().flat_map(|model| [(model, 50), (model, SPARE + 70)]) {
        let stored = Prompt::from_tokens(prompt(0, length));
        let mut first = load(layers, backend);
        let states = block_on(async {
            first.begin(&stored).await.unwrap();
            first.compute(&mut Reply::new(settings(0), &mut |_, _| unreachable!())).await.unwrap();
            let mut states = Vec::new();
            for index in 0..first.state_sizes(length).unwrap().len() {
                states.push(first.read_state(index).await.unwrap());
            }
            states
        });

        // In a slot that is not the first.
        let batcher = Batcher::new(layers, backend);
        block_on(batcher.reply(prompt(1, 30), 3, End::Budget));
        let mut slot = block_on(batcher.slots.take(&stored)).unwrap();
        let cut_short = async |index: usize| Some(states[index][4..].to_vec());
        assert!(!block_on(slot.write_states(length, stored.clone(), &cut_short)).unwrap());
        assert!(
            block_on(slot.write_states(length, stored.clone(), &async |index| Some(states[index].clone()))).unwrap()
        );
        drop(slot);
        for seed in [2, 3] {
            let (_, reused) = block_on(batcher.reply([&stored.tokens[..], &prompt(seed, 40)].concat(), 5, End::Stop));
            assert_eq!(reused, length);
        }
    }
}
