//! The vision encoders. Each family is one file and one row of `FAMILIES`, and reads an `mmproj` and safetensors
//! alike.
//!
//! A family says how an image is resized and cut into tiles, which tokens take its place in the prompt, and what its
//! network computes of one tile.

mod checkpoint;
mod clip;
mod gemma3;
mod gemma3n;
mod gemma4;
mod granite;
mod idefics3;
mod internvl;
mod layout;
mod lfm2;
mod llava;
mod minicpm;
mod pixtral;
mod positions;
mod preprocessor;
mod qwen2_vl;
mod qwen3_vl;
mod tile;
mod vit;
mod windows;

use lanecast_base::{Result, ensure};
use lanecast_io::format::ModelFile;
use lanecast_ir::{Dim, Graph};
use lanecast_media::image::{Image, Size};
use lanecast_nn::{Aliases, Defaults, Scope, Value, Weights, output, trace};

use crate::InputEmbeddings;
use checkpoint::VisionCheckpoint;
pub use checkpoint::is_present;
pub use layout::Layout;
use preprocessor::Preprocessor;
use tile::{Patches, Tile, TileFeed};

const FAMILIES: &[VisionFamily] = &[
    idefics3::IDEFICS3,
    gemma3::GEMMA3,
    gemma3n::GEMMA3N,
    lfm2::LFM2,
    llava::LLAVA,
    internvl::INTERNVL,
    qwen2_vl::QWEN2_VL,
    qwen2_vl::QWEN2_5_VL,
    qwen3_vl::QWEN3_VL,
    pixtral::PIXTRAL,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    minicpm::MINICPM,
    granite::GRANITE,
];

pub struct VisionFamily {
    /// GGUF's name for it, and those of transformers.
    projector_type: &'static str,
    model_types: &'static [&'static str],
    read: fn(&VisionCheckpoint) -> Result<Configured>,
    /// For the keys that a file may leave out, in whichever configuration they belong.
    defaults: Defaults,
    /// The same for `image_mean` and `image_std`.
    statistics: [[f64; 3]; 2],
    /// What else checkpoints call its tensors.
    tensors: Aliases,
    /// What stands for an image in a prompt, and what a chat template puts around that.
    pub placeholder: &'static str,
    pub around: [&'static str; 2],
    /// The token that its processor gives an image's rows, if that is not the placeholder.
    pub row_token: Option<&'static str>,
    /// Those that the vocabulary must have.
    pub special_tokens: &'static [&'static str],
}

impl VisionFamily {
    const fn new(
        projector_type: &'static str,
        model_types: &'static [&'static str],
        read: fn(&VisionCheckpoint) -> Result<Configured>,
    ) -> Self {
        Self {
            projector_type,
            model_types,
            read,
            defaults: &[],
            statistics: [[0.5; 3]; 2],
            tensors: &[],
            placeholder: "<image>",
            around: ["", ""],
            row_token: None,
            special_tokens: &[],
        }
    }
}

/// What a family's configuration implements.
trait Architecture {
    /// Cuts an image of `size` into tiles, and writes its part of the prompt.
    fn layout(&self, out: &mut Layout, size: Size);

    /// The tokens of one tile, `[1, tokens, width]`.
    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value>;

    /// How `decoder` must take tokens of this `width`.
    fn input_embeddings(&self, width: usize, _decoder: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings::plain(width))
    }
}

type Configured = (Box<dyn Architecture>, Preprocessor);

/// A vision encoder, with its projector to the decoder's width.
pub struct VisionModel {
    pub family: &'static VisionFamily,
    /// Of a token's embeddings, side by side for each layer of the decoder that takes some.
    pub width: usize,
    architecture: Box<dyn Architecture>,
    preprocessor: Preprocessor,
    weights: Weights,
    feeds: Vec<TileFeed>,
    /// The most floats that a layer makes of one patch.
    widest: usize,
}

