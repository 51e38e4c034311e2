//! Standard error: notes, logs, progress and questions. Text that others wrote stays text.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::failure::{Failure, Outcome};

/// Whether a terminal would obey `c`: controls, line separators and changes of writing direction.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with every unsafe character spelled out, as in `\n` or `\u{1b}`.
pub fn one_line(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    Cow::Owned(shown)
}

/// Like [`one_line`], but keeps line ends.
pub fn lines(text: &str) -> String {
    text.lines().map(one_line).collect::<Vec<_>>().join("\n")
}

/// Prints one line. Unlike `eprintln!`, it does not panic if nobody reads it.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", one_line(&text.to_string())).as_bytes());
}

/// Logs warnings and errors, or what `RUST_LOG` asks for.
pub fn start_logging(is_service: bool) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    // The command's handlers log nothing, so a span for each message would only slow them.
    let mut silenced = vec!["postroad::message=off"];
    // A command that a script runs again and again must not repeat advice about the broker.
    if !is_service {
        silenced.push("postroad::persistence=off");
    }
    let silenced = silenced.into_iter().filter_map(|directive| directive.parse().ok());
    tracing_subscriber::fmt()
        .with_env_filter(silenced.fold(filter.from_env_lossy(), EnvFilter::add_directive))
        .with_ansi(false)
        .with_target(false)
        .with_writer(|| LogRecord)
        .init();
}

/// Takes each record in one write.
struct LogRecord;

impl Write for LogRecord {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(record).trim_end());
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A count of `things`, with a bar if their number is known. Only a terminal shows it.
pub fn progress(things: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {human_pos}/{human_len} {msg}, {eta}"),
        None => (ProgressBar::no_length(), "{spinner} {human_pos} {msg}, {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_message(things).with_finish(ProgressFinish::AndClear)
}

/// Shows that work which counts nothing goes on.
pub fn spinner(doing: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(doing);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(200));
    }
    spinner
}

/// Like [`progress`], for work that prints: on a terminal its own lines show that it goes on.
pub fn progress_beside_output(things: &'static str, total: Option<u64>) -> ProgressBar {
    if io::stdout().is_terminal() { ProgressBar::hidden() } else { progress(things, total) }
}

/// Asks before data is deleted. `action` completes "this would …".
pub fn confirm(action: impl Display) -> Outcome {
    if !io::stdin().is_terminal() {
        return Err(Failure::Misuse(format!("this would {action}: pass --yes to go ahead")));
    }
    let question = format!("This will {action}. Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stderr()
        .write_all(one_line(&question).as_bytes())
        .and_then(|()| io::stdin().read_line(&mut answer))
        .map_err(|cause| Failure::io("cannot ask", &cause))?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(postroad::Error::custom("DECLINED", "nothing was deleted").into()),
    }
}
