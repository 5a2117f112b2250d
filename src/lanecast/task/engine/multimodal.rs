//! What a step tells a decoder about the images and recordings in its sequence: input embeddings and position ids.

use lanecast_backend::{Data, TensorMap};
use lanecast_ir::names::{INPUT_EMBEDDINGS, POSITION_IDS};
use lanecast_ir::{Bindings, Graph, Op};
use lanecast_text::Attachments;

/// How a decoder takes their tokens.
#[derive(Clone, Copy)]
pub struct Multimodal {
    /// The floats of one token's input embedding. `None` if the decoder takes only text.
    width: Option<usize>,
    /// An image's tokens see each other, so each run of them is a step of its own.
    pub images_see_ahead: bool,
}

impl Multimodal {
    pub fn of(graph: &Graph) -> Self {
        let width = graph.input_nodes().find(|(name, ..)| *name == INPUT_EMBEDDINGS).and_then(|(_, ty, _)| ty.width());
        let sees_ahead = graph.nodes().iter().any(|node| matches!(&*node.op, Op::Attention(form) if form.sees_ahead));
        Self { width, images_see_ahead: width.is_some() && sees_ahead }
    }

    /// Where a step of the prompt that starts at `past` must end at the latest, and whether its tokens see each other.
    pub fn next_edge(self, attachments: &Attachments, past: usize) -> (usize, bool) {
        match attachments.runs.iter().find(|run| self.images_see_ahead && !run.is_sound && run.tokens().end > past) {
            Some(run) if run.start <= past => (run.tokens().end, true),
            next => (next.map_or(usize::MAX, |run| run.start), false),
        }
    }

    /// With positions on three axes, an image's tokens share their time and spread over the other two, and the text
    /// goes on from the furthest of those.
    pub fn inputs(self, attachments: &Attachments, Bindings { past, new, .. }: Bindings) -> TensorMap {
        let Some(width) = self.width else { return TensorMap::new() };
        let mut position_ids = vec![[0; 5]; new];
        let mut embeddings = Vec::new();
        // How far the position is from the token's index.
        let mut shift = 0;
        let mut pooled = 0;
        for run in attachments.runs.iter().take_while(|run| run.start < past + new) {
            let tokens = run.tokens();
            let [rows, columns] = run.grid;
            let attachment = &attachments.all[run.attachment];
            let kind = if run.is_sound || run.is_special { -1 } else { run.attachment as i32 + 1 };
            let here = tokens.start.max(past)..tokens.end.min(past + new);
            let first = run.first + here.start - tokens.start;
            embeddings.extend(attachment.embeddings.splices(first..first + here.len(), here.start - past, width));
            for token in here {
                let index = token - tokens.start;
                let offsets = if run.is_sound { [index; 3] } else { [0, index / columns, index % columns] };
                let [time, down, across] = offsets.map(|offset| shift + offset as i32 - index as i32);
                position_ids[token - past] = [kind, time, down, across, pooled - index as i32];
            }
            shift += rows.max(columns) as i32 - tokens.len() as i32;
            pooled += 1 - tokens.len() as i32;
            position_ids[tokens.end.saturating_sub(past).min(new)..].fill([0, shift, shift, shift, pooled]);
        }
        let mut inputs = TensorMap::new().with(POSITION_IDS, position_ids.as_flattened());
        inputs.insert(INPUT_EMBEDDINGS, Data::spliced(new * width * size_of::<f32>(), embeddings));
        inputs
    }
}
