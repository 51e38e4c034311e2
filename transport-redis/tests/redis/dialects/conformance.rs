//! The conformance suite, for what each format can do.

mod bunsane {
    use crate::conformance::{Format, Server};

    postroad_conformance::suite! {
        Server::in_dialect(Format::BunSane { in_order: false }) => events, retries, stops,
            progress, history, start_from_now, addressing, ids, source, size_limit, odd_subjects,
            calls, call_errors, not_found, durable_calls, takeover, fencing, poison,
            rolling_deploy, refused_dead_letters, garbage, data_loss, outage, reconnect;
    }
}

/// These are the groups about failures and calls that do not need several events to run at once.
mod bunsane_in_order {
    use crate::conformance::{Format, Server};

    postroad_conformance::suite! {
        Server::in_dialect(Format::BunSane { in_order: true }) => progress, fencing, poison,
            rolling_deploy, refused_dead_letters, garbage, data_loss, durable_calls;
    }
}

mod asena {
    use crate::conformance::{Format, Server};

    postroad_conformance::suite! {
        Server::in_dialect(Format::Asena) => events, retries, stops, progress, history,
            start_from_now, fan_out, ids, headers, size_limit, odd_subjects, calls, not_found,
            durable_calls, takeover, fencing, poison, refused_dead_letters, garbage, data_loss,
            outage;
    }
}
