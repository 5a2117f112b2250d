//! The `speak` command.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{Args, value_parser};
use lanecast::Result;
use lanecast::internal::native::{draft, io_error};
use lanecast::internal::{CHUNK_FRAMES, SPEECH_RATE, SpeakOptions, Wanted, wav};

use crate::args::{LoadArgs, Mmproj};
use crate::{console, files, host};

#[derive(Args)]
pub struct SpeakArgs {
    /// What to say
    #[arg(long, allow_hyphen_values = true)]
    text: String,
    /// Where to write the sound, or - to stream it to standard output
    #[arg(long, value_name = "OUT.wav")]
    out: PathBuf,
    /// A recording of the voice to speak in; its first 30 seconds count
    #[arg(long, value_name = "F")]
    voice: Option<PathBuf>,
    /// One of a Piper voice's speakers
    #[arg(long, value_name = "NAME")]
    speaker: Option<String>,
    /// How fast a Piper voice speaks, from 0.25 to 4 [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    speed: Option<f64>,
    /// The language of the text, for Qwen3-TTS [default: en]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// 0 draws nothing at random [default: the model's]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Make sampling repeatable
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    /// Stop after this many frames of 80 ms
    #[arg(long, value_name = "N")]
    max_frames: Option<usize>,
    /// How many frames become sound at a time: fewer start sooner, and more end sooner
    #[arg(long, value_name = "N", default_value_t = CHUNK_FRAMES as u8, value_parser = value_parser!(u8).range(1..))]
    chunk_frames: u8,
    #[command(flatten)]
    mmproj: Mmproj,
    #[command(flatten)]
    pub load: LoadArgs,
}

pub async fn run(args: SpeakArgs) -> Result<()> {
    let SpeakArgs {
        text,
        out,
        voice,
        speaker,
        speed,
        language,
        temperature,
        seed,
        max_frames,
        chunk_frames,
        mmproj,
        load,
    } = args;
    let recording = voice.as_deref().map(files::read).transpose()?;
    let options = SpeakOptions { recording, speaker, phonemes: None, language, speed, temperature, seed, max_frames };
    let file = (out != Path::new("-")).then(|| draft(&out)).transpose().map_err(io_error(&out))?;
    let opened = mmproj.open(&load.model, Wanted::ALL).await?;
    let speaker = opened.load_speaker(&load.options(), chunk_frames.into(), host::store()).await?;
    let speech = speaker.prepare(&text, options).await?;
    let Some(mut file) = file else {
        console::write(&wav::header(SPEECH_RATE, None))?;
        return speech.speak(&mut |samples| console::write(&wav::integers(samples))).await;
    };
    let mut data = Vec::new();
    let mut keep = |samples: &[f32]| {
        data.extend(wav::integers(samples));
        Ok(())
    };
    speech.speak(&mut keep).await?;
    let written = file.write_all(&[wav::header(SPEECH_RATE, Some(data.len())), data].concat());
    written.and_then(|()| Ok(file.persist(&out).map(drop)?)).map_err(io_error(&out))
}
