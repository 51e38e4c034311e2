//! `postroad serve`.

use std::{collections::BTreeSet, sync::Arc};

use clap::Args;
use postroad::{Router, Subject};

use super::{Program, ReplicaArgs, Whole};
use crate::{broker::Broker, failure::Outcome};

/// Answer calls with a command's output, or echo them
#[derive(Args)]
#[command(after_help = r#"Examples:
  postroad serve ping --service echo
  postroad serve order.total --service pricing -- jq '[.items[].price] | add'"#)]
pub struct Serve {
    /// The subjects to answer
    #[arg(required = true, value_name = "SUBJECT")]
    subjects: Vec<String>,
    #[command(flatten)]
    replica: ReplicaArgs,
}

impl Serve {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let subjects = self.subjects.iter().map(|text| Subject::new(text));
        let subjects = subjects.collect::<Result<BTreeSet<_>, _>>()?;
        let settings = self.replica.settings(broker)?;
        let at_once = settings.concurrency.saturating_mul(subjects.len());
        let program = Program::find(&self.replica.command, at_once)?.map(Arc::new);
        let max_size = settings.max_message_size;
        let answer = async move |Whole(request)| match program {
            Some(program) => program.output(&request, max_size).await,
            None => Ok(request.envelope().body().clone()),
        };
        let routes = subjects
            .iter()
            .fold(Router::new(), |routes, subject| routes.request(subject, answer.clone()));
        super::run_until_signal(self.replica.app(broker, settings, routes)?).await
    }
}
