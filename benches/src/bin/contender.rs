//! Postroad or a baseline, with the system allocator.

fn main() {
    postroad_benches::run_job()
}
