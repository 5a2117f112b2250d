//! Results go to standard output, all else to standard error.
//!
//! A model's output and the names in its files are not trusted: no control character of theirs
//! reaches a terminal, which would take it as a command.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::LazyLock;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lanecast::internal::Reporter;
use lanecast::internal::native::io_error;
use lanecast::{Code, Error, Report, Result};

static LOADING: LazyLock<ProgressBar> =
    LazyLock::new(|| progress_bar("loading {wide_bar} {bytes}/{total_bytes} {eta}"));

thread_local! {
    /// One for a model with its encoders and its draft model, so that their files add up.
    static REPORTER: Reporter = Reporter::new(show);
}

pub fn print(text: &str) -> Result<()> {
    write(if io::stdout().is_terminal() { escape(text, &['\n', '\t']) } else { text.into() }.as_bytes())
}

pub fn write(bytes: &[u8]) -> Result<()> {
    end_loading();
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        // The reader has all it wants, as in `lanecast chat … | head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        written => written.map_err(io_error(Path::new("standard output"))),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string(value).map_err(|cause| Error::new(Code::Internal, cause.to_string()))? + "\n"))
}

/// One line on standard error.
pub fn say(line: &str) {
    _ = writeln!(io::stderr(), "{}", escape(line, &[]));
}

/// The next line of input that is not blank; `None` at its end.
pub fn ask() -> Result<Option<String>> {
    loop {
        if io::stdin().is_terminal() {
            _ = write!(io::stderr(), "> ");
        }
        match io::stdin().lines().next().transpose().map_err(io_error(Path::new("standard input")))? {
            Some(line) if line.trim().is_empty() => {}
            line => return Ok(line),
        }
    }
}

/// Shows a progress bar while a model loads, if standard error is a terminal.
pub fn reporter() -> Reporter {
    REPORTER.with(Reporter::clone)
}

fn show(report: Report) {
    match report {
        Report::Progress { loaded, total, .. } if loaded == total => end_loading(),
        Report::Progress { loaded, total, .. } => LOADING.update(|state| {
            state.set_len(total);
            state.set_pos(loaded);
        }),
        Report::Detail { .. } => {}
        Report::Note { message } => aside(&LOADING, &format!("note: {message}")),
        Report::Warning { message } => aside(&LOADING, &format!("warning: {message}")),
    }
}

/// Takes that bar away. A command may fail, or need only a part of a file.
pub fn end_loading() {
    if LOADING.length().is_some() && !LOADING.is_finished() {
        LOADING.finish_and_clear();
    }
}

/// Shows a progress bar while a prompt takes more than one step, if standard error is a terminal.
pub fn prompt_progress() -> impl FnMut(usize, usize) {
    let bar = progress_bar("prompt {wide_bar} {pos}/{len} tokens {eta}");
    let mut first = None;
    move |done, total| match *first.get_or_insert(done) {
        _ if done == total && bar.length().is_some() => bar.finish_and_clear(),
        first if first < done && done < total => bar.update(|state| {
            state.set_len(total as u64);
            state.set_pos(done as u64);
        }),
        _ => {}
    }
}

fn progress_bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_finish(ProgressFinish::AndClear).with_style(style)
}

fn aside(bar: &ProgressBar, line: &str) {
    if bar.length().is_some() { bar.suspend(|| say(line)) } else { say(line) }
}

pub fn escape(text: &str, allowed: &[char]) -> String {
    let visible =
        |c: char| if c.is_control() && !allowed.contains(&c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(visible).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn terminal_commands_become_text() {
        assert_eq!(super::escape("é\x1b[2J\u{9b}\n\r", &['\n']), "é\\u{1b}[2J\\u{9b}\n\\r");
    }
}
