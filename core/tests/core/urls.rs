//! Reading a broker's URL.

use postroad_core::{
    Error, ErrorKind,
    transport::{BrokerUrl, UrlError},
};
use proptest::proptest;

#[test]
fn a_url_gives_all_its_parts_decoded() {
    let text =
        " Redis+Cluster://a%20b:p%40s+s:/@x@One,[::1]:7,[::2]/my%2Fdb//3?b=1%262&&a%2Eb=x=y&c= ";
    let url = BrokerUrl::parse(text).unwrap();
    assert_eq!(url.scheme, "redis+cluster");
    assert_eq!((url.user.as_deref(), url.password.as_deref()), (Some("a b"), Some("p@s+s:/@x")));
    let addresses: Vec<_> = url.hosts.iter().map(|host| host.address(9)).collect();
    assert_eq!(addresses, ["one:9", "[::1]:7", "[::2]:9"]);
    assert_eq!(url.hosts[1].name, "::1");
    assert_eq!(url.path, ["my/db", "3"]);
    let options = [("b", "1&2"), ("a.b", "x=y"), ("c", "")];
    assert_eq!(url.options, options.map(|(name, value)| (name.into(), value.into())));
    assert_eq!(BrokerUrl::parse_with_bare_password(text).unwrap(), url);
}

#[test]
fn an_empty_user_or_password_is_none() {
    let url = BrokerUrl::parse("redis://:secret@host").unwrap();
    assert_eq!((url.user, url.password.as_deref()), (None, Some("secret")));
    let url = BrokerUrl::parse("nats://token@host/").unwrap();
    assert_eq!((url.user.as_deref(), url.password), (Some("token"), None));
    assert!(url.path.is_empty() && url.options.is_empty());
}

#[test]
fn the_two_readings_differ_on_an_at_sign_after_a_question_mark() {
    let text = "any://host:1?user=me@example.com";
    let url = BrokerUrl::parse(text).unwrap();
    assert_eq!(url.to_string(), "any://host:1");
    assert_eq!(url.options, [("user".into(), "me@example.com".into())]);

    let url = BrokerUrl::parse_with_bare_password(text).unwrap();
    assert_eq!(url.to_string(), "any://example.com");
    assert_eq!(url.password.as_deref(), Some("1?user=me"));
}

#[test]
fn a_url_shows_no_secret() {
    let url = BrokerUrl::parse("kafka://hunter2:hunter2@a:1,b/hunter2?hunter2=hunter2").unwrap();
    assert_eq!(format!("{url} {url:#?}"), "kafka://a:1,b BrokerUrl(kafka://a:1,b)");
}

#[test]
fn a_wrong_url_names_its_fault() {
    for (url, fault) in [
        ("host:6379", UrlError::Scheme),
        ("://host", UrlError::Scheme),
        ("me:hunter2@host/?next=http://other", UrlError::Scheme),
        ("any://", UrlError::Host),
        ("any://host,", UrlError::Host),
        ("any://::1", UrlError::Host),
        ("any://me:hunter2", UrlError::Port),
        ("any://host:65536", UrlError::Port),
        ("any://host?hunter2", UrlError::OptionWithoutValue),
        ("any://:%ff@host", UrlError::Escape),
    ] {
        assert_eq!(BrokerUrl::parse(url), Err(fault), "{url}");
        assert_eq!(Error::from(fault).kind(), ErrorKind::InvalidConfig);
    }
}

proptest! {
    #[test]
    fn a_bare_password_may_hold_all_but_a_percent_sign(password in "[!-$&-~é]{1,24}") {
        let text = format!("redis://me:{password}@host/0?shards=4");
        let url = BrokerUrl::parse_with_bare_password(&text).unwrap();
        assert_eq!(url.to_string(), "redis://host");
        assert_eq!(url.password, Some(password));
    }
}
