//! NVIDIA's libraries: which one is loaded, and whether it starts.

pub(crate) mod library_conflict;
pub(crate) mod library_init_failed;
pub(crate) mod library_known_bug;
pub(crate) mod library_missing;
