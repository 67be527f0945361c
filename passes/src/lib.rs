//! From a sharding plan to a checked program, with its time and memory.
