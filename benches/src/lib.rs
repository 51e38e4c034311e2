//! Postroad's benchmarks and their bare-client baselines.
