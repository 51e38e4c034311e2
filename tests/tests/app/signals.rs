//! Signals, sent to a process in which this test binary plays an app.

use std::{env, process::Command, time::Duration};

use postroad::{App, Router};
use postroad_testbed::{Process, eventually};

use crate::support::*;

const PLAYS_THE_APP: &str = "POSTROAD_TEST_PLAYS_THE_APP";

/// Runs the app in the child process, and gives that process in the parent.
async fn play(test: &str, app: impl Future<Output = postroad::Result<()>>) -> Process {
    if env::var_os(PLAYS_THE_APP).is_some() {
        app.await.unwrap();
        std::process::exit(0);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &format!("signals::{test}"), "--nocapture"]).env(PLAYS_THE_APP, "1");
    Process::spawn(&mut command)
}

fn shop() -> postroad::AppBuilder {
    let transport = postroad::transport("memory://").unwrap();
    App::builder("shop").transport(transport).routes(Router::new().event("a", nothing))
}

#[tokio::test]
async fn one_during_the_start_stops_cleanly() {
    let app = shop().on_start(async |_| {
        println!("the start hangs");
        std::future::pending().await
    });
    let process = play("one_during_the_start_stops_cleanly", app.run_until_signal()).await;
    process.wait_for_line("the start hangs");

    process.terminate();

    assert_eq!(process.wait().code(), Some(0), "{}", process.output());
}

#[tokio::test]
async fn a_second_ends_a_process_whose_stop_blocks_its_only_thread() {
    let app = async {
        let app = shop().on_stop(async |_| {
            println!("the stop blocks");
            std::thread::sleep(Duration::from_secs(600));
            Ok(())
        });
        let app = app.start().await?;
        tokio::join!(biased; app.run_until_signal(), async { println!("it runs") }).0
    };
    let process = play("a_second_ends_a_process_whose_stop_blocks_its_only_thread", app).await;
    process.wait_for_line("it runs");
    process.terminate();
    process.wait_for_line("the stop blocks");

    // One that follows the first at once counts as the same request.
    eventually("the process ends", || {
        process.terminate();
        process.status().is_some()
    })
    .await;

    assert_eq!(process.wait().code(), Some(128 + 15));
}
