//! Runs any ONNX graph on the tensors that it is fed.
//!
//! A run imports the graph for the shapes of its feeds, which gives a trace. Where the importer
//! can leave the free sizes symbolic, one trace serves many shapes; where it cannot, the trace is
//! for just those. Recent traces are kept and replayed. All share the weights and the shaders.

mod ports;
mod run;
mod shapes;

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_backend::{Data, Device, Gpu, KernelProfile, Place, TensorMap};
use lanecast_base::{Code, Reporter, Result, bail};
use lanecast_io::format;
use lanecast_io::source::{Location, Store};
use lanecast_ir::{Bindings, DType, Graph, Guards, Name};
use lanecast_onnx::{Imported, OnnxFile};
pub use ports::{Port, Ports};
use run::Evaluation;
use shapes::InputShapes;
use web_time::{SystemTime, UNIX_EPOCH};

use super::traces::{CachedTrace, Loader, Traces};
use super::{LoadOptions, forget_if_damaged};

const KEPT_TRACES: usize = 6;

/// An input or an output of an ONNX graph.
#[derive(Clone)]
pub struct Tensor {
    #[doc(hidden)]
    pub dtype: DType,
    /// The size of each axis, the outermost first.
    pub shape: Vec<usize>,
    #[doc(hidden)]
    pub data: Data,
}

/// For each input of the graph, its tensor, or `None` to take its default.
type Feeds = [Option<Tensor>];

/// The index of each output that is wanted, and where.
type Fetches = [(usize, Place)];

/// A model whose header has been read and found supported.
pub struct OnnxModel {
    pub ports: Ports,
    model: OnnxFile,
    location: Location,
    reporter: Reporter,
}

pub struct OnnxSession {
    pub ports: Ports,
    model: OnnxFile,
    /// Until the weights have been read.
    location: Option<Location>,
    traces: Traces<TraceKey>,
    runs: u32,
    entropy: u32,
}

/// What a trace was made for.
struct TraceKey {
    shapes: InputShapes,
    /// The feeds whose elements decided a shape or a branch.
    pinned: HashMap<Name, Rc<Vec<u8>>>,
    fetches: Vec<(usize, Place)>,
}

impl OnnxModel {
    /// `sizes` fixes free axes, by their names.
    pub async fn open(location: Location, sizes: &HashMap<String, u64>, reporter: &Reporter) -> Result<Self> {
        let header = forget_if_damaged(&location, format::open_onnx(&location, reporter).await).await?;
        Self::of(&header, location, sizes, reporter).await
    }

    pub(super) async fn of(
        header: &Rc<format::onnx::OnnxHeader>,
        location: Location,
        sizes: &HashMap<String, u64>,
        reporter: &Reporter,
    ) -> Result<Self> {
        let model = forget_if_damaged(&location, OnnxFile::open(header, &location).await).await?;
        Ok(Self { ports: Ports::new(&model.header.graph, sizes), model, location, reporter: reporter.clone() })
    }

    pub async fn start(self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<OnnxSession> {
        options.check()?;
        let device = options.device(&[], store, &self.reporter).await?;
        Ok(self.start_on(device, options))
    }

    pub fn start_on(self, device: Device, options: &LoadOptions) -> OnnxSession {
        let Self { ports, model, location, reporter } = self;
        super::warn_if_software(&device, &reporter);
        let entropy = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u32;
        OnnxSession {
            ports,
            model,
            location: Some(location),
            traces: Traces::new(Loader::new(device, options.clone(), reporter), KEPT_TRACES),
            runs: 0,
            entropy,
        }
    }
}

impl OnnxSession {
    /// Does what can be done before the first feeds: if the graph can be traced with each free size
    /// taken as 1, that brings in the weights. If not, they at least come into the cache.
    pub async fn prepare(&mut self, fetches: &[(String, Place)]) -> Result<()> {
        let shapes = InputShapes::smallest(&self.ports);
        let fetches = self.fetches(fetches)?;
        let at = shapes.example;
        let guards = Guards::new(shapes.example);
        match shapes.import(&self.model, &self.ports, &guards, None, self.entropy, &fetches).await {
            Ok(imported) => {
                let program =
                    Evaluation::new(&mut self.traces.loader, &TensorMap::new(), at).finish(imported, &fetches).await?;
                self.traces.keep(CachedTrace {
                    key: TraceKey { shapes, pinned: HashMap::new(), fetches },
                    guards,
                    program,
                });
            }
            Err(error) if matches!(error.code, Code::UnsupportedOp | Code::UnsupportedWeightFormat) => {
                return Err(error);
            }
            Err(error) if error.code == Code::InvalidModel && self.ports.are_fixed() => return Err(error),
            Err(_) => self.model.prefetch(&self.traces.loader.reporter).await?,
        }
        self.keep().await
    }

    /// Makes its random numbers follow from `seed` alone. It must not have a trace yet.
    pub(super) fn seeded(self) -> Self {
        Self { entropy: 0, ..self }
    }

