//! AsyncAPI documents, as the official parser reads them.

use std::{
    collections::BTreeMap,
    fs,
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use postroad::{
    App, AsyncApi, ErrorKind, Event, Json, Request, Router, Schema, State, Subject, subject,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::shop::{GetQuote, OrderPlaced, Ping, Quote};

fn stdout_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Where the parser is installed. It is fetched again only when the lock file changes.
static PARSER: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("asyncapi-parser");
    let lock = include_str!("parser/package-lock.json");
    let installed = directory.join("node_modules/.installed");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("check.cjs"), include_str!("parser/check.cjs")).unwrap();
    if !fs::read_to_string(&installed).is_ok_and(|installed| installed == lock) {
        fs::write(directory.join("package.json"), include_str!("parser/package.json")).unwrap();
        fs::write(directory.join("package-lock.json"), lock).unwrap();
        let install = ["ci", "--ignore-scripts", "--no-audit", "--no-fund"];
        stdout_of(Command::new("npm").args(install).current_dir(&directory));
        fs::write(installed, lock).unwrap();
    }
    directory
});

fn parse(document: &Value) -> Value {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(document.to_string().as_bytes()).unwrap();
    input.rewind().unwrap();
    let report = stdout_of(Command::new("node").arg(PARSER.join("check.cjs")).stdin(input));
    serde_json::from_slice(&report).unwrap()
}

async fn nothing() {}

async fn quote(_: Json<GetQuote>) -> Json<Quote> {
    Json(Quote { cents: 0 })
}

fn shop() -> Value {
    let routes = Router::new()
        .answer(quote)
        .nest("payment", Router::new().event("*", nothing))
        .merge(Router::new().request("legacy", nothing).transport("old"));
    let app = App::builder("shop").routes(routes);
    app.asyncapi("1.2.0").publishes::<OrderPlaced>().calls::<Ping>().document().unwrap()
}

#[test]
fn the_parser_finds_what_the_app_receives_replies_and_sends() {
    let document = shop();
    let operations = json!({
        "receive.price.quote": { "fields": ["items"], "reply": ["cents"] },
        "receive.payment._": { "fields": [] },
        "receive.legacy": { "fields": [], "reply": [] },
        "send.order.placed": { "fields": ["id", "note"] },
        "send.ping": { "fields": [], "reply": [] },
    });
    assert_eq!(parse(&document), json!({ "errors": [], "operations": operations }));
    assert_eq!(document["info"], json!({ "title": "shop", "version": "1.2.0" }));
    assert_eq!(document["channels"]["payment._"]["address"], "payment.{any1}");
    assert_eq!(document["channels"]["legacy"]["x-postroad-transport"], "old");
}

#[test]
fn the_parser_refuses_a_broken_document() {
    let mut dangling = shop();
    dangling["components"]["schemas"] = json!({});
    let mut misspelt = shop();
    misspelt["operations"]["send.ping"]["action"] = "publish".into();
    for (document, place) in [(dangling, "payload"), (misspelt, "action")] {
        let errors = parse(&document)["errors"].to_string();
        assert!(errors.contains(place), "{errors}");
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind")]
enum Größe {
    Leaf { pair: (u8, String), any: Value },
    Branch { children: BTreeMap<String, Größe>, parent: Option<Box<Größe>> },
}

impl Event for Größe {
    const SUBJECT: Subject = subject!("größe/~{x}#?%20");
    const SCHEMA: Schema = Schema::of::<Self>();
}

impl Request for Größe {
    const SUBJECT: Subject = subject!("same");
    const SCHEMA: Schema = Schema::of::<Value>();
    const REPLY_SCHEMA: Schema = Schema::of::<(Quote, Vec<Self>)>();
    type Reply = (Quote, Vec<Self>);
}

#[test]
fn awkward_names_and_types_give_a_valid_document() {
    let patterns = ["a.*", "a._", "*", "*.b.*", "same", "same.reply", "a/b~c%d", "a:b c"];
    let [valid @ .., invalid] = patterns;
    let routes = valid.iter().fold(Router::new(), |routes, name| routes.event(name, nothing));
    let routes = routes.on(|_: State<u8>, _: Json<Größe>| async {}).event("same", nothing);
    let api = AsyncApi::new("odd", "1").routes::<u8>(&routes).publishes::<Größe>().calls::<Größe>();
    let document = api.document().unwrap();

    let report = parse(&document);
    assert_eq!(report["errors"], json!([]), "{document:#}");
    assert_eq!(report["operations"].as_object().unwrap().len(), valid.len() + 3);
    assert!(!document.to_string().contains("prefixItems"), "draft 7 has no such keyword");

    let refused = api.routes::<()>(&Router::new().event(invalid, nothing)).document().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidSubject);
}
