//! The search for the fastest sharding plan within a memory budget.
