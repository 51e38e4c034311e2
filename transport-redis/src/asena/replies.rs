//! Reading the replies that are published to this process. One that comes while we are not
//! subscribed is lost.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use postroad_compat::asena;
use postroad_core::{Error, ErrorKind, Result};
use redis::aio::PubSubStream;
use tokio::{sync::watch, time::timeout};

use crate::{
    connection::{SILENCE_LIMIT, Subscription},
    fleet::entries::complete_call,
    shared::Shared,
};

/// After so long with no reply, the connection is asked for a sign of life.
const QUIET: Duration = Duration::from_millis(500);
/// How long a connection that was given up may still take to yield each reply that it has.
const LAST_REPLIES: Duration = Duration::from_millis(100);

pub(super) struct ReplyChannel {
    pub name: String,
    is_subscribed: watch::Sender<bool>,
}

impl ReplyChannel {
    pub fn new(reply_prefix: &str) -> Self {
        let name = format!("{reply_prefix}{}", uuid::Uuid::new_v4());
        Self { name, is_subscribed: watch::Sender::default() }
    }

    pub fn is_subscribed(&self) -> bool {
        *self.is_subscribed.borrow()
    }

    /// Returns once a reply would be heard, or fails after `limit`.
    pub async fn subscribed(&self, limit: Duration) -> Result<()> {
        let mut state = self.is_subscribed.subscribe();
        if timeout(limit, state.wait_for(|&is_subscribed| is_subscribed)).await.is_ok() {
            return Ok(());
        }
        let why =
            format_args!("the call was not sent: no subscription to replies within {limit:?}");
        Err(Error::new(ErrorKind::PublishFailed, why))
    }

    pub async fn keep_reading(self: Arc<Self>, shared: Arc<Shared>) {
        let mut vital = shared.vitals.register("the Redis reply subscription");
        loop {
            let subscribed = shared.servers.subscribe(&self.name).await.map_err(Into::into);
            let Some(Subscription { socket, traffic, broken }) = vital.report(subscribed).await
            else {
                continue;
            };
            let (mut sink, mut replies) = socket.split();
            self.is_subscribed.send_replace(true);
            let listen = async {
                while complete_calls(&shared, &mut replies, QUIET).await {
                    tokio::select! {
                        biased;
                        pong = sink.ping::<redis::Value>() => if pong.is_err() { return },
                        () = traffic.silence(SILENCE_LIMIT) => return,
                    }
                }
            };
            broken.run_until_cancelled(listen).await;
            self.is_subscribed.send_replace(false);
            let pause = vital.down("the connection to Redis failed");
            complete_calls(&shared, &mut replies, LAST_REPLIES).await;
            tokio::time::sleep(pause).await;
        }
    }
}

/// Completes calls until none is answered for `quiet`. Returns whether the connection is still open.
async fn complete_calls(shared: &Shared, replies: &mut PubSubStream, quiet: Duration) -> bool {
    loop {
        match timeout(quiet, replies.next()).await {
            Ok(Some(reply)) => {
                let body = reply.get_payload_bytes().to_vec().into();
                complete_call(&shared.calls, asena::read_reply(&body));
            }
            Ok(None) => return false,
            Err(_) => return true,
        }
    }
}
