//! What a URL says.

use std::{fmt, path::PathBuf, str::FromStr};

use postroad_core::{
    Error, ErrorKind, Result,
    transport::{BrokerUrl, UrlError},
};

use crate::{dialect::Dialect, history::History, wire::MAX_BATCH};

/// It has no `Debug`, since it holds passwords.
#[derive(Clone)]
pub(crate) struct Config {
    pub layout: Layout,
    pub hosts: Vec<Address>,
    pub login: Login,
    pub database: u16,
    pub tls: Option<Tls>,
    pub shards: u16,
    pub batch: usize,
    pub history: History,
    pub max_segments: u32,
    pub wait_for_replicas: u16,
    pub allow_eviction: bool,
    pub dialect: Option<Dialect>,
}

#[derive(Clone)]
pub(crate) enum Layout {
    Single,
    Sentinel { primary: String, login: Login },
    Cluster,
}

#[derive(Clone, Default)]
pub(crate) struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
}

/// Paths of PEM files.
#[derive(Clone, Default)]
pub(crate) struct Tls {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

const OPTIONS: &str = "shards, batch, history_events, history_bytes, history_seconds, \
    max_segments, replicas, allow_eviction, dialect, prefix, claim_idle_ms, in_order, ca, cert, \
    key, sentinel_user and sentinel_password";

impl Config {
    /// No error quotes the URL: any part of a mistyped one may be a password.
    pub fn from_url(url: &str) -> Result<Self> {
        const SCHEMES: &str =
            "it must begin with redis://, rediss://, redis+sentinel:// or redis+cluster://";
        let url = match BrokerUrl::parse_with_bare_password(url) {
            Ok(url) => url,
            Err(UrlError::Scheme) => return Err(invalid(SCHEMES)),
            Err(fault) => return Err(invalid(fault)),
        };
        let (protocol, layout) = url.scheme.split_once('+').unwrap_or((&url.scheme, ""));
        if !matches!((protocol, layout), ("redis" | "rediss", "" | "sentinel" | "cluster")) {
            return Err(invalid(SCHEMES));
        }
        let mut path = url.path.into_iter();
        let (layout, default_port) = match layout {
            "sentinel" => {
                let example = "name the primary, as in redis+sentinel://host:26379/mymaster";
                let primary = path.next().ok_or_else(|| invalid(example))?;
                (Layout::Sentinel { primary, login: Login::default() }, 26379)
            }
            "cluster" => (Layout::Cluster, 6379),
            _ => (Layout::Single, 6379),
        };
        let hosts = url.hosts.into_iter();
        let mut config = Self {
            layout,
            hosts: hosts
                .map(|host| Address { host: host.name, port: host.port.unwrap_or(default_port) })
                .collect(),
            login: Login { user: url.user, password: url.password },
            database: path.next().map_or(Ok(0), |text| number("the database", &text))?,
            tls: (protocol == "rediss").then(Tls::default),
            shards: 16,
            batch: 32,
            history: History::default(),
            max_segments: 1024,
            wait_for_replicas: 0,
            allow_eviction: false,
            dialect: None,
        };
        if path.next().is_some() {
            return Err(invalid("its path goes on after the database"));
        }
        let mut options = url.options;
        // The dialect comes first, since other options set parts of it.
        options.sort_by_key(|(name, _)| name != "dialect");
        for (name, value) in options {
            config.set(&name, value)?;
        }
        config.check()?;
        Ok(config)
    }

    fn set(&mut self, name: &str, value: String) -> Result<()> {
        match (name, &mut self.tls, &mut self.layout) {
            ("shards", ..) => self.shards = number(name, &value)?,
            ("batch", ..) => self.batch = number(name, &value)?,
            ("history_events", ..) => self.history.events = number(name, &value)?,
            ("history_bytes", ..) => self.history.bytes = number(name, &value)?,
            ("history_seconds", ..) => {
                self.history.age = std::time::Duration::from_secs(number(name, &value)?);
            }
            ("max_segments", ..) => self.max_segments = number(name, &value)?,
            ("replicas", ..) => self.wait_for_replicas = number(name, &value)?,
            ("allow_eviction", ..) => {
                self.allow_eviction =
                    value.parse().map_err(|_| invalid("allow_eviction must be true or false"))?;
            }
            ("dialect", ..) => {
                self.dialect = match value.as_str() {
                    "bunsane" => Some(Dialect::bunsane()),
                    "asena" => Some(Dialect::asena()),
                    "native" => None,
                    _ => return Err(invalid("dialect must be bunsane, asena or native")),
                }
            }
            ("prefix", ..) => self.dialect_for(name)?.prefix = value,
            ("claim_idle_ms", ..) => {
                self.dialect_for(name)?.claim_idle =
                    std::time::Duration::from_millis(number(name, &value)?);
            }
            ("in_order", ..) => {
                let in_order =
                    value.parse().map_err(|_| invalid("in_order must be true or false"))?;
                self.dialect_for(name)?.in_order = Some(in_order);
            }
            ("ca", Some(tls), _) => tls.ca = Some(value.into()),
            ("cert", Some(tls), _) => tls.cert = Some(value.into()),
            ("key", Some(tls), _) => tls.key = Some(value.into()),
            ("ca" | "cert" | "key", None, _) => {
                return Err(invalid(format!("{name} needs rediss://")));
            }
            ("sentinel_user", _, Layout::Sentinel { login, .. }) => login.user = Some(value),
            ("sentinel_password", _, Layout::Sentinel { login, .. }) => {
                login.password = Some(value)
            }
            ("sentinel_user" | "sentinel_password", ..) => {
                return Err(invalid(format!("{name} needs redis+sentinel://")));
            }
            _ => return Err(invalid(format!("it has an unknown option; there are {OPTIONS}"))),
        }
        Ok(())
    }

