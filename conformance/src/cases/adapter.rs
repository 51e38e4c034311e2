//! The rules of the small interface that a run under `Managed` would break only now and then.

use postroad_core::{
    Settings,
    broker::{
        Address, Broker, Capacity, Frame, Outcome, Position, Received, SubscribeOptions,
        Subscription, Wait,
    },
    transport::Identity,
};

use super::prelude::{Bytes, Duration, Rig, join, join_all, millis, sleep};
use crate::Adapter;

const PLENTY: Capacity = Capacity { messages: 512, bytes: 1 << 20 };
const GROUP: &str = "worker";

/// A reader that goes on after the last position that it saw misses nothing.
pub async fn shows_positions_in_order_under_many_writers(rig: &Rig, adapter: &dyn Adapter) {
    const WRITERS: usize = 6;
    const ROUNDS: usize = 30;
    // A large write is still on its way when a small one that began later is done.
    let sizes = |writer| if writer % 2 == 0 { vec![20_000; 8] } else { vec![1] };
    let total = ROUNDS * (0..WRITERS).map(|writer| sizes(writer).len()).sum::<usize>();
    let reader = connect(rig, adapter).await;
    let write = async |writer| {
        let broker = connect(rig, adapter).await;
        for _ in 0..ROUNDS {
            publish(&*broker, &sizes(writer)).await;
        }
    };
    let is_written = std::cell::Cell::new(false);
    let write_all = async {
        join_all((0..WRITERS).map(write)).await;
        is_written.set(true);
    };
    let follow = async {
        let (mut cursor, mut seen) = (0, 0);
        loop {
            let is_last_look = is_written.get();
            let positions = read(&*reader, cursor, PLENTY).await;
            seen += positions.len();
            match positions.last() {
                Some(&last) => cursor = last,
                None if is_last_look => return seen,
                None => sleep(millis(1)).await,
            }
        }
    };
    let ((), seen) = join(write_all, follow).await;
    assert_eq!(seen, total, "a position appeared behind the reader");
}

/// Not even once the address has been trimmed empty.
pub async fn never_uses_a_position_again(rig: &Rig, adapter: &dyn Adapter) {
    let broker = connect(rig, adapter).await;
    publish(&*broker, &[1, 1]).await;
    let last = broker.last(&address()).await.expect("`last` works");
    broker.trim(&address(), last).await.expect("`trim` works");
    assert_eq!(read(&*broker, 0, PLENTY).await, [0; 0], "a trimmed message is still there");
    publish(&*broker, &[1]).await;
    assert_eq!(read(&*broker, last, PLENTY).await.len(), 1, "a position was used again");
}

/// A writer that has slept through a removal cannot replace the key's new value.
pub async fn never_uses_a_version_again(rig: &Rig, adapter: &dyn Adapter) {
    let broker = connect(rig, adapter).await;
    let put =
        async |expected| broker.put("a.key", "value".into(), expected).await.expect("`put` works");
    let first = put(None).await;
    assert!(first.is_some(), "a new key was refused");
    assert_eq!(put(None).await, None, "a key was created twice");
    broker.remove("a.key").await.expect("`remove` works");
    assert_eq!(put(first).await, None, "a key that is gone was replaced");
    assert!(put(None).await.is_some(), "a key that was removed cannot be made again");
    assert_eq!(put(first).await, None, "a version was used again");
}

/// `Managed` trims up to `settled_to`, so it must not pass a message that is not done.
pub async fn is_settled_only_below_what_is_held(rig: &Rig, adapter: &dyn Adapter) {
    let broker = connect(rig, adapter).await;
    let group = subscribe(&*broker).await;
    publish(&*broker, &[1; 4]).await;
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(fetch_one(rig, &*group).await.tag);
    }
    let done = [(held[0].clone(), Outcome::Done), (held[2].clone(), Outcome::Done)];
    group.settle(&done).await.expect("`settle` works");
    let state = broker.group(&address(), GROUP).await.expect("`group` works").expect("it exists");
    assert!(state.settled_to < held[1].position, "`settled_to` has passed a held message");
    assert!(state.settled_to >= held[0].position, "`settled_to` has not passed a done message");
    assert_eq!((state.in_flight, state.unread), (1, 1), "in flight and unread");
}

/// A released message comes again before a new one, as its next delivery.
pub async fn gives_released_messages_first_and_counts_deliveries(rig: &Rig, adapter: &dyn Adapter) {
    let broker = connect(rig, adapter).await;
    let group = subscribe(&*broker).await;
    publish(&*broker, &[1; 4]).await;
    let oldest = read(&*broker, 0, PLENTY).await[0];
    for delivery in 1..=3 {
        let tag = fetch_one(rig, &*group).await.tag;
        assert_eq!(tag.position, oldest, "a new message came before a released one");
        assert_eq!(tag.delivery, delivery, "the count of deliveries");
        group.settle(&[(tag, Outcome::Released)]).await.expect("`settle` works");
    }
}

/// Reads and fetches stop at either limit, and still give a message that is larger by itself.
pub async fn keeps_to_the_capacity(rig: &Rig, adapter: &dyn Adapter) {
    let broker = connect(rig, adapter).await;
    let group = subscribe(&*broker).await;
    for _ in 0..12 {
        publish(&*broker, &[600_000]).await;
    }
    for capacity in
        [PLENTY, Capacity { bytes: 1, ..PLENTY }, Capacity { messages: 2, bytes: 1 << 30 }]
    {
        let read = read(&*broker, 0, capacity).await.len();
        let fetched = group.fetch(capacity, Wait::none()).await.expect("`fetch` works").len();
        assert!((1..=2).contains(&read), "{read} large messages were read for {capacity:?}");
        assert!(
            (1..=2).contains(&fetched),
            "{fetched} large messages were fetched for {capacity:?}"
        );
    }
}

fn address() -> Address {
    Address::of_events("job")
}

async fn connect(rig: &Rig, adapter: &dyn Adapter) -> Box<dyn Broker> {
    let mut settings = Settings::default();
    settings.namespace = rig.namespace.as_str().into();
    let identity = Identity::new("checker", settings).expect("the settings are valid");
    let connector = adapter.connector();
    rig.eventually("the adapter connects", async || connector.connect(&identity).await).await
}

async fn subscribe(broker: &dyn Broker) -> Box<dyn Subscription> {
    let options = SubscribeOptions::new(GROUP, Duration::from_secs(600));
    broker.subscribe(&address(), &options).await.expect("`subscribe` works")
}

/// Publishes one batch, with a body of each of these sizes.
async fn publish(broker: &dyn Broker, sizes: &[usize]) {
    let frame = |&size: &usize| Frame::new([("name", "value")], Bytes::from(vec![7; size]));
    let frames = Vec::from_iter(sizes.iter().map(frame));
    broker.publish(&address(), &frames).await.expect("`publish` works");
}

async fn read(broker: &dyn Broker, after: Position, capacity: Capacity) -> Vec<Position> {
    let messages = broker.read(&address(), after, capacity, Wait::none()).await;
    messages.expect("`read` works").iter().map(|message| message.position).collect()
}

async fn fetch_one(rig: &Rig, group: &dyn Subscription) -> Received {
    rig.eventually("a message is fetched", async || {
        let fetched = group.fetch(Capacity { messages: 1, ..PLENTY }, Wait::none()).await;
        fetched.expect("`fetch` works").pop().ok_or("there was none")
    })
    .await
}
