//! `postroad send`.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use clap::Args;
use postroad::Bytes;

use crate::{
    broker::Broker,
    failure::Outcome,
    message::MessageArgs,
    text::{Output, json, terminal},
};

/// Call a subject and print the reply
#[derive(Args)]
#[command(after_help = r#"Examples:
  postroad send order.get '{"id":1}'
  postroad send cache.clear --to search --timeout 2s"#)]
pub struct Send {
    #[command(flatten)]
    message: MessageArgs,
    /// How long to wait for the reply [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

impl Send {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let Self { message, timeout } = self;
        let (payload, headers) = (message.payload()?, message.headers()?);
        let exchange = async |client| {
            let client = message.addressed(client);
            let mut call = client.send_as(message.unchecked_subject(), payload).headers(&headers);
            if let Some(timeout) = timeout {
                call = call.timeout(timeout);
            }
            print_reply(&call.await?).await
        };
        broker.with_client(exchange).await
    }
}

async fn print_reply(reply: &Bytes) -> Outcome {
    let shown = if json::is_json(reply) {
        let mut line = Vec::new();
        json::compact(reply, &mut line);
        json::end_line(line)
    } else if io::stdout().is_terminal() {
        format!("{}\n", terminal::lines(String::from_utf8_lossy(reply).trim_end())).into_bytes()
    } else {
        reply.to_vec()
    };
    Output::print(&shown).await
}
