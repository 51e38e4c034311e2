//! A fleet allows names that the native format does not.

use postroad::{Admin, App, ErrorKind, Router};
use postroad_redis::RedisTransport;
use postroad_testbed::{eventually, eventually_async};

use super::{Fleet, Seen, letters, replay_all};

const NAMES: [&str; 4] = ["BunSane Application", "prod:orders", "@shop/{örders}", "50%20 off"];

#[tokio::test]
async fn a_bunsane_app_of_any_name_is_addressed_and_replaced() {
    let fleet = Fleet::bunsane();
    let web = fleet.sender("web").await;
    for name in NAMES {
        let (inbox, seen) = (format!("remote:{name}"), Seen::default());
        fleet.create_group(&inbox, name);
        web.client().to(name).emit("cart.closed", &1).await.unwrap();
        fleet.run::<()>("XGROUP", ("SETID", &inbox, name, "$"));
        let unread = web.client().to(name).emit("cart.closed", &2).await.unwrap();

        let app = fleet.service(name, &seen).await;
        assert_eq!(web.client().to(name).send::<u8>("price.echo", &3).await.unwrap(), 3);
        seen.of(&unread.to_string()).await;
        assert_eq!(seen.now().len(), 2, "{name} did not go on where its group stopped");
        app.client().to("web").emit("cart.closed", ()).await.unwrap();
        assert_eq!(fleet.stored("remote:web").pop().unwrap().json("data")["sourceApp"], name);

        web.client().to(name).emit("mail.send", &4).await.unwrap();
        letters(&web, name, 1).await;
        assert_eq!(replay_all(&web, name).await.done, 1);
        seen.at_least(6).await;
    }
}

#[tokio::test]
async fn a_service_of_any_name_has_a_status_and_hands_events_over() {
    for fleet in [Fleet::bunsane(), Fleet::asena()] {
        let web = fleet.sender("web").await;
        let admin = Admin::new(&web.client());
        for name in NAMES {
            let seen = Seen::default();
            fleet.service(name, &seen).await.shutdown().await.unwrap();
            let older = fleet.app(name).routes(Router::new().event("mail.send", async || {}));
            let _older = older.start().await.unwrap();
            let client =
                if fleet.addresses_everything { web.client().to(name) } else { web.client() };
            let id = client.emit("cart.closed", &1).await.unwrap();

            let status = async || {
                let mut all = admin.status().await.unwrap().into_iter();
                all.find(|status| status.service == name).unwrap()
            };
            let waits_in_hand_over = async || {
                let backlogs = status().await.backlogs;
                let unsettled = backlogs.iter().filter(|own| own.unread + own.in_hand > 0);
                unsettled.map(|own| &*own.source).eq(["(hand-over cart.*)"])
            };
            eventually_async("the hand-over", waits_in_hand_over).await;
            let status = status().await;
            assert_eq!((status.patterns.len(), status.replicas.len()), (2, 1), "{name}");

            let _newer = fleet.service(name, &seen).await;
            eventually(name, || seen.now().iter().any(|(run, _)| *run.id() == id)).await;
        }
    }
}

#[tokio::test]
async fn the_advice_to_destroy_a_group_can_be_pasted() {
    let fleet = Fleet::bunsane();
    let web = fleet.sender("web").await;
    for name in NAMES.into_iter().chain(["Joe's \"shop\"", r"a\b $HOME"]) {
        let inbox = format!("remote:{name}");
        fleet.create_group(&inbox, name);
        fleet.remove_idle_service(&Admin::new(&web.client()), &inbox, name).await;
    }
}

#[tokio::test]
async fn the_rule_for_names_is_each_transports_own() {
    let fleet = Fleet::bunsane();
    for name in ["*", "two\nlines", &"x".repeat(256)] {
        let error = fleet.app(name).start().await.unwrap_err();
        assert!(error.message().contains("1 to 255 bytes"), "{error}");
    }
    let native = || RedisTransport::new(&fleet.redis.url()).unwrap();
    let both = fleet.app("prod:orders").named_transport("native", native());
    assert!(both.start().await.unwrap_err().message().contains("1 to 64"));
    let web = App::builder("web").transport(native()).start().await.unwrap();
    let error = web.client().to("prod:orders").emit("cart.closed", ()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidTarget);
}
