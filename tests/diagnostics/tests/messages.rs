//! What the compiler says about common mistakes. `TRYBUILD=overwrite` writes the messages anew.

#[test]
fn each_mistake_gets_a_message_that_says_what_to_change() {
    trybuild::TestCases::new().compile_fail("tests/mistakes/*.rs");
}
