//! A vision encoder of any family: its graph, and the way from an image through its tiles to its embeddings.

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_ir::session::Data;
use lanecast_ir::{Dim, Graph};
use lanecast_media::image::{Image, Size};
use lanecast_nn::{Weights, output, trace};
use lanecast_text::Embeddings;

use super::layout::{Sheet, cells};
use super::tile::{Cutout, MAX_FLOATS, Patches, Tile, TileFeed};
use super::{Architecture, Configured, Layout, Preprocessor, VisionFamily, checkpoint};
use crate::InputEmbeddings;

/// With its projector to the decoder's width.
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

/// The graph's inputs for a batch of tiles.
pub struct TileInputs {
    /// How many blocks a tile has, and how many windows. A model without those has the number of tiles there.
    pub counts: [usize; 2],
    /// By name, each as words of 32 bits.
    pub tensors: Vec<(&'static str, Vec<u32>)>,
}

impl VisionModel {
    /// Traces a tile, which shows whatever is wrong with the tensors, and what the graph takes.
    pub(super) fn new(
        family: &'static VisionFamily,
        (architecture, preprocessor): Configured,
        weights: Weights,
    ) -> Result<Self> {
        let mut model = Self { family, width: 0, architecture, preprocessor, weights, feeds: Vec::new(), widest: 0 };
        let tile = Tile::new(&model.preprocessor, &model.least_counts(), 0);
        let graph = model.trace(Graph::default(), &tile)?;
        model.weights.check_used_blocks_read()?;
        model.width = graph.ty(graph.outputs[0]).width().unwrap_or(0);
        model.widest = tile.widest.get();
        model.feeds = tile.feeds.take();
        Ok(model)
    }

    /// Adds to `graph` what a batch takes, whose `counts` are those of [`TileInputs`].
    pub fn build(&self, graph: Graph, counts: &[Dim; 2]) -> Result<Graph> {
        self.trace(graph, &Tile::new(&self.preprocessor, counts, self.widest))
    }

    fn trace(&self, graph: Graph, tile: &Tile) -> Result<Graph> {
        let weights = checkpoint::root(self.family, &self.weights);
        trace(graph, || self.architecture.forward(&weights, tile).map(|tokens| output("embeddings", tokens)))
    }

    pub fn weight_bytes(&self) -> Result<u64> {
        Ok(self.build(Graph::default(), &self.least_counts())?.weight_bytes())
    }

    /// Those that the vocabulary must have.
    pub fn special_tokens(&self) -> Vec<String> {
        self.family.special_tokens.iter().map(|&token| token.into()).chain(self.architecture.further_tokens()).collect()
    }

    /// What the decoder in `file` needs to take this encoder's tokens.
    pub fn input_embeddings(&self, file: &ModelFile) -> Result<InputEmbeddings> {
        self.architecture.input_embeddings(self.width, file)
    }

    /// For an image of `size` that has `index` others before it, in a prompt with so many `images`.
    pub fn layout(&self, size: Size, index: usize, images: usize) -> Layout<'_> {
        let mut layout = Layout::new(&self.preprocessor, index, images);
        self.architecture.layout(&mut layout, size);
        layout
    }

    /// The embeddings of `image`. `run` gives the graph's output for a batch, and how many rows that has.
    pub async fn encode(
        &self,
        image: &Image,
        mut run: impl AsyncFnMut(TileInputs) -> Result<(Data, usize)>,
    ) -> Result<Embeddings> {
        let Layout { sheets, arrangement, .. } = self.layout(image.size, 0, 1);
        let images = render(&sheets, image);
        let tiles = Vec::from_iter(sheets.iter().zip(&images).flat_map(|(sheet, image)| cut(image, sheet.grid)));
        let mut by_tile = Vec::new();
        for batch in tiles.chunk_by(|a, b| a.size == b.size).flat_map(|equal| equal.chunks(self.batch(equal[0].size))) {
            let patches = Patches::new(&self.preprocessor, batch);
            let tensors = self.feeds.iter().map(|(name, feed)| (*name, feed(&patches))).collect();
            let (data, rows) = run(TileInputs { counts: patches.counts(), tensors }).await?;
            let each = rows / batch.len();
            by_tile.extend((0..batch.len()).map(|tile| (data.clone(), tile * each..(tile + 1) * each)));
        }
        let Some(arrangement) = arrangement else { return Ok(Embeddings::new(self.width, by_tile)) };
        let runs = arrangement.chunk_by(|&[tile, row], &next| next == [tile, row + 1]).map(|run| {
            let (data, rows) = &by_tile[run[0][0]];
            let first = rows.start + run[0][1];
            (data.clone(), first..first + run.len())
        });
        Ok(Embeddings::new(self.width, runs.collect()))
    }

    /// Those for which a plan serves most tiles.
    pub fn usual_counts(&self) -> [usize; 2] {
        [self.preprocessor.usual_blocks, if self.preprocessor.window.is_some() { 4 } else { 1 }]
    }

    /// Whether the graph must know how many blocks a tile has.
    pub fn has_fixed_tiles(&self) -> bool {
        self.preprocessor.has_fixed_tiles
    }

    /// Whether a tile is too large for a graph of symbolic sizes.
    pub fn needs_parts(&self, [blocks, windows]: [usize; 2]) -> bool {
        let padded = windows * self.preprocessor.window.unwrap_or(0).pow(2);
        self.floats(blocks.max(padded)) > MAX_FLOATS
    }

    /// How many tiles of `size` go together.
    fn batch(&self, size: Size) -> usize {
        let blocks = size.map(|side| side / self.preprocessor.unit()).iter().product();
        if self.preprocessor.window.is_some() { 1 } else { (MAX_FLOATS / self.floats(blocks).max(1)).max(1) }
    }

    /// Of the largest value of a layer, for a tile of so many `blocks` and a class token.
    fn floats(&self, blocks: usize) -> usize {
        (blocks * self.preprocessor.merge().pow(2) + 1).saturating_mul(self.widest)
    }

    fn least_counts(&self) -> [Dim; 2] {
        [if self.has_fixed_tiles() { self.preprocessor.usual_blocks.into() } else { Dim::ONE }, Dim::ONE]
    }
}

fn render(sheets: &[Sheet], image: &Image) -> Vec<Image> {
    let mut images = Vec::<Image>::new();
    for sheet in sheets {
        let source = sheet.source.map_or(image, |index| &images[index]);
        let cropped = sheet.crop.map(|[corner, size]| source.cropped(corner, size));
        images.push(cropped.as_ref().unwrap_or(source).resized(sheet.size, sheet.frame, sheet.filter));
    }
    images
}

fn cut(sheet: &Image, grid: Size) -> impl Iterator<Item = Cutout<'_>> {
    cells(grid).map(move |cell| {
        let size = [0, 1].map(|axis| sheet.size[axis] / grid[axis]);
        Cutout { sheet, corner: [cell[0] * size[0], cell[1] * size[1]], size }
    })
}