    fn dialect_for(&mut self, option: &str) -> Result<&mut Dialect> {
        let missing = || invalid(format!("{option} needs dialect=bunsane or dialect=asena"));
        self.dialect.as_mut().ok_or_else(missing)
    }

    pub fn check(&self) -> Result<()> {
        if let Some(fault) = self.dialect.as_ref().and_then(Dialect::fault) {
            return Err(invalid(fault));
        }
        let fault = match &self.layout {
            Layout::Single if self.hosts.len() > 1 => {
                "several hosts need redis+cluster:// or redis+sentinel://"
            }
            Layout::Cluster if self.database != 0 => "a cluster has only database 0",
            Layout::Cluster if self.dialect.is_some() => {
                "a dialect's keys have no hash tags, so it cannot be used on a cluster"
            }
            _ if !(1..=256).contains(&self.shards) => "shards must be 1 to 256",
            _ if !(1..=MAX_BATCH).contains(&self.batch) => "batch must be 1 to 64",
            _ if self.tls.as_ref().is_some_and(|tls| tls.cert.is_some() != tls.key.is_some()) => {
                "cert and key must be given together"
            }
            _ => return Ok(()),
        };
        Err(invalid(fault))
    }

    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let numeric =
            |name, default| variable(name).map_or(Ok(default), |text| number(name, &text));
        let mut config = Self::from_url("redis://localhost")?;
        let host = variable("REDIS_HOST").unwrap_or_else(|| "localhost".into());
        config.hosts = vec![Address { host, port: numeric("REDIS_PORT", 6379)? }];
        config.database = numeric("REDIS_DB", 0)?;
        config.login.password = variable("REDIS_PASSWORD");
        Ok(config)
    }
}

fn number<T: FromStr>(what: &str, text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| invalid(format!("{what} must be a whole number in range")))
}

fn invalid(fault: impl fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidConfig,
        format_args!("the Redis URL or settings are not valid: {fault}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_hosts_login_and_options() {
        let url = "rediss+sentinel://app:p%40ss/w@a,[::1]:7/main/3?shards=4&sentinel_password=s&ca=/x.pem";
        let config = Config::from_url(url).unwrap();
        let hosts: Vec<_> = config.hosts.iter().map(Address::to_string).collect();
        assert_eq!(hosts, ["a:26379", "::1:7"]);
        assert_eq!(config.login.user.as_deref(), Some("app"));
        assert_eq!(config.login.password.as_deref(), Some("p@ss/w"));
        assert_eq!((config.database, config.shards), (3, 4));
        assert_eq!(config.tls.unwrap().ca, Some("/x.pem".into()));
        let Layout::Sentinel { primary, login } = config.layout else { panic!("not Sentinel") };
        assert_eq!((&*primary, login.password.as_deref()), ("main", Some("s")));
    }

    #[test]
    fn a_wrong_url_names_its_fault_and_not_its_password() {
        for (url, fault) in [
            ("http://:hunter2@host", "must begin with"),
            ("redis://user:hunter2", "the port"),
            ("redis://:hunter2@", "its host"),
            ("redis://:hunter2@a,b", "several hosts"),
            ("redis://host/hunter2", "the database"),
            ("redis://host?hunter2", "no `=`"),
            ("redis://host?hunter2=1", "unknown option"),
            ("redis://host?batch=65", "1 to 64"),
            ("redis://host?dialect=hunter2", "bunsane, asena or native"),
            ("redis://host?prefix=hunter2", "needs dialect="),
            ("redis://host?claim_idle_ms=0&dialect=asena", "at least 100 ms"),
            ("redis://host?in_order=hunter2&dialect=bunsane", "true or false"),
            ("redis://host?in_order=true&dialect=asena", "only BunSane"),
            ("redis+cluster://host?dialect=asena", "on a cluster"),
            ("redis://host?ca=hunter2", "needs rediss://"),
            ("redis+sentinel://:hunter2@host", "name the primary"),
        ] {
            let error = Config::from_url(url).err().unwrap().to_string();
            assert!(error.contains(fault) && !error.contains("hunter2"), "{url}: {error}");
        }
    }

    #[test]
    fn variables_give_the_server() {
        let config = Config::from_variables(|name| match name {
            "REDIS_HOST" => Some("cache".into()),
            "REDIS_PASSWORD" => Some("a@b".into()),
            "REDIS_DB" => Some("2".into()),
            _ => Some(String::new()),
        })
        .unwrap();
        assert_eq!(config.hosts[0].to_string(), "cache:6379");
        assert_eq!((config.database, config.login.password.as_deref()), (2, Some("a@b")));
    }
}
