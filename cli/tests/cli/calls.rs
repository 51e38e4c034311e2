use postroad::{HandlerError, Router};
use serde_json::json;

use crate::sandbox::{Sandbox, fails, stop, succeeds};

#[tokio::test(flavor = "multi_thread")]
async fn a_command_may_fill_every_pipe_before_it_reads() {
    let sandbox = Sandbox::on_redis();
    let script = "head -c 300000 /dev/zero >&2; head -c 200000 /dev/zero; cat";
    let _server = sandbox.start_with_script("serve big --service echo", script);
    let app = sandbox.app("caller").start().await.unwrap();
    let payload = postroad::Bytes::from(vec![b'x'; 700_000]);
    let reply: postroad::Bytes = app.client().send_as("big", payload.clone()).await.unwrap();
    assert!(reply.len() == 900_000 && reply.ends_with(&payload));
}

#[test]
fn a_failing_command_is_explained_in_the_responders_log_alone() {
    let sandbox = Sandbox::on_redis();
    let script = r#"case $POSTROAD_SUBJECT in
        endless) yes;;
        slow) sleep 60;;
        pretty) printf '{\n "a": 1\n}\n';;
        *) printf 'ledger \033[2Jlocked' >&2; exit 1;;
    esac"#;
    let words = "serve endless slow pretty broken --service shop --drain 0s";
    let server = sandbox.start_with_script(words, script);
    let broken = sandbox.spawn("send broken", &[]);
    fails(&broken, 1, "HANDLER_ERROR");
    assert!(!broken.output().contains("ledger"));
    assert!(server.wait_for_line("ledger").contains(r"\u{1b}[2Jlocked"));
    fails(&sandbox.spawn("send endless", &[]), 1, "TOO_LARGE");
    fails(&sandbox.spawn("send slow --timeout 250ms", &[]), 1, "TIMEOUT");
    assert_eq!(succeeds(&sandbox.spawn("send pretty", &[])), "{\"a\":1}\n");
    stop(&server);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handlers_own_error_is_shown_whole_and_as_text() {
    let sandbox = Sandbox::on_redis();
    let refuse = async || -> Result<(), _> {
        Err(HandlerError::new("SOLD_OUT", "none \u{9b}left").extension("stock", json!(0)))
    };
    let _shop =
        sandbox.app("shop").routes(Router::new().request("buy", refuse)).start().await.unwrap();
    let expected = r#"error: SOLD_OUT: none \u{9b}left (from shop) {"stock":0}"#;
    fails(&sandbox.spawn("send buy", &[]), 1, expected);
}
