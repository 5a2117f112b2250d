//! When the loop submits steps and when it reads them, on a session that only takes notes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use async_trait::async_trait;
use lanecast_backend::{Data, Session};
use pollster::block_on;

use super::*;

/// A step's one output is the position at which it ends. The log has that when it is submitted, and `.` when it is read.
struct Recorder {
    log: Rc<RefCell<Vec<String>>>,
    results: VecDeque<usize>,
}

#[async_trait(?Send)]
impl Session for Recorder {
    fn bounds(&self) -> Bindings {
        Bindings::step(2, 100)
    }

    fn most_in_flight(&self) -> usize {
        3
    }

    fn kernels(&self, _: usize) -> Vec<&str> {
        Vec::new()
    }

    async fn submit(&mut self, Step { at, outputs, .. }: Step<'_>) -> Result<()> {
        let end = at.past + at.new;
        self.log.borrow_mut().push(end.to_string());
        self.results.extend(outputs.iter().map(|_| end));
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        let result = self.results.pop_front();
        self.log.borrow_mut().extend(result.map(|_| ".".into()));
        Ok(result.map(|end| vec![Data::of(&[end])]))
    }
}

#[derive(Default)]
struct Collector {
    accepted: Vec<usize>,
    stops_at: Option<usize>,
    has_no_inputs_at: Option<usize>,
    goes_back_at: Option<usize>,
    waits: bool,
}

impl Generator for Collector {
    async fn next(&mut self, runner: &mut Runner) -> Result<Next> {
        Ok(match self.has_no_inputs_at == Some(runner.past.get()) {
            true => Next::End,
            false if self.waits && !runner.is_idle() => Next::Wait,
            false => Next::position(runner, TensorMap::new()),
        })
    }

    async fn accept(&mut self, runner: &mut Runner, outputs: &TensorMap) -> Result<ControlFlow<()>> {
        let end = outputs.values("end")?[0];
        self.accepted.push(end);
        if self.goes_back_at.take_if(|&mut at| at == end).is_some() {
            runner.abandon();
            runner.past.set(end);
        }
        Ok(if self.stops_at == Some(end) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}

/// A prompt of 5 positions, and steps up to position 9, for each collector in turn. Returns the log.
fn generate(awaited: Option<&'static str>, collectors: &mut [Collector]) -> String {
    let log = Rc::<RefCell<Vec<String>>>::default();
    let session = Box::new(Recorder { log: log.clone(), results: VecDeque::new() });
    let mut runner = Runner::of(session, ["end".into()].into(), Rc::default());
    for collector in collectors {
        runner.past.set(0);
        let chunk = |_: &mut Runner, all| Ok(PromptChunk { awaited, ..PromptChunk::whole(all, TensorMap::new()) });
        block_on(runner.prefill(5, &["end"], chunk)).unwrap();
        let flow = block_on(runner.decode(9, &["end"], collector)).unwrap();
        assert_eq!(flow.is_break(), collector.stops_at.is_some());
    }
    log.take().join(" ")
}

#[test]
fn steps_stay_in_flight_up_to_the_end() {
    let mut collectors = [Collector::default()];
    assert_eq!(generate(None, &mut collectors), "2 4 5 6 7 . 8 . 9 . . .");
    assert_eq!(collectors[0].accepted, [5, 6, 7, 8, 9]);
}

#[test]
fn a_step_can_wait_for_the_one_before_it() {
    let waiting = Collector { waits: true, ..Collector::default() };
    assert_eq!(generate(Some("end"), &mut [waiting]), "2 4 . 5 . . 6 . 7 . 8 . 9 .");
}

#[test]
fn the_next_prompt_discards_what_ran_past_a_stop() {
    let stopping = Collector { stops_at: Some(6), ..Collector::default() };
    let running_out = Collector { has_no_inputs_at: Some(6), ..Collector::default() };
    let mut collectors = [stopping, running_out];
    assert_eq!(generate(None, &mut collectors), "2 4 5 6 7 . 8 . . . 2 4 5 6 . .");
    assert_eq!(collectors.map(|collector| collector.accepted), [[5, 6], [5, 6]]);
}

#[test]
fn going_back_does_not_wait_for_the_abandoned_steps() {
    let mut collectors = [Collector { goes_back_at: Some(7), ..Collector::default() }];
    assert_eq!(generate(None, &mut collectors), "2 4 5 6 7 . 8 . 9 . 8 9 . . . .");
    assert_eq!(collectors[0].accepted, [5, 6, 7, 8, 9]);
}
