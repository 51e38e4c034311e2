//! Building commands and pipelines.

use redis::{Arg, Cmd, Pipeline};

/// A command with its arguments.
macro_rules! command {
    ($name:expr $(, $argument:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut command = redis::cmd($name);
        $(command.arg($argument);)*
        command
    }};
}
pub(crate) use command;

pub(crate) fn pipeline(commands: impl IntoIterator<Item = Cmd>) -> Pipeline {
    let mut pipeline = Pipeline::new();
    for command in commands {
        pipeline.add_command(command);
    }
    pipeline
}

/// A command's name, and then its arguments.
pub(crate) fn arguments_of(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().filter_map(|argument| match argument {
        Arg::Simple(bytes) => Some(bytes),
        _ => None,
    })
}
