//! Runs a vision encoder, a batch of tiles at a time.

use std::rc::Rc;

use async_trait::async_trait;
use lanecast_backend::Data;
use lanecast_base::{Reporter, Result, parts};
use lanecast_io::format::ModelFile;
use lanecast_io::source::{Location, Store};
use lanecast_ir::{Dim, Graph, Symbol};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_media::image::{Image, Size};
use lanecast_models::vision::{self, TileInputs, VisionModel};
use lanecast_models::{InputEmbeddings, Shelf};
use lanecast_onnx::Check;
use lanecast_text::{Embeddings, MediaTokens, Passage, Text};
use tokio::sync::Mutex;

use super::mmproj::open_alone;
use super::run::{run, with_sum};
use super::{MediaEncoder, Modality, check_room};
use crate::task::traces::{SizedTraces, Sizes, Traceable, exact, symbolic};
use crate::task::{LoadOptions, Tensor};

pub async fn open(
    file: &ModelFile,
    location: &Location,
    upscales: Option<bool>,
) -> Result<Option<Box<dyn MediaEncoder>>> {
    let open = async |families| Ok(Some(Box::new(VisionModel::open(families, (file, location), upscales).await?) as _));
    match vision::shelf(file, location).await? {
        Some(Shelf::Usual) => parts::multimodal(async || open(vision::FAMILIES).await).await,
        Some(Shelf::More) => parts::more_multimodal(async || open(vision::MORE_FAMILIES).await).await,
        None => Ok(None),
    }
}

/// What a vision encoder hands its decoder for an image, and how wide each token of that is.
pub async fn encode_image(
    location: &Location,
    image: &[u8],
    options: &LoadOptions,
    store: Rc<dyn Store>,
    reporter: &Reporter,
) -> Result<(Vec<f32>, usize)> {
    let file = open_alone(location, reporter).await?;
    Modality::Image.encode_alone((&file, location), image, options, store, reporter).await
}

#[async_trait(?Send)]
impl MediaEncoder for VisionModel {
    fn template_tokens(&self) -> MediaTokens {
        MediaTokens { part: "image", placeholder: self.family.placeholder, around: self.family.around }
    }

    fn complete(&self, text: &mut Text) {
        if self.family.has_bare_chat {
            text.allow_bare_chat();
        }
    }

    fn row_token(&self) -> &'static str {
        self.family.row_token.unwrap_or(self.family.placeholder)
    }

    fn special_tokens(&self) -> Vec<String> {
        VisionModel::special_tokens(self)
    }

    fn input_embeddings(&self, decoder: &ModelFile) -> Result<InputEmbeddings> {
        VisionModel::input_embeddings(self, decoder)
    }

    fn weight_bytes(&self) -> Result<u64> {
        VisionModel::weight_bytes(self)
    }

    fn passages(&self, size: Size, index: usize, count: usize) -> Vec<Passage> {
        self.layout(size, index, count).passages
    }

    async fn measure(&self, file: &[u8]) -> Result<Size> {
        Ok(Image::decode(file).await?.size)
    }

    async fn prepare(&self, traces: &mut SizedTraces) -> Result<()> {
        traces.prepare(self, self.usual_counts()).await
    }

    async fn encode(&self, traces: &Mutex<SizedTraces>, file: &[u8], room: usize) -> Result<(Size, Embeddings)> {
        let image = Image::decode(file).await?;
        let passages = self.passages(image.size, 0, 1);
        check_room(passages.iter().filter_map(Passage::grid).map(|[rows, cols]| rows * cols).sum(), room)?;
        let encode = async |TileInputs { counts, tensors }| {
            let inputs = tensors.into_iter().map(|(name, words)| (name, Data::of(&words))).collect();
            let Tensor { shape, data, .. } = run(&mut *traces.lock().await, self, counts, &inputs).await?;
            Ok((data, shape.iter().product::<usize>() / self.width))
        };
        Ok((image.size, VisionModel::encode(self, &image, encode).await?))
    }
}

#[async_trait(?Send)]
impl Traceable for VisionModel {
    /// Symbolic, unless the tile is so small that it takes other kernels, or so large that it goes in parts. The trace
    /// of a batch also serves one tile.
    fn shapes(&self, counts: Sizes) -> Vec<[Dim; 2]> {
        if counts[0] <= VECTOR_TOKENS || self.needs_parts(counts) {
            return vec![exact(counts)];
        }
        let [free, count] = symbolic(counts);
        let blocks = if self.has_fixed_tiles() { counts[0].into() } else { free };
        vec![[blocks.clone(), count], [blocks, Symbol::Free(1).into()]]
    }

    async fn build(&self, graph: Graph, shape: &[Dim; 2]) -> Result<(Graph, Vec<Check>)> {
        with_sum(VisionModel::build(self, graph, shape)?)
    }
}