/// The graph's inputs for one tile.
pub struct TileInputs {
    /// How many blocks, and how many windows.
    pub counts: [usize; 2],
    /// By name, each as words of 32 bits.
    pub tensors: Vec<(&'static str, Vec<u32>)>,
}

impl VisionModel {
    /// Traces a tile of one block, which shows whatever is wrong with the tensors, and what the graph takes.
    fn new(family: &'static VisionFamily, (architecture, preprocessor): Configured, weights: Weights) -> Result<Self> {
        let mut model = Self { family, width: 0, architecture, preprocessor, weights, feeds: Vec::new(), widest: 0 };
        let tile = Tile::new(&model.preprocessor, &[Dim::ONE; 2], 0);
        let graph = model.trace(Graph::default(), &tile)?;
        model.weights.check_used_blocks_read()?;
        model.width = graph.ty(graph.outputs[0]).width().unwrap_or(0);
        model.widest = tile.widest.get();
        model.feeds = tile.feeds.take();
        Ok(model)
    }

    /// Adds to `graph` what one tile takes, whose `counts` are those of [`TileInputs`].
    pub fn build(&self, graph: Graph, counts: &[Dim; 2]) -> Result<Graph> {
        self.trace(graph, &Tile::new(&self.preprocessor, counts, self.widest))
    }

    fn trace(&self, graph: Graph, tile: &Tile) -> Result<Graph> {
        let weights = checkpoint::root(self.family, &self.weights);
        trace(graph, || self.architecture.forward(&weights, tile).map(|tokens| output("embeddings", tokens)))
    }

    /// What the decoder in `file` needs to take this encoder's tokens.
    pub fn input_embeddings(&self, file: &ModelFile) -> Result<InputEmbeddings> {
        self.architecture.input_embeddings(self.width, file)
    }

    /// For an image of `size` that has `index` others before it in the prompt.
    pub fn layout(&self, size: Size, index: usize) -> Layout<'_> {
        let mut layout = Layout::new(&self.preprocessor, index);
        self.architecture.layout(&mut layout, size);
        layout
    }

    /// The embeddings of `image`. `run` gives the graph's output for a tile.
    pub async fn encode(
        &self,
        image: &Image,
        mut run: impl AsyncFnMut(TileInputs) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let Layout { sheets, arrangement, .. } = self.layout(image.size, 0);
        let mut rows = Vec::new();
        let mut previous = None;
        for sheet in sheets {
            let source = previous.as_ref().filter(|_| sheet.continues).unwrap_or(image);
            let resized = source.resized(sheet.size, sheet.frame, self.preprocessor.filter);
            for cell in layout::cells(sheet.grid) {
                let patches = Patches::new(&self.preprocessor, &resized, sheet.grid, cell);
                let tensors = self.feeds.iter().map(|(name, feed)| (*name, feed(&patches))).collect();
                rows.extend(run(TileInputs { counts: patches.counts(), tensors }).await?);
            }
            previous = Some(resized);
        }
        let Some(arrangement) = arrangement else { return Ok(rows) };
        let newline = self.newline().await?;
        let row = |index: Option<usize>| index.map_or(&newline[..], |index| &rows[index * self.width..][..self.width]);
        Ok(arrangement.into_iter().map(row).collect::<Vec<_>>().concat())
    }

    /// The learned row that ends each line of an arrangement, once for each layer that takes features.
    async fn newline(&self) -> Result<Vec<f32>> {
        let weights = checkpoint::root(self.family, &self.weights);
        let [width] = weights.sizes("image_newline")?;
        ensure!(self.width.is_multiple_of(width), InvalidModel, "image_newline is not as wide as a token");
        Ok(weights.rows("image_newline", width)?.floats(0..1).await?.repeat(self.width / width))
    }

    /// Those for which a plan serves most tiles.
    pub fn usual_counts(&self) -> [usize; 2] {
        [self.preprocessor.usual_blocks, if self.preprocessor.window.is_some() { 4 } else { 1 }]
    }

    /// Whether a tile is too large for a graph of symbolic sizes.
    pub fn needs_parts(&self, [blocks, windows]: [usize; 2]) -> bool {
        let padded = windows * self.preprocessor.window.unwrap_or(0).pow(2);
        let rows = blocks.max(padded) * self.preprocessor.merge().pow(2) + 1;
        rows.saturating_mul(self.widest) > tile::MAX_FLOATS
    }
}
