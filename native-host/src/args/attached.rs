//! Images and sound for a prompt, and the encoders that take them.

use std::path::PathBuf;

use clap::Args;
use lanecast::Result;
use lanecast::internal::{Files, OpenModel, Wanted};

use crate::{console, files, host};

#[derive(Args)]
pub struct Attached {
    /// An image file; repeatable. It starts a chat's first message, or takes a placeholder's place in a raw text
    #[arg(long, value_name = "F")]
    image: Vec<PathBuf>,
    /// A sound or video file; repeatable, and placed as an image is
    #[arg(long, value_name = "F")]
    audio: Vec<PathBuf>,
    #[command(flatten)]
    mmproj: Mmproj,
}

#[derive(Args)]
pub struct Mmproj {
    /// The file with the encoders, named as a model is [default: the model's own, or the mmproj beside it]
    #[arg(id = "mmproj", long, value_name = "F")]
    pub name: Option<String>,
    /// Whether VisionPsy stretches each image to its largest size; its Flash model needs `false` [default: as the file says]
    #[arg(long, value_name = "BOOL")]
    pub image_upscale: Option<bool>,
}

impl Attached {
    pub fn is_empty(&self) -> bool {
        self.image.is_empty() && self.audio.is_empty()
    }

    /// The model with the encoders that the files need, and the files. A named `mmproj` is checked even without any.
    pub async fn open(&self, model: &str) -> Result<(OpenModel, Files)> {
        let read = |paths: &[PathBuf]| paths.iter().map(|path| files::read(path)).collect::<Result<Vec<_>>>();
        let files = Files { images: read(&self.image)?, audio: read(&self.audio)? };
        let needed = Wanted { images: !self.image.is_empty(), audio: !self.audio.is_empty() };
        let opened = match (self.is_empty(), &self.mmproj.name) {
            (true, None) => host::open(model).await?,
            (true, Some(_)) => self.mmproj.open(model, Wanted::ALL).await?,
            (false, _) => self.mmproj.open(model, needed).await?,
        };
        Ok((opened, files))
    }
}

impl Mmproj {
    /// The model with the wanted encoders of this file, or else its own.
    pub async fn open(&self, model: &str, wanted: Wanted) -> Result<OpenModel> {
        let opened = host::open(model).await?;
        let mmproj = match &self.name {
            Some(name) => Some(host::locate(name, &console::reporter()).await?),
            None => None,
        };
        opened.with_mmproj(mmproj, wanted, self.image_upscale).await
    }
}
