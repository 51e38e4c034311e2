//! Emitting each value of a file.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    fs::File,
    future::ready,
    io,
    path::Path,
};

use futures::{Stream, StreamExt, stream};
use postroad::{Error, ErrorKind, Result};
use tokio::sync::mpsc;

use super::{
    Template,
    values::{Value, Values, at_line},
};
use crate::{
    failure::{Failure, Outcome},
    text::{Output, counted, terminal},
};

pub fn open(path: &Path, max_size: usize) -> Outcome<Values> {
    if path == Path::new("-") {
        return Ok(Values::new(io::stdin(), max_size));
    }
    match File::open(path) {
        Ok(file) => Ok(Values::new(file, max_size)),
        Err(cause) => Err(Failure::io(format_args!("cannot open {}", path.display()), &cause)),
    }
}

pub async fn emit_each(values: Values, from_line: u64, template: &Template) -> Outcome {
    let input_fault = Cell::new(None);
    let lines_under_way = RefCell::new(VecDeque::new());
    let signal = postroad::stop_signal()?;
    let interruption = async {
        signal.await;
        input_fault.set(Some(Error::new(ErrorKind::Shutdown, "stopped by a signal")));
    };
    let is_skipped = move |value: &Result<Value>| {
        ready(value.as_ref().is_ok_and(|value| value.line < from_line))
    };
    let events =
        read_ahead(values).skip_while(is_skipped).take_until(interruption).scan((), |(), value| {
            let event = value.and_then(|Value { line, json }| {
                lines_under_way.borrow_mut().push_back(line);
                template.event(json).map_err(|error| at_line(line, &error))
            });
            ready(event.map_err(|error| input_fault.set(Some(error))).ok())
        });
    let mut results = template.client.emit_stream(events);

    let progress = terminal::progress_beside_output("events sent", None);
    let (mut output, mut sent, mut first_error) = (Output::new(), 0, None);
    let (mut printed, mut sent_later) = (Ok(()), 0);
    loop {
        let result = match output.next_of(&mut results).await {
            Ok(Some(result)) => result,
            Ok(None) => break,
            // The ids are a by-product: the file is emitted whether or not they are read.
            Err(failure) => {
                printed = printed.and(Err(failure));
                continue;
            }
        };
        let line = lines_under_way.borrow_mut().pop_front().unwrap_or_default();
        match result {
            Ok(id) => {
                sent += 1;
                sent_later += u64::from(first_error.is_some());
                progress.inc(1);
                if printed.is_ok() {
                    output.push(format!("{id}\n").as_bytes());
                }
            }
            Err(error) => drop(first_error.get_or_insert((line, error))),
        }
    }
    printed = printed.and(output.flush().await);
    let mut so_far = format!("{} already sent", counted(sent, "event"));
    let Some((line, error)) = first_error else {
        let outcome = input_fault.take().map_or(printed, |error| Err(error.into()));
        return outcome.map_err(|failure| failure.after(so_far));
    };
    if sent_later > 0 {
        so_far += &format!(", {sent_later} of them from later lines");
    }
    let failure = Failure::from(at_line(line, &error));
    Err(failure.after(format_args!("{so_far}; resume with --from-line {line}")))
}

/// Reads on a thread of its own, a little ahead of the broker.
fn read_ahead(mut values: Values) -> impl Stream<Item = Result<Value>> {
    let (sender, mut batches) = mpsc::channel::<Vec<Result<Value>>>(2);
    std::thread::spawn(move || {
        loop {
            let mut whole = Vec::new();
            let goes_on = values.read_into(&mut whole);
            let batch = whole.into_iter().map(Ok).chain(goes_on.clone().err().map(Err));
            if sender.blocking_send(batch.collect()).is_err() || !goes_on.unwrap_or(false) {
                return;
            }
        }
    });
    stream::poll_fn(move |cx| batches.poll_recv(cx)).flat_map(stream::iter)
}
