//! The test at start-up, and the loss of a device.

use std::rc::Rc;

use pollster::block_on;

use crate::backend::gpu::{Gpu, Level};
use crate::backend::self_test::self_test;
use crate::backend::{Backend, Device, Place, Step};
use crate::error::Code;
use crate::graph::{Bindings, Graph, dims};
use crate::testing::{load, run_step};

fn gpu(level: Level) -> Rc<Gpu> {
    block_on(Gpu::open(Backend::Auto, level, false)).unwrap().into()
}

#[test]
fn a_sound_device_passes_the_test_at_start_up() {
    for level in [Level::Subgroups, Level::Plain] {
        block_on(self_test(&gpu(level))).unwrap();
    }
}

#[test]
#[ignore = "needs matrix units"]
fn so_do_matrix_units() {
    let gpu = gpu(Level::Full);
    assert!(gpu.capabilities.matrix_units.is_some());
    block_on(self_test(&gpu)).unwrap();
}

#[test]
fn a_lost_device_fails_each_step_and_another_can_be_opened() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![4]);
    graph.outputs = vec![graph.node(x + 1.0)];
    let (lost, at) = (gpu(Level::Full), Bindings::default());
    let mut session = load(Device::on(lost.clone()), &graph, at);
    lost.device.destroy();
    for _ in 0..2 {
        let step = async {
            session.submit(Step { at, inputs: &[], outputs: &[Place::Host] }).await?;
            session.receive().await.map(drop)
        };
        assert_eq!(block_on(step).unwrap_err().code, Code::DeviceLost);
    }
    drop(session);
    assert_eq!(lost.ledger.live.get(), 0);
    let mut session = load(Device::on(gpu(Level::Full)), &graph, at);
    assert_eq!(run_step(&mut *session, at, &[], 1)[0].values::<f32>(), [1.0; 4]);
}
