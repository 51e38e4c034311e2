//! `postroad service`.

use clap::Subcommand;
use postroad::Pattern;

use crate::{
    broker::Broker,
    failure::Outcome,
    text::{Output, terminal},
};

/// Forget what has been retired
#[derive(Subcommand)]
pub enum Service {
    /// Forget a retired service or pattern, so that its backlog can be trimmed
    #[command(after_help = "Examples:
  postroad service remove old-mailer
  postroad service remove orders --pattern 'cart.*' --yes")]
    Remove {
        /// The service
        name: String,
        /// Forget only this pattern
        #[arg(long)]
        pattern: Option<String>,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Service {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let Self::Remove { name, pattern, yes } = self;
        let pattern = pattern.as_deref().map(Pattern::new).transpose()?;
        let what = match &pattern {
            Some(pattern) => format!("pattern {pattern} of service {name}"),
            None => format!("service {name}"),
        };
        if !yes {
            terminal::confirm(format_args!("forget {what} and give up its unhandled events"))?;
        }
        broker
            .with_admin(async |admin| match &pattern {
                Some(pattern) => Ok(admin.remove_pattern(&name, pattern).await?),
                None => Ok(admin.remove_service(&name).await?),
            })
            .await?;
        Output::print(format!("removed {what}\n").as_bytes()).await
    }
}
