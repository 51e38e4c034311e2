//! Version 1 of the Redis format.

use percent_encoding::percent_decode_str;
use postroad_testbed::Redis;

use crate::{sample::json_lines, upgrade};

fn load(redis: &Redis, commands: &str) {
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    for line in commands.lines() {
        let mut command = redis::Cmd::new();
        for word in line.split(' ') {
            command.arg(percent_decode_str(word).collect::<Vec<u8>>());
        }
        command.exec(&mut connection).expect(line);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn what_the_release_left_in_redis_is_handled_whole() {
    let redis = Redis::start();
    load(&redis, include_str!("samples/redis.txt"));
    let sent = json_lines(include_str!("samples/redis-events.jsonl"));
    upgrade::check(&redis.url(), "postroad", &sent).await;
}
