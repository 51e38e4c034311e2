//! Which broker a command works on, and connecting to it.

use clap::Args;
use postroad::{Admin, App, AppBuilder, Client, Settings};

use crate::failure::{Failure, Outcome};

/// The `source` of what the command sends.
pub const OWN_SERVICE: &str = "postroad-cli";

#[derive(Args, Clone)]
#[command(next_help_heading = "Broker")]
pub struct Broker {
    /// Such as redis://localhost:6379, kafka://localhost:9092 or nats://localhost:4222
    #[arg(long, global = true, env = "POSTROAD_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// Keeps systems apart on one broker
    #[arg(long, global = true, env = "POSTROAD_NAMESPACE", value_name = "NS")]
    #[arg(default_value_t = Settings::default().namespace)]
    pub namespace: String,
    /// The largest message, for systems that have changed the limit
    #[arg(long, global = true, value_name = "BYTES")]
    #[arg(default_value_t = Settings::default().max_message_size)]
    pub max_message_size: usize,
}

impl Broker {
    /// An app of `service` on this broker, with default settings.
    pub fn app(&self, service: &str) -> Outcome<AppBuilder> {
        let Some(url) = self.url.as_deref().filter(|url| !url.is_empty()) else {
            let fix = "no broker was named: pass --url or set POSTROAD_URL, such as to \
                       redis://localhost:6379";
            return Err(Failure::Misuse(fix.into()));
        };
        Ok(App::builder(service)
            .transport(postroad::transport(url)?)
            .namespace(&self.namespace)
            .max_message_size(self.max_message_size))
    }

    /// Connects, does `work` and disconnects.
    pub async fn with_client<T>(&self, work: impl AsyncFnOnce(Client) -> Outcome<T>) -> Outcome<T> {
        let app = self.app(OWN_SERVICE)?.start().await?;
        let outcome = work(app.client()).await;
        // What the broker has confirmed is done, and a failure now would invite a repeat.
        if let Err(error) = app.shutdown().await {
            tracing::warn!("could not disconnect cleanly: {error}");
        }
        outcome
    }

    pub async fn with_admin<T>(&self, work: impl AsyncFnOnce(Admin) -> Outcome<T>) -> Outcome<T> {
        self.with_client(async |client| work(Admin::new(&client)).await).await
    }
}
