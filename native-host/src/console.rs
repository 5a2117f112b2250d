//! Results go to standard output, all else to standard error.
//!
//! A model's output and the names in its files are not trusted: no control character of theirs
//! reaches a terminal, which would take it as a command.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lanecast::internal::Reporter;
use lanecast::internal::native::io_error;
use lanecast::{Code, Error, Report, Result};

pub fn print(text: &str) -> Result<()> {
    write(if io::stdout().is_terminal() { escape(text, &['\n', '\t']) } else { text.into() }.as_bytes())
}

pub fn write(bytes: &[u8]) -> Result<()> {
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

/// Shows a progress bar while weights load, if standard error is a terminal.
pub fn reporter() -> Reporter {
    let style = ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    Reporter::new(move |report| match report {
        Report::Progress { loaded, total } if loaded == total => bar.finish_and_clear(),
        Report::Progress { loaded, total } => bar.update(|state| {
            state.set_len(total);
            state.set_pos(loaded);
        }),
        Report::Detail { .. } => {}
        Report::Note { message } => aside(&bar, &format!("note: {message}")),
        Report::Warning { message } => aside(&bar, &format!("warning: {message}")),
    })
}

/// Shows a progress bar while a prompt takes more than one step, if standard error is a terminal.
pub fn prompt_progress() -> impl FnMut(usize, usize) {
    let style = ProgressStyle::with_template("prompt {wide_bar} {pos}/{len} tokens {eta}");
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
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
