//! Phonemes from the `espeak-ng` program. It is under the GPL, so it is never linked.

use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use futures_lite::future::yield_now;
use lanecast_base::{Result, ensure, error};
use lanecast_models::audio::piper::clauses;

pub async fn phonemize(text: &str, voice: &str) -> Result<String> {
    let mut phonemes = String::new();
    for clause in clauses(text) {
        phonemes += run(&clause.text, voice)?.trim();
        phonemes += clause.ending;
        // Other requests go on meanwhile.
        yield_now().await;
    }
    Ok(phonemes)
}

fn run(text: &str, voice: &str) -> Result<String> {
    let failed = |cause: std::io::Error| match cause.kind() {
        ErrorKind::NotFound => {
            error!(NotFound, "a Piper voice needs eSpeak NG for its phonemes; install it, with espeak-ng on the PATH")
        }
        _ => error!(Io, "espeak-ng: {cause}"),
    };
    let mut command = Command::new("espeak-ng");
    command.args(["-q", "--ipa", "-b", "1", "--stdin", "-v", voice]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(failed)?;
    // It reads all before it writes. If it ends before that, its own message says why.
    _ = child.stdin.take().map(|mut input| writeln!(input, "{text}"));
    let output = child.wait_with_output().map_err(failed)?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), Io, "espeak-ng failed for the voice {voice}: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
