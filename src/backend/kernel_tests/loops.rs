use lanecast_ir::{Cell, Graph};

use super::KernelTest;
use crate::check::loops::{recurrence, repeat};

/// The widest layer has two units for some threads, and takes its longer sequence in rounds.
#[test]
fn recurrent_layers() {
    for (cell, hidden, steps) in [(Cell::Lstm, 5, 9), (Cell::Gru, 37, 40), (Cell::Lstm, 259, 70)] {
        let mut graph = Graph::default();
        graph.outputs = recurrence(&mut graph, cell, hidden).unwrap();
        KernelTest::new(graph, &[(steps, 0), (1, 0)], &["map", "recurrence"]).check();
    }
}

#[test]
fn a_loop_makes_as_many_trips_as_its_step_asks() {
    let mut graph = Graph::default();
    graph.outputs = repeat(&mut graph).unwrap();
    KernelTest::new(graph, &[(33, 0), (1, 0), (7, 0)], &["collect", "map"]).check();
}
