//! Reading a broker's URL.
//!
//! The `url` crate cannot read the whole of one, since a broker's URL may list several hosts.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::{Error, ErrorKind};

/// The parts of `scheme://[user[:password]@]host[:port][,host…][/path][?name=value&…]`.
///
/// Percent escapes are decoded. A `+` stays as it is, since generated passwords hold it.
/// `Display` and `Debug` show only the scheme and the hosts, as any other part may be a secret.
///
/// ```
/// use postroad_core::transport::BrokerUrl;
///
/// let url = BrokerUrl::parse("nats://app:p%40ss@one,two:4333?replicas=3")?;
/// assert_eq!(url.password.as_deref(), Some("p@ss"));
/// assert_eq!(url.hosts[0].address(4222), "one:4222");
/// assert_eq!(url.options, [("replicas".into(), "3".into())]);
/// assert_eq!(url.to_string(), "nats://one,two:4333");
/// # Ok::<_, postroad_core::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokerUrl {
    /// The scheme, in lower case.
    pub scheme: String,
    /// The user, unless it is missing or empty.
    pub user: Option<String>,
    /// The password, unless it is missing or empty.
    pub password: Option<String>,
    /// The hosts. There is at least one.
    pub hosts: Vec<UrlHost>,
    /// The segments of the path, without the empty ones.
    pub path: Vec<String>,
    /// The names and values of the query, in their order.
    pub options: Vec<(String, String)>,
}

impl BrokerUrl {
    /// Reads `url`. Its query begins at the first `?`, so a `?` in a password must be escaped.
    pub fn parse(url: &str) -> Result<Self, UrlError> {
        let (scheme, rest) = split_scheme(url)?;
        let before_query = rest.split_once('?').map_or(rest, |(before, _)| before);
        Self::from_parts(scheme, rest, before_query.rfind('@'))
    }

    /// Reads a `url` whose password may hold a bare `?`, as a Redis URL's may. The password ends at
    /// the last `@`, so an `@` in an option must be escaped.
    pub fn parse_with_bare_password(url: &str) -> Result<Self, UrlError> {
        let (scheme, rest) = split_scheme(url)?;
        Self::from_parts(scheme, rest, rest.rfind('@'))
    }

    /// `login_end` is the place in `rest` of the `@` that ends the user and password.
    fn from_parts(scheme: &str, rest: &str, login_end: Option<usize>) -> Result<Self, UrlError> {
        let (login, rest) = match login_end {
            Some(at) => (&rest[..at], &rest[at + 1..]),
            None => ("", rest),
        };
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: decode_unless_empty(user)?,
            password: decode_unless_empty(password)?,
            hosts: hosts.split(',').map(UrlHost::parse).collect::<Result<_, _>>()?,
            path: parts(path, '/').map(decode).collect::<Result<_, _>>()?,
            options: parts(query, '&').map(option).collect::<Result<_, _>>()?,
        })
    }
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(UrlHost::to_string).collect();
        write!(f, "{}://{}", self.scheme, hosts.join(","))
    }
}

impl fmt::Debug for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BrokerUrl({self})")
    }
}

/// One of the hosts of a [`BrokerUrl`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UrlHost {
    /// A domain name or an IP address. An IPv6 address has no brackets here.
    pub name: String,
    /// The port, if the URL gives one.
    pub port: Option<u16>,
}

impl UrlHost {
    /// The host as `name:port`, with an IPv6 address in brackets.
    pub fn address(&self, default_port: u16) -> String {
        Self { name: self.name.clone(), port: self.port.or(Some(default_port)) }.to_string()
    }

    fn parse(text: &str) -> Result<Self, UrlError> {
        // The colons between brackets belong to an IPv6 address.
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !text.ends_with(']') => {
                (name, Some(port.trim().parse().map_err(|_| UrlError::Port)?))
            }
            _ => (text, None),
        };
        let name = match url::Host::parse(name).map_err(|_| UrlError::Host)? {
            url::Host::Ipv6(address) => address.to_string(),
            name => name.to_string(),
        };
        Ok(Self { name, port })
    }
}

impl fmt::Display for UrlHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]", self.name)?;
        } else {
            f.write_str(&self.name)?;
        }
        match self.port {
            Some(port) => write!(f, ":{port}"),
            None => Ok(()),
        }
    }
}

/// Why a [`BrokerUrl`] cannot be read. It quotes nothing, since any part of a mistyped URL may be a
/// password. It converts into an `INVALID_CONFIG` [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UrlError {
    /// The URL does not begin with a scheme and `://`.
    Scheme,
    /// A host is missing, or is neither a domain name nor an IP address.
    Host,
    /// A port is not a number from 0 to 65,535.
    Port,
    /// An option has no `=`.
    OptionWithoutValue,
    /// The percent escapes do not decode to UTF-8.
    Escape,
}

impl fmt::Display for UrlError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Scheme => "it does not begin with a scheme and `://`",
            Self::Host => "its hosts must be names or IP addresses, as in host:1234,other-host",
            Self::Port => "the port of one of its hosts is not a number up to 65,535",
            Self::OptionWithoutValue => "one of its options has no `=`",
            Self::Escape => "a percent escape in it is not UTF-8",
        })
    }
}

impl std::error::Error for UrlError {}

impl From<UrlError> for Error {
    fn from(fault: UrlError) -> Self {
        Self::new(ErrorKind::InvalidConfig, format_args!("the broker's URL is not valid: {fault}"))
    }
}

fn split_scheme(url: &str) -> Result<(&str, &str), UrlError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
    match url.trim().split_once("://") {
        Some((scheme, rest)) if !scheme.is_empty() && scheme.bytes().all(is_allowed) => {
            Ok((scheme, rest))
        }
        _ => Err(UrlError::Scheme),
    }
}

fn parts(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).filter(|part| !part.is_empty())
}

fn option(text: &str) -> Result<(String, String), UrlError> {
    let (name, value) = text.split_once('=').ok_or(UrlError::OptionWithoutValue)?;
    Ok((decode(name)?, decode(value)?))
}

fn decode(text: &str) -> Result<String, UrlError> {
    percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| UrlError::Escape)
}

fn decode_unless_empty(text: &str) -> Result<Option<String>, UrlError> {
    if text.is_empty() { Ok(None) } else { decode(text).map(Some) }
}
