//! What people on call ask of a broker, on any transport.

mod dead_letters;
mod filter;

use futures::stream::BoxStream;
use postroad_core::{
    Client, Envelope, Error, ErrorKind, Outlet, Pattern, Result,
    transport::{Operations, ServiceStatus},
};

pub use dead_letters::DeadLetterTally;
pub use filter::DeadLetterFilter;

/// Looks into a namespace and mends it: status, watching, dead letters and retired services.
///
/// ```no_run
/// # async fn mend(client: postroad::Client) -> postroad::Result<()> {
/// use postroad::{Admin, DeadLetterFilter, Pattern};
///
/// let payments = DeadLetterFilter::all().subject(Pattern::new("payment.*")?);
/// let tally = Admin::new(&client).replay("orders", &payments, |_| {}).await?;
/// println!("{} dead letters are on their way again", tally.done);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Admin {
    client: Client,
}

impl Admin {
    /// Works on the transport that `client` sends through, in its app's namespace.
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone() }
    }

    /// Every service that has listened and was not removed, by name.
    pub async fn status(&self) -> Result<Vec<ServiceStatus>> {
        let mut services = self.operations()?.status(None).await?;
        services.sort_by(|one, other| one.service.cmp(&other.service));
        Ok(services)
    }

    /// One service, or `NOT_FOUND`.
    pub async fn service(&self, service: &str) -> Result<ServiceStatus> {
        self.operations_on(service)?.status(Some(service)).await?.pop().ok_or_else(|| {
            let why = format_args!("the broker knows no service named {service}");
            Error::new(ErrorKind::NotFound, why)
        })
    }

    /// Matching events that are emitted from now on. They are taken from nobody.
    pub async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        self.operations()?.tail(pattern).await
    }

    /// Forgets a retired service, so that its backlog can be trimmed. Its dead letters stay.
    ///
    /// It is refused with `INVALID_TARGET` while a replica runs.
    pub async fn remove_service(&self, service: &str) -> Result<()> {
        let running = self.service(service).await?.replicas.len();
        if running > 0 {
            let why = format_args!("{service} still has running replicas ({running}): stop them");
            return Err(Error::new(ErrorKind::InvalidTarget, why));
        }
        self.operations()?.remove_service(service, None).await
    }

    /// Forgets one retired pattern of a service, so that its backlog can be trimmed.
    ///
    /// It is refused with `INVALID_TARGET` while a running replica listens to it.
    pub async fn remove_pattern(&self, service: &str, pattern: &Pattern) -> Result<()> {
        let status = self.service(service).await?;
        if status.live_patterns.contains(pattern) {
            let why = format_args!("a running replica of {service} still listens to {pattern}");
            return Err(Error::new(ErrorKind::InvalidTarget, why));
        }
        if !status.patterns.contains(pattern) {
            let known: Vec<_> = status.patterns.iter().map(Pattern::as_str).collect();
            let why = format_args!("{service} has no pattern {pattern}, only {known:?}");
            return Err(Error::new(ErrorKind::NotFound, why));
        }
        self.operations()?.remove_service(service, Some(pattern)).await
    }

    /// Deletes all that the broker holds in the namespace, dead letters too.
    ///
    /// It is meant for scratch namespaces, once their other apps have stopped.
    pub async fn remove_namespace(&self) -> Result<()> {
        self.operations()?.remove_namespace().await
    }

    fn outlet(&self) -> Result<&Outlet> {
        Outlet::of(&self.client)
    }

    fn operations(&self) -> Result<&dyn Operations> {
        let transport = self.outlet()?.transport();
        transport.operations().ok_or_else(|| {
            let why = format!("the {} transport has no status or dead letters", transport.name());
            Error::new(ErrorKind::Unsupported, why)
        })
    }

    /// Transports put a service's name into their own names, so it is checked first.
    fn operations_on(&self, service: &str) -> Result<&dyn Operations> {
        self.outlet()?.transport().check_service_name(service)?;
        self.operations()
    }
}
