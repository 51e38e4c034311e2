//! Has rustdoc compile every Rust sample in the README and `docs/`.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $module {}
        )*

        #[test]
        fn every_page_with_a_sample_is_compiled() {
            // The last is the documentation of a module.
            let compiled = [$($path,)* "docs/testing.md"];
            for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap() {
                let path = page.unwrap().path();
                let has_sample = std::fs::read_to_string(&path).unwrap().contains("```rust");
                assert!(!has_sample || compiled.iter().any(|known| path.ends_with(known)), "{path:?}");
            }
        }
    };
}

pages! {
    readme: "README.md",
    batches: "docs/batches.md",
    cli: "docs/cli.md",
    configuration: "docs/configuration.md",
    contracts: "docs/contracts.md",
    kafka: "docs/kafka.md",
    metrics: "docs/metrics.md",
    migration: "docs/migration.md",
    nats: "docs/nats.md",
    operations: "docs/operations.md",
    outbox: "docs/outbox.md",
    services: "docs/services.md",
    tracing: "docs/tracing.md",
    transport_trait: "docs/transport-trait.md",
    writing_a_transport: "docs/writing-a-transport.md",
}
