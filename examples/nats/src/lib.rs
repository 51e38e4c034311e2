//! A NATS JetStream transport, as the worked example of writing one.
