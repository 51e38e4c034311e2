//! A peer with the system allocator.

fn main() {
    postroad_peers::run_job()
}
