//! Throwaway brokers and databases for Postroad's tests.