    /// For the next run.
    pub(super) fn seed(&mut self, seed: u32) {
        self.runs = seed;
    }

    /// Ends the load. After a failure it is tried again, so that a damaged file gives no results.
    async fn keep(&mut self) -> Result<()> {
        if let Some(location) = &self.location {
            location.keep().await?;
        }
        self.location = None;
        Ok(())
    }

    /// Returns a tensor for each fetch.
    pub async fn run(&mut self, feeds: Vec<(String, Tensor)>, fetches: &[(String, Place)]) -> Result<Vec<Tensor>> {
        let feeds = self.ports.arrange(feeds)?;
        let fetches = self.fetches(fetches)?;
        let named = self.ports.inputs.iter().zip(&feeds);
        let inputs = named.filter_map(|(port, feed)| Some((port.name.clone(), feed.as_ref()?.data.clone()))).collect();
        self.runs = self.runs.wrapping_add(1);
        let known = self.traces.take(|key| key.bind(&feeds, &inputs, &fetches));
        let (mut trace, at, inputs, is_whole) = match known {
            Some((trace, at)) => (trace, at, inputs, true),
            None => self.trace(&feeds, &inputs, fetches).await?,
        };
        let outcome = trace.program.run(Bindings { run: self.runs, ..at }, &inputs).await;
        match &outcome {
            // After a failure of the device, it may have a step in flight.
            Err(error) if error.code != Code::InvalidArgument => {}
            _ if is_whole => self.traces.keep(trace),
            _ => self.traces.loader.put_by(trace.program),
        }
        let outputs = outcome?;
        self.keep().await?;
        Ok(outputs)
    }

    /// The device's bandwidth, and what each kernel takes of it in one more run.
    pub async fn profile(
        &mut self,
        feeds: Vec<(String, Tensor)>,
        fetches: &[(String, Place)],
    ) -> Result<(f64, Vec<KernelProfile>)> {
        let gpu = Gpu::for_profile(self.traces.loader.device.gpu())?;
        let bandwidth = gpu.bandwidth().await?;
        Ok((bandwidth, gpu.profile(1, bandwidth, self.run(feeds, fetches)).await?))
    }

    fn fetches(&self, fetches: &[(String, Place)]) -> Result<Vec<(usize, Place)>> {
        let place = |place: Place| if self.traces.loader.device.gpu().is_none() { Place::Host } else { place };
        fetches.iter().map(|(name, wanted)| Ok((self.ports.output(name)?, place(*wanted)))).collect()
    }

    /// Also returns what to run the trace on, and whether it is the whole graph. It is only the last
    /// part if earlier ones had to run to tell a shape or a branch.
    async fn trace(
        &mut self,
        feeds: &Feeds,
        inputs: &TensorMap,
        fetches: Vec<(usize, Place)>,
    ) -> Result<(CachedTrace<TraceKey>, Bindings, TensorMap, bool)> {
        let mut candidates = vec![InputShapes::exact(feeds)];
        candidates.extend(InputShapes::symbolic(&self.ports, feeds));
        while let Some(shapes) = candidates.pop() {
            let at = Bindings { run: self.runs, ..shapes.example };
            let guards = Guards::new(shapes.example);
            let mut run = Evaluation::new(&mut self.traces.loader, inputs, at);
            match shapes.import(&self.model, &self.ports, &guards, Some(&mut run), self.entropy, &fetches).await {
                // The exact shapes will succeed, or give the error in plain numbers.
                Err(_) if !candidates.is_empty() => {}
                imported => {
                    let program = run.finish(imported?, &fetches).await?;
                    let Evaluation { inputs, pinned, segments, .. } = run;
                    let trace = CachedTrace { key: TraceKey { shapes, pinned, fetches }, guards, program };
                    return Ok((trace, at, inputs, segments == 0));
                }
            }
        }
        bail!(Internal, "the graph was not traced")
    }
}

impl TraceKey {
    /// The values of its symbols, if it is right for these feeds.
    fn bind(&self, feeds: &Feeds, inputs: &TensorMap, fetches: &Fetches) -> Option<Bindings> {
        let bytes = |name| inputs.find(name)?.bytes();
        let same = self.fetches == fetches && self.pinned.iter().all(|(name, pinned)| bytes(name) == Some(pinned));
        self.shapes.bind(feeds).filter(|_| same)
    }
}

/// The graph of a model whose free sizes are all 1, as far as that can be told without running it.
pub(super) async fn smallest_graph(model: &OnnxFile) -> Result<Graph> {
    let ports = Ports::new(&model.header.graph, &HashMap::new());
    let shapes = InputShapes::smallest(&ports);
    let fetches: Vec<_> = (0..ports.outputs.len()).map(|index| (index, Place::Host)).collect();
    let Imported { mut graph, checks, .. } =
        shapes.import(model, &ports, &Guards::new(shapes.example), None, 0, &fetches).await?;
    graph.outputs.extend(checks.iter().map(|check| check.culprit));
    Ok(graph)
}
