//! A service's position, when Kafka drops its commits or its records.

use postroad::{Admin, App, Bytes, Counter};
use postroad_core::Outlet;
use postroad_testbed::{Kafka, eventually, eventually_async};

use crate::support::{Raw, Seen, app, backlog, count, fresh_name, logged, stop, transport};

/// A namespace whose event topic has one partition.
struct Shop<'a> {
    raw: Raw<'a>,
    namespace: String,
    sender: App,
}

impl<'a> Shop<'a> {
    async fn open(kafka: &'a Kafka) -> Self {
        let namespace = fresh_name();
        let sender = app("sender", &namespace, transport(kafka).partitions(1));
        Self { raw: Raw(kafka), sender: sender.start().await.unwrap(), namespace }
    }

    fn topic(&self) -> String {
        format!("{}.event.job", self.namespace)
    }

    async fn emit(&self, words: &[&'static str]) {
        for &word in words {
            self.sender.client().emit("job.added", Bytes::from(word)).key("one").await.unwrap();
        }
    }

    async fn start(&self, service: &str, seen: &Seen) -> App {
        let service = app(service, &self.namespace, transport(self.raw.0).partitions(1));
        service.routes(seen.events("job.added")).start().await.unwrap()
    }

    /// Lets the service `worker` handle these events and stop.
    async fn handle(&self, words: &[&'static str]) {
        let seen = Seen::default();
        let worker = self.start("worker", &seen).await;
        self.emit(words).await;
        seen.until(words.len()).await;
        stop([worker]).await;
    }

    /// What `worker` handles up to a last event, and how many losses it reports.
    async fn resume(&self) -> (Vec<String>, u64) {
        let seen = Seen::default();
        let worker = self.start("worker", &seen).await;
        self.emit(&["last"]).await;
        eventually("the last event", || seen.bodies().contains(&"last".into())).await;
        let losses = count(&worker, Counter::DataLosses);
        stop([worker]).await;
        (seen.bodies(), losses)
    }
}

#[tokio::test]
async fn positions_outlast_the_shortest_retention_of_offsets() {
    let kafka = Kafka::builder().long_lived().property("offsets.retention.minutes", "1");
    let kafka = kafka.property("offsets.retention.check.interval.ms", "1000").start();
    let (shop, seen) = (Shop::open(&kafka).await, Seen::default());
    let running = shop.start("running", &seen).await;
    shop.handle(&["handled"]).await;
    let group = format!("{}.service.worker", shop.namespace);
    let has_expired = async || {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        shop.raw.commit_of(&group, &shop.topic(), 0).0.is_none()
    };
    eventually_async("the stopped service's commit expires", has_expired).await;

    shop.emit(&["missed"]).await;
    assert_eq!(backlog(&shop.sender, "worker", "job").await, 1);
    assert_eq!(shop.resume().await, (vec!["missed".into(), "last".into()], 0));
    seen.until(3).await;
    assert_eq!(seen.bodies(), ["handled", "missed", "last"]);
    assert_eq!(count(&running, Counter::DataLosses), 0);
    stop([running, shop.sender]).await;
}

#[tokio::test]
async fn a_gap_is_counted_once_with_or_without_the_groups_commits() {
    for loses_commits in [false, true] {
        let shop = Shop::open(Kafka::shared()).await;
        shop.handle(&["handled"]).await;
        shop.emit(&["expired", "kept"]).await;
        shop.raw.delete_records(&shop.topic(), 2).await;
        if loses_commits {
            shop.raw.delete_group(&format!("{}.service.worker", shop.namespace)).await;
        }
        assert_eq!(shop.resume().await, (vec!["kept".into(), "last".into()], 1));
        assert_eq!(shop.resume().await, (vec!["last".into()], 0));
        stop([shop.sender]).await;
    }
}

#[tokio::test]
async fn a_position_skips_nothing_in_a_topic_that_was_made_anew() {
    let mut shop = Shop::open(Kafka::shared()).await;
    shop.handle(&["old"]).await;
    shop.raw.delete(&[shop.topic()]).await;
    eventually("the topic is gone", || !shop.raw.topics(&shop.namespace).contains(&shop.topic()))
        .await;
    let sender = app("sender", &shop.namespace, transport(shop.raw.0).partitions(1));
    stop([std::mem::replace(&mut shop.sender, sender.start().await.unwrap())]).await;
    shop.emit(&["first", "second"]).await;
    assert_eq!(shop.resume().await.0, ["first", "second", "last"]);
    stop([shop.sender]).await;
}

#[tokio::test]
async fn a_first_start_says_how_far_back_the_history_reaches() {
    let shop = Shop::open(Kafka::shared()).await;
    shop.emit(&["expired", "kept"]).await;
    shop.raw.delete_records(&shop.topic(), 1).await;
    assert_eq!(shop.resume().await, (vec!["kept".into(), "last".into()], 0));
    assert_eq!(logged(&[&shop.topic(), "reaches back"]), 1);
    stop([shop.sender]).await;
}

#[tokio::test]
async fn hand_overs_wait_for_their_pattern_and_those_that_expire_are_counted() {
    let (shop, seen) = (Shop::open(Kafka::shared()).await, Seen::default());
    shop.handle(&[]).await;
    let rolled_back = app("worker", &shop.namespace, transport(shop.raw.0).partitions(1));
    let rolled_back = rolled_back.routes(seen.events("job.other")).start().await.unwrap();
    shop.emit(&["expired", "kept"]).await;
    eventually("both are set aside", || count(&rolled_back, Counter::EventsHandedOver) == 2).await;
    assert_eq!(backlog(&shop.sender, "worker", "(hand-over job.added)").await, 2);
    stop([rolled_back]).await;

    shop.raw.delete_records(&format!("{}.handover.worker.job.added", shop.namespace), 1).await;
    let worker = shop.start("worker", &seen).await;
    seen.until(1).await;
    assert_eq!((seen.bodies(), count(&worker, Counter::DataLosses)), (vec!["kept".into()], 1));
    stop([worker, shop.sender]).await;
}

#[tokio::test]
async fn events_for_a_service_that_never_ran_are_shown_until_it_is_removed() {
    let shop = Shop::open(Kafka::shared()).await;
    shop.handle(&[]).await;
    let (client, typo) = (shop.sender.client(), format!("{}.wroker_2", shop.namespace));
    for service in [&typo, &typo, "worker"] {
        client.to(service).emit("job.added", ()).await.unwrap();
    }
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    for (service, is_unknown) in [(&*typo, true), ("worker", false), ("nobody", false)] {
        assert_eq!(operations.is_unknown_target(service).await.unwrap(), is_unknown, "{service}");
    }
    assert_eq!(backlog(&shop.sender, &typo, "(inbox)").await, 2);
    Admin::new(&client).remove_service(&typo).await.unwrap();
    assert_eq!(Admin::new(&client).status().await.unwrap().len(), 1);
    stop([shop.sender]).await;
}
