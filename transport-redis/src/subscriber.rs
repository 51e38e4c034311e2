//! Reading replies that are published, as Asena's are. What comes with no subscriber is lost.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use postroad_core::{Error, ErrorKind, Result};
use redis::aio::PubSubStream;
use tokio::time::timeout;

use crate::{
    connection::{PATIENCE, Subscription},
    hub::Hub,
};

/// After so long with no reply, the connection is asked for a sign of life.
const QUIET: Duration = Duration::from_millis(500);
/// How long a connection that was given up may still take to yield each reply that it has.
const LAST_REPLIES: Duration = Duration::from_millis(100);

pub(crate) async fn read(hub: Arc<Hub>) {
    let mut vital = hub.vitals.register("the Redis reply subscription");
    loop {
        let subscribed = hub.servers.subscribe(&hub.reply_address).await.map_err(Into::into);
        let Some(Subscription { socket, traffic, broken }) = vital.report(subscribed).await else {
            continue;
        };
        let (mut sink, mut replies) = socket.split();
        hub.is_subscribed.send_replace(true);
        let listen = async {
            while deliver(&hub, &mut replies, QUIET).await {
                tokio::select! {
                    biased;
                    pong = sink.ping::<redis::Value>() => if pong.is_err() { return },
                    () = traffic.silence(PATIENCE) => return,
                }
            }
        };
        broken.run_until_cancelled(listen).await;
        hub.is_subscribed.send_replace(false);
        let pause = vital.down("the connection to Redis failed");
        deliver(&hub, &mut replies, LAST_REPLIES).await;
        tokio::time::sleep(pause).await;
    }
}

/// Completes calls until none is answered for `quiet`. Returns whether the connection is still open.
async fn deliver(hub: &Hub, replies: &mut PubSubStream, quiet: Duration) -> bool {
    loop {
        match timeout(quiet, replies.next()).await {
            Ok(Some(reply)) => hub.complete_call(&reply.get_payload_bytes().to_vec().into()),
            Ok(None) => return false,
            Err(_) => return true,
        }
    }
}

/// Returns once a reply would be heard.
pub(crate) async fn ready(hub: &Hub) -> Result<()> {
    let (mut state, limit) = (hub.is_subscribed.subscribe(), hub.identity.settings.publish_timeout);
    if timeout(limit, state.wait_for(|&is_subscribed| is_subscribed)).await.is_ok() {
        return Ok(());
    }
    let why = format_args!("the call was not sent: no subscription to replies within {limit:?}");
    Err(Error::new(ErrorKind::PublishFailed, why))
}
