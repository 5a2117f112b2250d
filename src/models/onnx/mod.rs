//! Lowers an ONNX graph to the IR. A new op is one function and one row of a table in `ops/`.

mod call;
mod decoder;
mod importer;
mod ops;
mod support;

use std::rc::Rc;

use crate::error::{Result, ensure};
use crate::format::onnx::{Header, Tensor};
use crate::report::Reporter;
use crate::source::Location;
use crate::weight::Span;
pub use call::{Check, dtype};
pub use decoder::{decoder, embedding_beside};
pub use importer::{Evaluator, Imported, Importer};
pub use support::{Unsupported, unsupported};

/// A graph whose ops are all supported, and whose tensors are all there.
pub struct Model {
    pub header: Rc<Header>,
    /// By `TensorId`.
    pub tensors: Vec<Tensor>,
}

impl Model {
    pub async fn open(header: &Rc<Header>, location: &Location) -> Result<Self> {
        let problems: Vec<String> = unsupported(header).iter().map(Unsupported::to_string).collect();
        ensure!(problems.is_empty(), UnsupportedOp, "the model uses what is not supported: {}", problems.join("; "));
        Ok(Self { header: header.clone(), tensors: header.open_tensors(location).await? })
    }

    /// Brings the tensors into the cache, if they are remote.
    pub async fn prefetch(&self, reporter: &Reporter) -> Result<()> {
        let spans = self.tensors.iter().filter(|tensor| tensor.small.is_none()).map(|tensor| &tensor.data);
        spans.clone().for_each(Span::expect);
        let (mut loaded, total) = (0, spans.clone().map(Span::length).sum());
        for span in spans {
            span.prefetch().await?;
            loaded += span.length();
            reporter.progress(loaded, total);
        }
        Ok(())
    }
}
